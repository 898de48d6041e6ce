"""Measures recording: every mode on both of the paper's links, through the real link emulator."""

import os
import platform
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from gpushim.modes import MODES
from grt.bench.scratch_device import ScratchDevice, chain_skeleton, warm_rig, zoo_skeleton
from grt.recordings.recording import RecordOptions
from grt.recordings.remote.link_emulator import PRESETS
from grt.tee.client import Tee

QUICK_NETWORKS = ("mnist",)
NO_DELAY = "loopback"
INJECTED = 5
SCALING_JOBS = (10, 250, 500, 1000)
REPEATS = 3  # of the pipelined runs; the median counts
AT_ONCE = 4  # more would compete for the CPU, and so flatter the modes that predict

_SETTLE_SECONDS = 0.25  # the recorder starts its next worker as each recording ends

Facts = Mapping[str, Any]  # as `grt record --json` prints them


@dataclass
class RecordResults:
    machine: str
    networks: Sequence[str]
    runs: dict[str, dict[str, dict[str, Facts]]] = field(default_factory=dict)  # by network, link and mode
    cold: dict[str, Facts] = field(default_factory=dict)  # pipelined, on the cellular link
    injected: dict[str, Facts] = field(default_factory=dict)  # the same, with INJECTED mispredictions
    scaling: dict[int, Facts] = field(default_factory=dict)  # pipelined with no delay, by number of jobs


def measure(networks: Sequence[str], say: Callable[[str], None]) -> RecordResults:
    results = RecordResults(f"{len(os.sched_getaffinity(0))} {platform.machine()} cores", networks)
    say("building the networks")
    skeletons = {name: zoo_skeleton(name) for name in networks}
    results.runs = {name: {link: {} for link in (*PRESETS, NO_DELAY)} for name in networks}
    with warm_rig() as rig:
        with Tee(rig.home) as tee:

            def median_run(skeleton: bytes, options: RecordOptions, repeats: int = REPEATS) -> Facts:
                runs = []
                for _ in range(repeats):
                    time.sleep(_SETTLE_SECONDS)
                    runs.append(rig.record(tee, skeleton, options).report)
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
                spoilt = RecordOptions(link=cellular, injected_mispredictions=INJECTED)
                results.injected[name] = median_run(skeleton, spoilt)
            for jobs in SCALING_JOBS:
                say(f"recording a network of {jobs} jobs")
                results.scaling[jobs] = median_run(chain_skeleton(jobs), RecordOptions())
        _measure_blocking_modes(rig, skeletons, results, say)
    return results


def _measure_blocking_modes(
    rig: ScratchDevice, skeletons: Mapping[str, bytes], results: RecordResults, say: Callable[[str], None]
) -> None:
    """Each takes minutes, nearly all of them spent waiting for the link, so they run side by side."""
    blocking = [name for name, mode in MODES.items() if not mode.speculates]
    cases = [(name, link, mode) for mode in blocking for link in reversed(PRESETS) for name in skeletons]
    pool = ThreadPoolExecutor(AT_ONCE)
    tees: list[Tee] = []

    def record(name: str, link: str, mode: str) -> Facts:
        with Tee(rig.home) as tee:
            tees.append(tee)
            return rig.record(tee, skeletons[name], RecordOptions(mode, PRESETS[link])).report

    try:
        futures = [pool.submit(record, *case) for case in cases]
        for (name, link, mode), future in zip(cases, futures, strict=True):
            say(f"recording without prediction; waiting for {name} in mode {mode} on {link}")
            results.runs[name][link][mode] = future.result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
        for tee in tees:  # after a Ctrl-C, this is what ends the threads
            tee.kill()
