"""Times the runs of `grt replay`, `grt run` and `grt native`."""

import re
import statistics
import sys
import time
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from grt.cli.output import ProgressDisplay
from grt.errors import InputError
from grt.tee.client import Tee
from grt.tee.engine_build import SLOW_ENGINE
from simgpu.engine.config import EngineConfig

if TYPE_CHECKING:
    from numpy.typing import NDArray


class Timed(NamedTuple):
    outputs: "Mapping[str, NDArray[Any]]"
    load_seconds: float
    run_seconds: list[float]
    kernel_seconds: list[float]
    engine: str


class Runner(Protocol):
    engine: EngineConfig
    kernel_seconds: float

    def run(self, inputs: "Sequence[NDArray[Any]]") -> "Mapping[str, NDArray[Any]]": ...


class LayerProfile:
    """Runs up to the end of some layers, or on to the outputs, and keeps those layers' times."""

    def __init__(self, tee: Tee, text: str, to_the_end: bool) -> None:
        count, match = len(tee.layers), re.fullmatch(r"(\d{0,9}):(\d{0,9})", text.strip(), re.ASCII)
        self._chosen = range(int(match[1] or 0), int(match[2] or count)) if match else range(0)
        if not self._chosen or self._chosen.stop > count:
            raise InputError(
                f"--layers {text[:40]!r} is not a range within 0:{count}, as this recording's layers are; "
                "a layer is a submission, so record with --chain 1 to have one for each job"
            )
        self.engine = tee.engine
        self.kernel_seconds = 0.0
        self._tee = tee
        self._needed = range(count if to_the_end else self._chosen.stop)
        self._times: list[Sequence[float]] = []

    def run(self, inputs: "Sequence[NDArray[Any]]") -> "Mapping[str, NDArray[Any]]":
        outputs = self._tee.run(inputs, self._needed)
        self.kernel_seconds = self._tee.kernel_seconds
        self._times.append(self._tee.layer_seconds)
        return outputs

    def medians(self) -> list[dict[str, Any]]:
        return [
            {
                "number": n,
                "label": self._tee.layers[n],
                "seconds": statistics.median(run[n] for run in self._times),
            }
            for n in self._chosen
        ]


def time_runs(
    runner: Runner,
    arrays: "Sequence[NDArray[Any]]",
    repeat: int,
    load_seconds: float,
    progress: ProgressDisplay,
) -> Timed:
    times, kernel_times = [], []
    for number in range(repeat):
        progress.stage(f"run {number + 1} of {repeat}")
        started = time.perf_counter()
        outputs = runner.run(arrays)
        times.append(time.perf_counter() - started)
        kernel_times.append(runner.kernel_seconds)
    if runner.engine.fallback:
        print(f"note: {SLOW_ENGINE}", file=sys.stderr)
    return Timed(outputs, load_seconds, times, kernel_times, runner.engine.name)
