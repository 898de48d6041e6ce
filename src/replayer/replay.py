"""Drives a GPU from a verified recording, and stops at the first divergence."""

from gpuspec.hardware import Gpu
from replayer.interpreter import Decoded, Divergence, Interpreter
from replayer.recording import STATUS_SIZE, RecordingBody, Segment

BAD_INDEX = "an index is out of range; check the inputs that the model looks up, such as token ids"


class BadIndex(Exception):
    """The run is complete, but an index in its data was out of range, so its outputs are wrong."""


class Replayer:
    """Fill the weights and call `set_up`; then for each inference fill the inputs, `run`, and read."""

    def __init__(self, gpu: Gpu, recording: RecordingBody) -> None:
        self.recording = recording
        self.layers_done = 0  # of the current inference
        self._memory = gpu.memory
        self._interpreter = Interpreter(gpu, gpu.memory)
        self._setup, *layers, self._teardown = recording.segments()
        self._bounds = {0, *recording.entries, len(layers)}
        self._layers = [self._decode(*layer) for layer in layers]

    def set_up(self) -> None:
        _play(*self._decode(*self._setup))

    def run(self, layers: range | None = None) -> None:
        """A range must start a part of the recording, or go on from where the last one stopped."""
        start, stop = (0, len(self._layers)) if layers is None else (layers.start, layers.stop)
        if not (start in self._bounds or start == self.layers_done) or not start <= stop <= len(self._layers):
            raise ValueError(f"layers {start} to {stop} cannot follow layer {self.layers_done}")
        if start in self._bounds:
            self._status()[:] = bytes(STATUS_SIZE)
        self.layers_done = 0
        for name, actions in self._layers[start:stop]:
            _play(name, actions)
        if stop in self._bounds and any(self._status()):
            raise BadIndex(BAD_INDEX)
        self.layers_done = stop

    def tear_down(self) -> None:
        _play(*self._decode(*self._teardown))

    def _status(self) -> memoryview:
        address = self.recording.status_address
        return (
            memoryview(bytearray(STATUS_SIZE)) if address is None else self._memory.view(address, STATUS_SIZE)
        )

    def _decode(self, name: str, segment: Segment) -> tuple[str, list[Decoded]]:
        return name, list(map(self._interpreter.decode, segment.actions))


def _play(name: str, actions: list[Decoded]) -> None:
    try:
        for action in actions:
            action()
    except Divergence as divergence:
        raise Divergence(f"replay stopped in {name}, action {actions.index(action)}: {divergence}") from None
