"""The ways to run a model that the replay benchmark compares. Each is timed in a process of its own."""

import multiprocessing
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from gpuspec.skus import SKUS
from grt.baselines.native import native
from grt.errors import GpuError
from grt.home.folder import Home
from grt.model import Model
from grt.model.inputs import conform
from grt.tee.client import Tee
from grt.tensors.arrays import Array

_PROFILED_RUNS = 9
_ECHO = "import os\nwhile byte := os.read(0, 1): os.write(1, byte)"


class Case(NamedTuple):
    home: Home
    model: Path
    feeds: Mapping[str, Array]
    engine: str
    threads: int
    runs: int


@dataclass
class Timing:
    """In seconds. Loading starts from the model's file, and a run is from host array to host array."""

    load: float
    first: float
    median: float
    p99: float
    outside_kernels: float | None  # the median
    peak_memory_bytes: int
    layers: list[tuple[str, float]] = field(default_factory=list)


def apart(runner: Callable[..., Timing], *arguments: object) -> Timing:
    """So that its peak memory is its own, and no other runner's threads are still spinning."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        try:
            return pool.submit(runner, *arguments).result()
        except BrokenProcessPool:
            raise GpuError("a timed process has died; if memory ran out, free some and try again") from None


def time_replay(case: Case, recording: bytes) -> Timing:
    started = time.perf_counter()
    with Tee(case.home, case.engine) as tee:
        split = Model.load(case.model).split_as(tee.open(recording))
        tee.load(split)
        timing = _time(case, started, lambda: tee.run(conform(case.feeds, split)), lambda: tee.kernel_seconds)
        timing.peak_memory_bytes = _peak_memory(tee.pid)
        profiles = []
        for _ in range(_PROFILED_RUNS):
            tee.run(conform(case.feeds, split), range(len(tee.layers)))
            profiles.append(tee.layer_seconds)
        timing.layers = list(
            zip(tee.layers, map(statistics.median, zip(*profiles, strict=True)), strict=True)
        )
        return timing


def time_native(case: Case) -> Timing:
    started = time.perf_counter()
    split = Model.load(case.model).split({name: feed.shape for name, feed in case.feeds.items()})
    with native(split, SKUS[case.home.sku], engine=case.engine) as stack:
        return _time(
            case, started, lambda: stack.run(conform(case.feeds, split)), lambda: stack.kernel_seconds
        )


def time_onnxruntime(case: Case) -> Timing:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = case.threads
    started = time.perf_counter()
    session = onnxruntime.InferenceSession(case.model, options, providers=["CPUExecutionProvider"])
    return _time(case, started, lambda: session.run(None, case.feeds), None)


def time_pipe(trips: int) -> float:
    """The median of a bare round trip to a Python child process."""
    times: list[float] = []
    with subprocess.Popen(
        [sys.executable, "-c", _ECHO], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0
    ) as child:
        while child.stdin and child.stdout and len(times) < trips:
            started = time.perf_counter()
            child.stdin.write(b"?")
            child.stdout.read(1)
            times.append(time.perf_counter() - started)
    return statistics.median(times)


def _time(
    case: Case, started: float, run: Callable[[], object], kernels: Callable[[], float] | None
) -> Timing:
    load = time.perf_counter() - started
    times: list[float] = []
    outside: list[float] = []
    for _ in range(1 + case.runs):
        started = time.perf_counter()
        run()
        times.append(time.perf_counter() - started)
        if kernels:
            outside.append(times[-1] - kernels())
    first, *later = times
    p99 = statistics.quantiles(later, n=100, method="inclusive")[-1]
    overhead = statistics.median(outside[1:]) if outside else None
    return Timing(load, first, statistics.median(later), p99, overhead, _peak_memory("self"))


def _peak_memory(process: int | str) -> int:
    status = Path(f"/proc/{process}/status").read_text()
    return 1024 * int(status.partition("VmHWM:")[2].split()[0])
