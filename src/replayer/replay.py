"""Drives a GPU from a verified recording, and stops at the first divergence."""

from collections.abc import Sequence

from gpuspec.hardware import Gpu
from replayer.interpreter import Divergence, Interpreter
from replayer.recording import STATUS_SIZE, Binding, Recording, Segment

BAD_INDEX = "an index is out of range; check the inputs that the model looks up, such as token ids"


class BadIndex(Exception):
    """The run is complete, but an index in its data was out of range, so its outputs are wrong."""


class Replayer:
    """Call `set_up`; fill the weights; then for each inference fill the inputs, `run`, and read."""

    def __init__(self, gpu: Gpu, recording: Recording) -> None:
        self._memory = gpu.memory
        self._interpreter = Interpreter(gpu, gpu.memory)
        self._setup, *self._layers, self._teardown = recording.segments()
        self._status_address = recording.status_address
        self.weights = self._views(recording.weights)
        self.inputs = self._views(recording.inputs)
        self.outputs = self._views(recording.outputs)

    def set_up(self) -> None:
        self._play(*self._setup)

    def run(self) -> None:
        status = memoryview(bytearray(STATUS_SIZE))
        if self._status_address is not None:
            status = self._memory.view(self._status_address, STATUS_SIZE)
        status[:] = bytes(STATUS_SIZE)
        for name, layer in self._layers:
            self._play(name, layer)
        if any(status):
            raise BadIndex(BAD_INDEX)

    def tear_down(self) -> None:
        self._play(*self._teardown)

    def _views(self, bindings: Sequence[Binding]) -> list[memoryview]:
        return [self._memory.view(binding.address, binding.size) for binding in bindings]

    def _play(self, name: str, segment: Segment) -> None:
        run = self._interpreter.run
        for number, action in enumerate(segment.actions):
            try:
                run(action)
            except Divergence as divergence:
                raise Divergence(f"replay stopped in {name}, action {number}: {divergence}") from None
