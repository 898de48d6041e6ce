"""Times the ways of running a model that `grt bench replay` compares: replay, native and onnxruntime.

Each `time_*` runner loads the model, runs it many times, and returns a `Timing`. `grt.bench.replay` calls
each in a process of its own.
"""

import importlib
import multiprocessing
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, TypeVar

from gpuspec.skus import SKUS
from grt.baselines.native import native
from grt.bench.environment import onnxruntime_session
from grt.errors import GpuError
from grt.home.folder import Home
from grt.model import Model
from grt.model.inputs import conform
from grt.tee.client import Tee
from grt.tee.platforms import DEFAULT_PLATFORM
from grt.tensors.arrays import Array

_Result = TypeVar("_Result")
_PROFILED_RUNS = 9
_ECHO = "import os\nwhile byte := os.read(0, 1): os.write(1, byte)"


class ReplayCase(NamedTuple):
    """A model and its inputs, with the settings under which every runner times it."""

    home: Home
    model: Path
    feeds: Mapping[str, Array]
    engine: str
    threads: int
    runs: int


@dataclass
class Timing:
    """One runner's times in seconds, and its peak memory.

    Loading starts from the model's file. A run lasts from input arrays to output arrays on the host.
    """

    load: float
    first: float  # the first run, which the figures below leave out
    median: float
    p99: float
    outside_kernels: float | None  # the median time that a run spends outside the engine's kernels
    peak_memory_bytes: int
    layers: list[tuple[str, float]] = field(default_factory=list)  # for a replay, each one's label and median


def time_in_subprocess(runner: Callable[..., _Result], *arguments: object) -> _Result:
    """Calls a runner in a new process, and returns its result.

    Its peak memory is then its own, and no other runner's threads are still spinning.
    """
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        try:
            return pool.submit(runner, *arguments).result()
        except BrokenProcessPool:
            raise GpuError("a timed process has died; if memory ran out, free some and try again") from None


def time_replay(case: ReplayCase, recording: bytes, platform: str = DEFAULT_PLATFORM) -> Timing:
    """Times the replay of a recording in a new TEE, and then each of its layers. The memory is the TEE's."""
    started = time.perf_counter()
    with Tee(case.home, case.engine, platform=platform) as tee:
        split = Model.load(case.model).split_as(tee.open(recording))
        tee.load(split)
        timing = _time_runs(
            case, started, lambda: tee.run(conform(case.feeds, split)), lambda: tee.kernel_seconds
        )
        timing.peak_memory_bytes = _peak_memory(tee.pid)
        profiles = []
        for _ in range(_PROFILED_RUNS):
            tee.run(conform(case.feeds, split), range(len(tee.layers)))
            profiles.append(tee.layer_seconds)
        medians = [statistics.median(seconds) for seconds in zip(*profiles, strict=True)]
        timing.layers = list(zip(tee.layers, medians, strict=True))
        return timing


def time_native(case: ReplayCase) -> Timing:
    """Times the GPU stack as it drives the simulated GPU directly, with no TEE and no recording."""
    started = time.perf_counter()
    split = Model.load(case.model).split({name: feed.shape for name, feed in case.feeds.items()})
    with native(split, SKUS[case.home.sku], engine=case.engine) as stack:
        return _time_runs(
            case, started, lambda: stack.run(conform(case.feeds, split)), lambda: stack.kernel_seconds
        )


def time_onnxruntime(case: ReplayCase) -> Timing:
    """Times onnxruntime on the CPU, with as many threads as the engine has."""
    importlib.import_module("onnxruntime")  # The other runners' imports are not timed either.
    started = time.perf_counter()
    session = onnxruntime_session(case.model, case.threads)
    return _time_runs(case, started, lambda: session.run(None, case.feeds), None)


def time_pipe(trips: int) -> float:
    """Returns the median seconds of a bare round trip over pipes to a Python child process."""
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


def _time_runs(
    case: ReplayCase, started: float, run: Callable[[], object], kernel_seconds: Callable[[], float] | None
) -> Timing:
    """Times the calls of `run`, for a model whose loading began at `started` and has just ended.

    `kernel_seconds` returns how long the last run spent in the engine's kernels.
    """
    load = time.perf_counter() - started
    times: list[float] = []
    outside: list[float] = []
    for _ in range(1 + case.runs):
        started = time.perf_counter()
        run()
        times.append(time.perf_counter() - started)
        if kernel_seconds:
            outside.append(times[-1] - kernel_seconds())
    first, *later = times
    p99 = statistics.quantiles(later, n=100, method="inclusive")[-1]
    overhead = statistics.median(outside[1:]) if outside else None
    return Timing(load, first, statistics.median(later), p99, overhead, _peak_memory("self"))


def _peak_memory(process: int | str) -> int:
    status = Path(f"/proc/{process}/status").read_text()
    return 1024 * int(status.partition("VmHWM:")[2].split()[0])
