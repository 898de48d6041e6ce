"""Moves the records of sealed inference into and out of the GPU's memory, each with its own shapes."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from client_tee.protocol.record_layout import RecordLayout
from client_tee.tensor_group import TensorGroup, shaped
from gpuspec.hardware import Memory
from gpuspec.shaders import Shape
from grt_trust.errors import Refused
from grt_trust.jobs.manifest import ModelCard, NamedTensor
from replayer.recording import TensorBinding
from replayer.replay import BAD_INDEX, BadIndex, Replayer
from replayer.sizes import BadShape, CheckFailed


class Advice(NamedTuple):
    """What the sender of a record can do about its sizes."""

    outgrown: str  # when the state has left its range
    unequal: str  # when sizes differ that must be the same


_FOR_JOBS = Advice("send fewer records", "agree on the shapes, and seal them again")


class RecordTensors:
    """A sealed model's inputs and outputs in the GPU's memory."""

    def __init__(self, card: ModelCard, replayer: Replayer, memory: Memory) -> None:
        self._card = card
        self._recording = replayer.recording
        self._sizes = replayer.sizes
        self._memory = memory
        self._least_outputs = [self._shape(tensor, {}) for tensor in card.outputs]
        self._last_read: dict[RecordLayout, tuple[list[Shape], TensorGroup]] = {}  # Shapes seldom change.

    def put(self, layout: RecordLayout, shapes: Sequence[Shape], record: bytes | bytearray) -> None:
        """Copies in a record of inputs, whose shapes the caller has checked against the card."""
        if self._sizes:
            self._sizes.set_input_shapes(dict(zip(layout.positions, shapes, strict=True)))
        tensors = self._group(self._recording.inputs, layout, shapes)
        tensors.put(0, memoryview(record)[layout.header_size :][: tensors.size])

    def start_state(self) -> None:
        """Gives the state its first shapes, once a request's first records are in.

        An axis that varies gets the size of an input that shares its range, or else its least size.
        """
        if self._sizes:
            inputs = self._card.inputs
            state = {name for stage in self._card.stages for name in stage.state.values()}
            given = dict(self._varying_sizes(leave_out=state))
            self._sizes.set_input_shapes(
                {n: self._shape(tensor, given) for n, tensor in enumerate(inputs) if tensor.name in state}
            )

    def run(self, run: Callable[[], None], record: str, advice: Advice = _FOR_JOBS) -> str:
        """Calls `run` for the record that is in place. Returns "", or why its outputs are worthless.

        Every receiver gets that reason, so it holds no size, which could be of another party's data.
        """
        try:
            run()
        except BadIndex:
            return BAD_INDEX
        except CheckFailed as failure:
            check = failure.check
            if check.number in self._card.bound_checks and check.value > check.high:
                return (
                    f"in {record}, a size or a loop has passed its bound of {check.high:,}; "
                    "the owner must seal with a larger --bound"
                )
            return f"the model cannot take the sizes that follow from {record}; check its inputs"
        except BadShape:
            if self._inputs_agree():
                return (
                    f"in {record}, the state has left its range; "
                    f"{advice.outgrown}, or have the model sealed with a wider one"
                )
            return f"in {record}, inputs or state differ in a size that they share; {advice.unequal}"
        return ""

    def _inputs_agree(self) -> bool:
        """Returns whether all axes that share a range, among the inputs and the state, have one size."""
        sizes = self._varying_sizes(leave_out=set())
        return len(dict(sizes)) == len(sizes)

    def output_shapes(self, layout: RecordLayout) -> list[Shape]:
        """Returns the shapes from the last run that gave any, or the least ones if none has."""
        shapes = (self._sizes and self._sizes.output_shapes) or self._least_outputs
        return [shapes[position] for position in layout.positions]

    def read_inputs(self, layout: RecordLayout) -> bytes:
        """Returns a record of inputs as they are now, which is of use for state."""
        known = self._sizes.input_shapes if self._sizes else [tensor.shape for tensor in self._card.inputs]
        shapes = [known[position] or () for position in layout.positions]
        return layout.pack(shapes, self._group(self._recording.inputs, layout, shapes).read())

    def read(self, layout: RecordLayout) -> bytes:
        """Returns a record of the last run's outputs."""
        shapes = self.output_shapes(layout)
        if layout not in self._last_read or self._last_read[layout][0] != shapes:
            if misfit := layout.misfit(shapes):
                raise Refused(f"the model does not keep to its card: {misfit}; have it sealed again")
            self._last_read[layout] = shapes, self._group(self._recording.outputs, layout, shapes)
        contents = self._last_read[layout][1].read()
        return layout.pack(shapes, contents) if layout.header_size else contents

    def _varying_sizes(self, leave_out: set[str]) -> set[tuple[int, int]]:
        """Returns each varying axis of the inputs, as the card gives it, with the size that it has now."""
        shapes = self._sizes.input_shapes if self._sizes else ()
        return {
            (axis, size)
            for tensor, shape in zip(self._card.inputs, shapes, strict=False)
            for axis, size in zip(tensor.shape, shape or (), strict=False)
            if axis < 0 and tensor.name not in leave_out
        }

    def _shape(self, tensor: NamedTensor, given: dict[int, int]) -> Shape:
        """Returns a tensor's shape with the `given` sizes of varying axes, and the least of the others."""
        limits = tensor.limits(self._card.ranges)
        return tuple(given.get(axis, low) for axis, (low, _) in zip(tensor.shape, limits, strict=True))

    def _group(
        self, bindings: Sequence[TensorBinding], layout: RecordLayout, shapes: Sequence[Shape]
    ) -> TensorGroup:
        pairs = zip(layout.positions, shapes, strict=True)
        return TensorGroup([shaped(bindings[position], shape) for position, shape in pairs], self._memory)
