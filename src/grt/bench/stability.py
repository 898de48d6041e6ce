"""Records one network many times, each under different jitter, and compares the actions.

A recording must not depend on the GPU's timing, on the mode, or on mispredictions, which some of the runs
inject. This prints its counts as JSON, and exits with status 1 if any recording differs. Run it as:

  python -m grt.bench.stability --recordings 1000
"""

import argparse
import json
import random
import sys
from dataclasses import asdict, dataclass

import grt_models
from grt.bench.scratch_device import warm_device, zoo_skeleton
from grt.debug.describe import first_difference
from grt.recordings.recording import RecordOptions
from grt.tee.client import Tee
from grt_trust.attestation.policy import load_policy
from replayer.verify import open_recording

_INJECT_EVERY = 4
_MDS_EVERY = 5  # the other recordings are in mode pipelined


@dataclass
class StabilityResults:
    """The totals over all the recordings."""

    recordings: int = 0
    different: int = 0  # how many differ from a recording made with no deferral and no prediction
    injected_mispredictions: int = 0
    natural_mispredictions: int = 0
    speculated_commits: int = 0


def measure(network: str, recordings: int) -> StabilityResults:
    """Records the network this many times, and compares each recording with a reference made in mode `m`."""
    skeleton = zoo_skeleton(network)
    choices = random.Random(0)
    result = StabilityResults()
    with warm_device() as device, Tee(device.home) as tee:
        policy = load_policy(device.home.folder)
        reference = open_recording(device.record(tee, skeleton, RecordOptions("m")).data, policy)
        for number in range(1, recordings + 1):
            injected = 0 if number % _INJECT_EVERY else choices.randint(1, 5)
            mode = "pipelined" if number % _MDS_EVERY else "mds"
            recording = device.record(
                tee, skeleton, RecordOptions(mode, injected_mispredictions=injected), learn=True
            )
            result.recordings += 1
            result.different += (
                first_difference(reference, open_recording(recording.data, policy)) is not None
            )
            result.injected_mispredictions += recording.report["injected_mispredictions"]
            result.natural_mispredictions += (
                recording.report["mispredictions"] - recording.report["injected_mispredictions"]
            )
            result.speculated_commits += recording.report["speculated_commits"]
    return result


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--network", choices=grt_models.NAMES, default="mnist")
    parser.add_argument("--recordings", type=int, default=1000)
    arguments = parser.parse_args()
    result = measure(arguments.network, arguments.recordings)
    print(json.dumps(asdict(result)))
    return 1 if result.different else 0


if __name__ == "__main__":
    sys.exit(main())
