"""The measurements of `grt bench record`: what it costs to record networks in each mode, on slow links.

A scratch device records against a real recorder on loopback, through the link emulator at the paper's Wi-Fi
and cellular settings. Further runs have no history of predictions, injected mispredictions, or more and more
jobs. `record_tables` and `plots` present the results.
"""

import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from gpushim.modes import MODES
from grt.bench.environment import describe_machine
from grt.bench.scratch_device import ScratchDevice, chain_skeleton, warm_device, zoo_skeleton
from grt.recordings.recording import RecordOptions
from grt.recordings.remote.link import PRESETS
from grt.tee.client import Tee

QUICK_NETWORKS = ("mnist",)
NO_DELAY = "loopback"  # the name of the link that is not emulated
INJECTED_MISPREDICTIONS = 5
SCALING_JOBS = (10, 250, 500, 1000)
REPEATS = 3  # how often each pipelined run is made; the median counts
PARALLEL_RUNS = 4  # more would compete for the CPU, and so flatter the modes that predict

_SETTLE_SECONDS = 0.25  # the recorder starts its next worker as each recording ends

ReportDict = Mapping[str, Any]  # one recording's statistics, as `grt record --json` prints them


@dataclass
class RecordResults:
    """The reports of all the runs. Its fields are the keys of `grt bench record --json`."""

    machine: str
    networks: Sequence[str]
    # These are by network, link and mode.
    runs: dict[str, dict[str, dict[str, ReportDict]]] = field(default_factory=dict)
    cold: dict[str, ReportDict] = field(default_factory=dict)  # pipelined on cellular, with no history
    injected: dict[str, ReportDict] = field(default_factory=dict)  # pipelined on cellular, mispredicting
    scaling: dict[int, ReportDict] = field(default_factory=dict)  # pipelined with no delay, by job count


def measure(networks: Sequence[str], say: Callable[[str], None]) -> RecordResults:
    """Records each of the named benchmark networks in every mode on every link, and returns the reports."""
    results = RecordResults(describe_machine(), networks)
    say("building the networks")
    skeletons = {name: zoo_skeleton(name) for name in networks}
    results.runs = {name: {link: {} for link in (*PRESETS, NO_DELAY)} for name in networks}
    with warm_device() as device:
        with Tee(device.home) as tee:

            def median_run(skeleton: bytes, options: RecordOptions, repeats: int = REPEATS) -> ReportDict:
                runs = []
                for _ in range(repeats):
                    time.sleep(_SETTLE_SECONDS)
                    runs.append(device.record(tee, skeleton, options).report)
                return sorted(runs, key=lambda run: run["seconds"])[repeats // 2]

            for name, skeleton in skeletons.items():
                say(f"recording {name} with prediction")
                runs = results.runs[name]
                runs[NO_DELAY]["pipelined"] = median_run(skeleton, RecordOptions())
                for link_name, link in PRESETS.items():
                    runs[link_name]["mds"] = median_run(skeleton, RecordOptions("mds", link), repeats=1)
                    runs[link_name]["pipelined"] = median_run(skeleton, RecordOptions(link=link))
                cellular = PRESETS["cellular"]
                results.cold[name] = median_run(skeleton, RecordOptions(link=cellular, cold=True), repeats=1)
                with_injections = RecordOptions(
                    link=cellular, injected_mispredictions=INJECTED_MISPREDICTIONS
                )
                results.injected[name] = median_run(skeleton, with_injections)
            for jobs in SCALING_JOBS:
                say(f"recording a network of {jobs} jobs")
                results.scaling[jobs] = median_run(chain_skeleton(jobs), RecordOptions())
        _measure_blocking_modes(device, skeletons, results, say)
    return results


def _measure_blocking_modes(
    device: ScratchDevice, skeletons: Mapping[str, bytes], results: RecordResults, say: Callable[[str], None]
) -> None:
    """Adds the runs of the modes that do not predict to `results`.

    Each takes minutes, nearly all of them spent waiting for the link, so they run side by side.
    """
    blocking = [name for name, mode in MODES.items() if not mode.speculates]
    cases = [(name, link, mode) for mode in blocking for link in reversed(PRESETS) for name in skeletons]
    pool = ThreadPoolExecutor(PARALLEL_RUNS)
    tees: list[Tee] = []

    def record(name: str, link: str, mode: str) -> ReportDict:
        with Tee(device.home) as tee:
            tees.append(tee)
            return device.record(tee, skeletons[name], RecordOptions(mode, PRESETS[link])).report

    try:
        futures = [pool.submit(record, *case) for case in cases]
        for (name, link, mode), future in zip(cases, futures, strict=True):
            say(f"recording without prediction; waiting for {name} in mode {mode} on {link}")
            results.runs[name][link][mode] = future.result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
        for tee in tees:  # after a Ctrl-C, killing their TEEs is what ends the threads
            tee.kill()
