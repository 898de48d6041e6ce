"""Records and replays one network many times, each on a newly booted GPU with another seed.

A recording must not depend on the GPU's timing, on the mode, or on mispredictions, which some of the runs
inject. This prints its counts as JSON, and exits with status 1 if any run fails. Run it as:

  python -m grt.bench.stability --recordings 1000 --timing erratic --driver mali
"""

import argparse
import json
import random
import sys
from dataclasses import asdict, dataclass, field
from typing import cast

import numpy as np

import grt_models
from gpushim.messages import DEFAULT_DRIVER
from gpuspec.shaders import Shape
from grt.bench.scratch_device import warm_device
from grt.debug.describe import first_difference
from grt.errors import Error, GpuError
from grt.model import Model
from grt.recordings.recording import RecordOptions
from grt.tee.client import Tee
from grt_trust.attestation.policy import load_policy
from replayer.verify import open_recording
from simgpu.clock import CLOCKS, Timing

_INJECT_EVERY = 4
_MDS_EVERY = 5  # the other recordings are in mode pipelined
_REPLAYS = 3  # of each recording


@dataclass
class StabilityResults:
    """The totals over all the runs. A seed that is listed here can be given to $GRT_GPU_SEED."""

    recordings: int = 0
    different: int = 0  # how many differ from one made at steady timing, with no deferral and no prediction
    replays: int = 0  # those whose outputs are the same, bit for bit, as at steady timing
    failed_seeds: list[int] = field(default_factory=list)
    injected_mispredictions: int = 0
    natural_mispredictions: int = 0
    speculated_commits: int = 0


def measure(
    network: str, recordings: int, timing: Timing = "erratic", driver: str = DEFAULT_DRIVER
) -> StabilityResults:
    """Records and replays the network with each seed from 1 up, and compares with steady timing."""
    split = Model.load(grt_models.serialize(network)).split()
    numbers = np.random.default_rng(0)
    inputs = [numbers.standard_normal(cast(Shape, info.shape)).astype(info.dtype) for info in split.inputs]
    choices = random.Random(0)
    result = StabilityResults()
    with warm_device() as device:
        with Tee(device.home, timing="steady") as tee:
            data = device.record(tee, split.skeleton, RecordOptions("m", driver=driver), learn=True).data
            tee.open(data)
            tee.load(split)
            expected = tee.run(inputs)
        policy = load_policy(device.home.folder)
        reference = open_recording(data, policy)
        for seed in range(1, recordings + 1):
            injected = 0 if seed % _INJECT_EVERY else choices.randint(1, 5)
            mode = "pipelined" if seed % _MDS_EVERY else "mds"
            options = RecordOptions(mode, injected_mispredictions=injected, driver=driver)
            try:
                with Tee(device.home, timing=timing, seed=seed) as tee:
                    recording = device.record(tee, split.skeleton, options, learn=True)
                    tee.open(recording.data)
                    tee.load(split)
                    runs = [tee.run(inputs) for _ in range(_REPLAYS)]
            except GpuError:
                result.failed_seeds.append(seed)
                continue
            differs = first_difference(reference, open_recording(recording.data, policy)) is not None
            right = sum(all(np.array_equal(run[name], expected[name]) for name in expected) for run in runs)
            if differs or right < _REPLAYS:
                result.failed_seeds.append(seed)
            report = recording.report
            result.recordings += 1
            result.different += differs
            result.replays += right
            result.injected_mispredictions += report["injected_mispredictions"]
            result.natural_mispredictions += report["mispredictions"] - report["injected_mispredictions"]
            result.speculated_commits += report["speculated_commits"]
    return result


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--network", choices=grt_models.NAMES, default="mnist")
    parser.add_argument("--recordings", type=int, default=1000)
    parser.add_argument("--timing", choices=list(CLOCKS), default="erratic")
    parser.add_argument("--driver", default=DEFAULT_DRIVER)
    arguments = parser.parse_args()
    try:
        result = measure(arguments.network, arguments.recordings, arguments.timing, arguments.driver)
    except Error as error:
        parser.error(str(error))
    print(json.dumps(asdict(result)))
    return 1 if result.failed_seeds else 0


if __name__ == "__main__":
    sys.exit(main())
