"""Repeats and times the runs of `grt replay`, `grt run` and `grt native`, whole or layer by layer."""

import re
import statistics
import sys
import time
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from grt.cli.output import ProgressDisplay
from grt.engine_build import SLOW_ENGINE
from grt.errors import InputError
from simgpu.engine.config import EngineConfig

if TYPE_CHECKING:
    from grt.inference.model_runner import ModelRunner
    from grt.tensors.arrays import Array


class TimedRuns(NamedTuple):
    """The outputs of the last run, and the times of all the runs under their names in `--json`."""

    outputs: "Mapping[str, Array]"
    load_seconds: float
    run_seconds: list[float]
    kernel_seconds: list[float]  # the part of each run that was spent in the engine
    engine: str


class Runnable(Protocol):
    """A loaded model that `time_runs` can run, in the TEE or natively."""

    @property
    def engine(self) -> EngineConfig: ...

    @property
    def kernel_seconds(self) -> float:
        """Returns the part of the last run that was spent in the engine."""

    def run(self, inputs: "Sequence[Array]") -> "Mapping[str, Array]": ...


class LayerRange(NamedTuple):
    """The layers that `--layers A:B` chooses. `stop` is None if they go on to the last."""

    start: int
    stop: int | None

    @classmethod
    def parse(cls, text: str) -> "LayerRange":
        """Reads the option's value, and refuses one that no recording could satisfy."""
        if match := re.fullmatch(r"(\d{0,9}):(\d{0,9})", text.strip(), re.ASCII):
            start = int(match[1] or 0)
            stop = int(match[2]) if match[2] else None
            if stop is None or start < stop:
                return cls(start, stop)
        raise InputError(
            f"--layers must be A:B with A less than B, such as 3:9, or `:` for all layers, not {text[:40]!r}"
        )

    def within(self, count: int) -> range:
        """Returns the layers' numbers in a recording with `count` layers, or refuses if it has too few."""
        chosen = range(self.start, count if self.stop is None else self.stop)
        if not chosen or chosen.stop > count:
            raise InputError(
                f"--layers must be a range within 0:{count} for this recording, "
                f"not '{self.start}:{self.stop or ''}'; "
                "a layer is a submission, so record with --chain 1 to have one for each job"
            )
        return chosen


class LayerProfile:
    """A `Runnable` that also keeps the times of the layers that `--layers A:B` chooses.

    Each run starts at the first layer. It stops after the last chosen one, unless `to_the_end` is set.
    """

    def __init__(self, runner: "ModelRunner", layers: LayerRange, to_the_end: bool) -> None:
        count = len(runner.tee.layers)
        self.engine = runner.engine
        self.kernel_seconds = 0.0
        self._runner = runner
        self._chosen = layers.within(count)
        self._needed = range(count if to_the_end else self._chosen.stop)
        self._times: list[Sequence[float]] = []  # of each layer, in each run
        self._fallbacks: Sequence[list[str]] | None = None  # of each layer, in the last run

    def run(self, inputs: "Sequence[Array]") -> "Mapping[str, Array]":
        outputs = self._runner.run(inputs, self._needed)
        self.kernel_seconds = self._runner.kernel_seconds
        self._times.append(self._runner.tee.layer_seconds)
        self._fallbacks = self._runner.tee.layer_fallbacks
        return outputs

    def medians(self) -> list[dict[str, Any]]:
        """Returns the number, label and median time of each chosen layer, and its jobs that numpy ran.

        Those are None if the TEE does not tell.
        """
        return [
            {
                "number": number,
                "label": self._runner.tee.layers[number],
                "seconds": statistics.median(run[number] for run in self._times),
                "fallbacks": self._fallbacks[number] if self._fallbacks else None,
            }
            for number in self._chosen
        ]


def time_runs(
    model: Runnable,
    arrays: "Sequence[Array]",
    repeat: int,
    load_seconds: float,
    progress: ProgressDisplay,
) -> TimedRuns:
    """Runs the model `repeat` times on the same inputs, and warns if it has fallen back to a slow engine."""
    run_seconds = []
    kernel_seconds = []
    for number in range(repeat):
        progress.stage(f"run {number + 1} of {repeat}")
        started = time.perf_counter()
        outputs = model.run(arrays)
        run_seconds.append(time.perf_counter() - started)
        kernel_seconds.append(model.kernel_seconds)
    if model.engine.fallback:
        print(f"note: {SLOW_ENGINE}", file=sys.stderr)
    return TimedRuns(outputs, load_seconds, run_seconds, kernel_seconds, model.engine.name)
