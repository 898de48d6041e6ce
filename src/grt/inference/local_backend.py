"""Runs a session's model in a TEE on this device.

`ModelRunner` does the recording, loading and running, as it does for the command line. This adds what a
long-lived program needs: a new TEE if one dies, and inferences that stop between layers.
"""

import threading
import time
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike

from grt.baselines.oracle import Oracle
from grt.errors import InputError, TeeDied
from grt.inference.backend import Layer, LayerRun, Timings
from grt.inference.model_runner import ModelRunner
from grt.model.load.input_shapes import Dims, Shapes
from grt.recordings.provider import RecordingProvider
from grt.tensors.arrays import Array


class LocalBackend:
    """A model in this device's TEE. It owns the runner's provider, and so its TEEs."""

    def __init__(self, provider: RecordingProvider, runner: ModelRunner, oracle: Oracle | None) -> None:
        self.provider = provider
        self.runner = runner
        self.output_names: Sequence[str] = [info.name for info in runner.outputs]
        self.timings: Timings | None = None
        self.last_errors: Mapping[str, float] | None = None
        self._oracle = oracle
        self._unverified: dict[str, Array] = {}  # with an oracle, the inputs of the inference under way
        self._next_layer = 0  # of an inference that `run_layers` has left unfinished
        self._starter: threading.Thread | None = None  # the thread that started that inference

    def prepare(self, shapes: Shapes, dims: Dims) -> None:
        self._next_layer = 0
        self.runner.prepare(shapes, dims)

    def run(self, feeds: Mapping[str, ArrayLike]) -> dict[str, Array]:
        try:
            return self._timed_run(self._load(feeds))
        except TeeDied:  # It may have died unnoticed before this call, so a new one gets a try.
            return self._timed_run(self._load(feeds))

    def run_layers(self, feeds: Mapping[str, ArrayLike] | None, stop: int | None) -> LayerRun:
        inputs = []
        if feeds is not None:
            inputs = self._load(feeds)
            self._starter = threading.current_thread()
        elif not (self._next_layer and self.runner.tee.loaded):
            raise InputError("no inference is half way; give the inputs to start one")
        elif self._starter is not threading.current_thread():
            raise InputError("the unfinished inference is another thread's; give each thread a session")
        tee = self.runner.tee
        start = self._next_layer
        count = len(tee.layers)
        if stop is not None and not (isinstance(stop, int | np.integer) and start < stop <= count):
            raise InputError(f"stop must be an integer from {start + 1} to {count}, not {stop!r}")
        numbers = range(start, stop or count)
        self._next_layer = 0  # A run that fails cannot be continued.
        outputs = self._timed_run(inputs, numbers)
        layers = [
            Layer(number, tee.layers[number], seconds)
            for number, seconds in zip(numbers, tee.layer_seconds, strict=True)
        ]
        if numbers.stop < count:
            self._next_layer = numbers.stop
            return LayerRun(layers, None)
        return LayerRun(layers, [outputs[name] for name in self.output_names])

    def verify(self, outputs: Mapping[str, Array]) -> None:
        """Compares the outputs of the inference that has just ended with the oracle's, if there is one."""
        if self._oracle:
            self.last_errors = None
            self.last_errors = self._oracle.compare(self._unverified, outputs)

    def reset_state(self, values: Mapping[str, ArrayLike]) -> None:
        self._next_layer = 0
        self.runner.state.reset(values)

    def close(self) -> None:
        self.provider.close()

    def _load(self, feeds: Mapping[str, ArrayLike]) -> list[Array]:
        """Makes the TEE ready for a new inference, and returns its inputs as the GPU takes them."""
        self._next_layer = 0
        split, inputs = self.runner.load(feeds)
        if self._oracle:
            copies = {info.name: array.copy() for info, array in zip(split.inputs, inputs, strict=True)}
            self._unverified = {**copies, **split.pins}
        return inputs

    def _timed_run(self, inputs: Sequence[Array], layers: range | None = None) -> dict[str, Array]:
        runner = self.runner
        started = time.perf_counter()
        outputs = runner.run(inputs, layers)
        seconds = time.perf_counter() - started
        self.timings = Timings(runner.load_seconds, seconds, runner.kernel_seconds, runner.engine.name)
        return outputs
