"""Copies tensors into and out of the GPU's memory."""

import bisect
import itertools
from collections.abc import Iterator, Sequence

from gpuspec.hardware import Memory
from gpuspec.shaders import Shape
from replayer.recording import TensorBinding


class TensorGroup:
    """Tensors in the GPU's memory that are read and written as one run of bytes, in their order."""

    def __init__(self, bindings: Sequence[TensorBinding], memory: Memory) -> None:
        self._extents = [(binding.address, binding.size) for binding in bindings]
        self._starts = [0, *itertools.accumulate([size for _, size in self._extents])]
        self.size = self._starts[-1]
        self._view = memory.view

    def put(self, offset: int, source: memoryview) -> None:
        for piece, place in self._pieces(offset, len(source)):
            piece[:] = source[place : place + len(piece)]

    def get(self, offset: int, target: memoryview) -> None:
        for piece, place in self._pieces(offset, len(target)):
            target[place : place + len(piece)] = piece

    def read(self) -> bytes:
        return b"".join([self._view(*extent) for extent in self._extents])

    def _pieces(self, offset: int, size: int) -> Iterator[tuple[memoryview, int]]:
        """Yields the memory of each tensor's part of the chunk at `offset`, and its place in that chunk."""
        if not 0 <= offset <= offset + size <= self.size:
            raise IndexError(f"{size} bytes at {offset} are outside {self.size} bytes of tensors")
        number = bisect.bisect_right(self._starts, offset) - 1
        skipped, done = offset - self._starts[number], 0
        while done < size:
            address, length = self._extents[number]
            taken = min(size - done, length - skipped)
            yield self._view(address + skipped, taken), done
            number, skipped, done = number + 1, 0, done + taken


def shaped(binding: TensorBinding, shape: Shape | None) -> TensorBinding:
    """Returns the part of a tensor's place that it fills when it has this shape. None means no part."""
    return TensorBinding(binding.address, binding.dtype, (0,) if shape is None else shape)
