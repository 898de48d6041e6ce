"""Counts the round trips of a new device's first recording, at a recorder that has a reference history.

For each SKU and driver, a reference device records MNIST once and exports its history. A device with no
history then records each benchmark network. This prints the counts as JSON. Run it as:

  python -m grt.bench.first_recording --driver mali --driver panfrost
"""

import argparse
import json
import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

import grt_models
from gpushim.messages import DEFAULT_DRIVER
from gpuspec.skus import SKUS
from grt.bench.environment import scratch_folder
from grt.bench.scratch_device import ScratchDevice, zoo_skeleton
from grt.errors import Error
from grt.home.folder import Home
from grt.recordings.history_export import export_history
from grt.recordings.recording import RecordOptions
from grt.recordings.remote.endpoint import RecorderEndpoint
from grt.tee.client import Tee

_REFERENCE_NETWORK = "mnist"


def measure(sku: str, drivers: Sequence[str], skeletons: Mapping[str, bytes]) -> list[dict[str, object]]:
    """Returns a row for each driver and network, with its round trips with the prior and without."""
    with scratch_folder() as folder:
        reference, new = Home(folder / "reference"), Home(folder / "new")
        reference.ensure(sku)
        new.ensure(sku)
        with RecorderEndpoint(reference) as recorder, Tee(reference) as tee:
            device = ScratchDevice(reference, recorder)
            for driver in drivers:
                device.record(tee, zoo_skeleton(_REFERENCE_NETWORK), RecordOptions(driver=driver), learn=True)
        exported = folder / "reference.history"
        export_history(reference, exported)

        with _recorder_with_prior(new, exported) as recorder, Tee(new) as tee:
            device = ScratchDevice(new, recorder)

            def round_trips(skeleton: bytes, options: RecordOptions) -> int:
                return int(device.record(tee, skeleton, options).report["blocking_round_trips"])

            return [
                {
                    "sku": sku,
                    "driver": driver,
                    "network": network,
                    "with_prior": round_trips(skeleton, RecordOptions(driver=driver)),
                    "cold": round_trips(skeleton, RecordOptions(driver=driver, cold=True)),
                }
                for driver in drivers
                for network, skeleton in skeletons.items()
            ]


def _recorder_with_prior(home: Home, history: Path) -> RecorderEndpoint:
    """Starts a local recorder, which takes its prior from the environment."""
    recorder = RecorderEndpoint(home)
    os.environ["GRT_SERVE_HISTORY"] = str(history)
    try:
        recorder.warm_up()
    finally:
        del os.environ["GRT_SERVE_HISTORY"]
    return recorder


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--driver", action="append", help=f"may be repeated; default: {DEFAULT_DRIVER}")
    parser.add_argument("--network", action="append", choices=grt_models.NAMES, help="default: all")
    arguments = parser.parse_args()
    skeletons = {name: zoo_skeleton(name) for name in arguments.network or grt_models.NAMES}
    try:
        rows = [row for sku in SKUS for row in measure(sku, arguments.driver or [DEFAULT_DRIVER], skeletons)]
    except Error as error:
        print(error, file=sys.stderr)
        return error.exit_code
    print(json.dumps({"first_recordings": rows}))
    return 0


if __name__ == "__main__":
    sys.exit(main())
