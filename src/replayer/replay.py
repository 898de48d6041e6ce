"""Replays a verified recording on a GPU, and stops as soon as the GPU answers differently than recorded.

The TEE runs this for every inference. No driver, runtime or compiler takes part.
"""

import math
from collections import defaultdict
from functools import partial

from gpuspec.hardware import Gpu
from replayer.interpreter import Decoded, Divergence, Interpreter
from replayer.recording import STATUS_SIZE, RecordingBody, Segment
from replayer.settling import SettledRegisters
from replayer.sizes import Sizes

BAD_INDEX = "an index is out of range; check the inputs that the model looks up, such as token ids"
_UNSETTLED = "; a recording by release 0.1 holds only at the GPU's steady timing, so record the model again"


class BadIndex(Exception):
    """The run is complete, but an index in its data was out of range, so its outputs are wrong."""


class Replayer:
    """A recording that is ready to run on one GPU.

    Copy the weights into memory and call `set_up`. Then, for each inference, copy the inputs in, call `run`,
    and read the outputs. If the recording has a size table, `sizes` takes and gives their shapes.
    """

    def __init__(self, gpu: Gpu, recording: RecordingBody) -> None:
        self.recording = recording
        self.layers_done = 0  # the layer at which the last `run` stopped
        self._memory = gpu.memory
        self._interpreter = Interpreter(SettledRegisters(gpu) if recording.settled else gpu, gpu.memory)
        # An entry point or the teardown may name a slot that is filled by a layer which has not run.
        self._interpreter.slots = defaultdict(int)
        self._setup, *layers, self._teardown = recording.segments()
        self._bounds = {0, *recording.entries, len(layers)}  # where entry points start and end
        self._layers = [self._decode(*layer) for layer in layers]
        self.sizes = None
        if table := recording.size_table:
            capacities = [math.prod(binding.shape) for binding in (*recording.inputs, *recording.outputs)]
            self.sizes = Sizes(table.layout, partial(gpu.memory.view, table.address, table.size), capacities)

    def set_up(self) -> None:
        self._play(*self._decode(*self._setup))

    def run(self, layers: range | None = None) -> None:
        """Runs a range of layers, or all of them. Raises `Divergence`, `BadIndex` or an error of `Sizes`.

        The range must begin at an entry point, or where the last range stopped.
        """
        start, stop = (0, len(self._layers)) if layers is None else (layers.start, layers.stop)
        may_start = start in self._bounds or start == self.layers_done
        if start == stop:  # It would count as a success, and release the outputs of a failed run.
            may_start = any(part.start == start == part.stop for part in self.recording.entry_layers)
        if not (may_start and start <= stop <= len(self._layers)):
            raise ValueError(f"layers {start} to {stop} cannot follow layer {self.layers_done}")
        if start in self._bounds:
            self._status()[:] = bytes(STATUS_SIZE)
            if self.sizes:
                self.sizes.begin_run()
        self.layers_done = 0
        for name, actions in self._layers[start:stop]:
            self._play(name, actions)
        if stop in self._bounds:
            if self.sizes:  # This comes first, since jobs that run after a failed check may find bad indices.
                self.sizes.end_run()
            if any(self._status()):
                raise BadIndex(BAD_INDEX)
        self.layers_done = stop

    def tear_down(self) -> None:
        self._play(*self._decode(*self._teardown))

    def rehearse(self) -> None:
        """Replays everything on what the memory holds, and each entry point again. Raises `Divergence`."""
        self.set_up()
        for layers in (range(len(self._layers)), *reversed(self.recording.entry_layers)):
            for name, actions in self._layers[layers.start : layers.stop]:
                self._play(name, actions)
        self.tear_down()

    def _status(self) -> memoryview:
        """Returns a view of the bad-index flag, or of spare zeros if the recording has no such flag."""
        address = self.recording.status_address
        if address is None:
            return memoryview(bytearray(STATUS_SIZE))
        return self._memory.view(address, STATUS_SIZE)

    def _decode(self, name: str, segment: Segment) -> tuple[str, list[Decoded]]:
        return name, list(map(self._interpreter.decode, segment.actions))

    def _play(self, name: str, actions: list[Decoded]) -> None:
        try:
            for action in actions:
                action()
        except Divergence as divergence:
            advice = "" if self.recording.settled else _UNSETTLED
            raise Divergence(
                f"replay stopped in {name}, action {actions.index(action)}: {divergence}{advice}"
            ) from None
