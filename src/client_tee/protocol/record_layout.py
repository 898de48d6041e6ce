"""Lays out a record of sealed inference, which is one party's tensors for one run of a stage.

    record = the size of each axis that varies (8 each) | the tensors, end to end | any padding

So a record of fixed shapes is its tensors and nothing else. The parties and the TEE both use this.
"""

import math
import struct
from collections.abc import Sequence
from typing import Self

from gpuspec.shaders import ITEM_SIZES, Shape
from grt_trust.jobs.manifest import Manifest, NamedTensor, Range, Stage


class RecordLayout:
    """The records that hold the tensors with these `names`, out of a card's inputs or outputs."""

    def __init__(
        self, among: Sequence[NamedTensor], names: Sequence[str], ranges: Sequence[Range] | None, padded: bool
    ) -> None:
        positions = {tensor.name: position for position, tensor in enumerate(among)}
        self.positions = [positions[name] for name in names]  # in the card, and so in the recording
        self.tensors = [among[position] for position in self.positions]
        self._limits = [tensor.limits(ranges) for tensor in self.tensors]
        self._item_sizes = [ITEM_SIZES.get(tensor.dtype, 0) for tensor in self.tensors]
        varying_axes = sum(axis < 0 for tensor in self.tensors for axis in tensor.shape)
        self._header = struct.Struct(f"<{varying_axes}Q")
        self.header_size = self._header.size
        self.largest = self._size([tensor.most_elements for tensor in self.tensors])
        self.has_one_size = padded or not varying_axes

    @classmethod
    def of_inputs(cls, manifest: Manifest, party: str) -> Self:
        return cls(manifest.model.inputs, manifest.inputs_of(party), manifest.model.ranges, manifest.padded)

    @classmethod
    def of_outputs(cls, manifest: Manifest, party: str, stage: Stage) -> Self:
        card = manifest.model
        return cls(card.outputs, manifest.outputs_for(party, stage), card.ranges, manifest.padded)

    def read_shapes(self, data: bytes | bytearray, start: int = 0) -> list[Shape]:
        """Returns the shapes that the record at `start` claims to have. Ask `misfit` before using them."""
        sizes = iter(self._header.unpack_from(data, start))
        return [tuple(next(sizes) if axis < 0 else axis for axis in tensor.shape) for tensor in self.tensors]

    def misfit(self, shapes: Sequence[Shape]) -> str:
        """Names a tensor whose shape the card rules out, and its range, or returns "". It tells no size."""
        for tensor, limits, shape in zip(self.tensors, self._limits, shapes, strict=True):
            inside = all(low <= size <= high for size, (low, high) in zip(shape, limits, strict=True))
            if not inside or math.prod(shape) > tensor.most_elements:
                allowed = "x".join(str(low) if low == high else f"{low}..{high}" for low, high in limits)
                return f"the shape of {tensor.name!a} is outside its range, {allowed}"
        return ""

    def size(self, shapes: Sequence[Shape]) -> int:
        """Returns the size of a whole record whose tensors have these shapes."""
        return self.largest if self.has_one_size else self._size(list(map(math.prod, shapes)))

    def pack(self, shapes: Sequence[Shape], contents: bytes) -> bytes:
        """Returns the record of tensors with these shapes, whose `contents` lie end to end."""
        sizes = (
            size
            for tensor, shape in zip(self.tensors, shapes, strict=True)
            for axis, size in zip(tensor.shape, shape, strict=True)
            if axis < 0
        )
        return (self._header.pack(*sizes) + contents).ljust(self.size(shapes), b"\0")

    def _size(self, counts: Sequence[int]) -> int:
        pairs = zip(counts, self._item_sizes, strict=True)
        return self.header_size + sum(count * item_size for count, item_size in pairs)
