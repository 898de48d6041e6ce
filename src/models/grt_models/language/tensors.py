"""Leaves tensors in a model's files until they are needed, and then reads a band of rows at a time."""

import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
from numpy.typing import NDArray

from grt_models.language.settings import UnsupportedModel

Array = NDArray[Any]

FLOAT_TYPES: dict[str, np.dtype[Any]] = {
    "F32": np.dtype("<f4"),
    "F16": np.dtype("<f2"),
    "BF16": onnx.helper.tensor_dtype_to_np_dtype(onnx.TensorProto.BFLOAT16),
}
BLOCK_TYPES = ("Q8_0", "Q4_0", "Q5_0", "Q4_K", "Q5_K", "Q6_K")

_BAND = 1 << 17  # values, so that work on a band stays in the processor's cache


class StoredTensor(NamedTuple):
    """A tensor of floats, or a matrix in one of ggml's block types, whose rows are then given as bytes."""

    type: str
    shape: tuple[int, ...]
    bands: Callable[[int, int], Iterator[Array]]  # yields the rows from the first number up to the second

    @property
    def dtype(self) -> np.dtype[Any]:
        return FLOAT_TYPES.get(self.type, np.dtype(np.uint8))

    @property
    def stored_shape(self) -> tuple[int, ...]:
        if self.type in FLOAT_TYPES:
            return self.shape
        import gguf

        return gguf.quant_shape_to_byte_shape(self.shape, gguf.GGMLQuantizationType[self.type])

    def read(self) -> Array:
        result, done = np.empty(self.stored_shape, self.dtype), 0
        for band in self.bands(0, len(result)):
            result[done : done + len(band)] = band
            done += len(band)
        return result

    def widened(self) -> "StoredTensor":
        """Returns a tensor of floats in single precision."""
        return StoredTensor(
            "F32", self.shape, lambda *rows: (it.astype(np.float32) for it in self.bands(*rows))
        )

    def equals(self, other: "StoredTensor") -> bool:
        """Compares two tensors of floats by value, and stops at the first band that differs."""
        if self.shape != other.shape:
            return False
        for band in _limits(self.shape, 0, self.shape[0]):
            first, second = (tensor.rows(*band).widened().read() for tensor in (self, other))
            if not np.array_equal(first, second, equal_nan=True):
                return False
        return True

    def rows(self, first: int, end: int) -> "StoredTensor":
        shape = (end - first, *self.shape[1:])
        return StoredTensor(self.type, shape, lambda start, stop: self.bands(first + start, first + stop))

    def transposed(self) -> "StoredTensor":
        """Returns the transpose of a matrix of floats."""

        def bands(first: int, end: int) -> Iterator[Array]:
            whole = self.read().T
            return (whole[start:stop] for start, stop in _limits(whole.shape, first, end))

        return StoredTensor(self.type, self.shape[::-1], bands)

    def reordered(self, order: NDArray[np.intp]) -> "StoredTensor":
        """Puts each run of as many rows as `order` has into that order."""

        def bands(first: int, end: int) -> Iterator[Array]:
            for start in range(first - first % len(order), end, len(order)):
                run = self.rows(start, start + len(order)).read()
                yield run[order[max(first - start, 0) : end - start]]

        return StoredTensor(self.type, self.shape, bands)

    def quantised(self, name: str) -> "StoredTensor":
        """Returns a matrix of floats in a block type, or as it is if its rows do not hold whole blocks."""
        import gguf

        kind = gguf.GGMLQuantizationType[name]
        if self.shape[1] % gguf.GGML_QUANT_SIZES[kind][0]:
            return self

        def bands(first: int, end: int) -> Iterator[Array]:
            for band in self.bands(first, end):
                yield gguf.quantize(np.ascontiguousarray(band, np.float32), kind)

        return StoredTensor(name, self.shape, bands)


def in_file(path: Path, offset: int, type_name: str, shape: tuple[int, ...]) -> StoredTensor:
    """Returns the tensor at `offset`. It is read, since mapped pages would count as the process's memory."""

    def bands(first: int, end: int) -> Iterator[Array]:
        row = tensor.stored_shape[1:]
        try:
            with path.open("rb") as file:
                file.seek(offset + first * math.prod(row) * tensor.dtype.itemsize)
                for start, stop in _limits(shape, first, end):
                    band = np.empty((stop - start, *row), tensor.dtype)
                    if file.readinto(band.reshape(-1).view(np.uint8).data) != band.nbytes:
                        raise EOFError("it has become shorter since it was opened")
                    yield band
        except (OSError, EOFError) as error:
            raise UnsupportedModel(f"cannot read {path} ({error}); get a fresh copy") from None

    tensor = StoredTensor(type_name, shape, bands)
    return tensor


def stacked(parts: Sequence[StoredTensor]) -> StoredTensor:
    """Returns the rows of tensors of one type, one tensor after another."""

    def bands(first: int, end: int) -> Iterator[Array]:
        for part in parts:
            count = part.shape[0]
            if first < count and end > 0:
                yield from part.bands(max(first, 0), min(end, count))
            first, end = first - count, end - count

    return StoredTensor(parts[0].type, (sum(part.shape[0] for part in parts), *parts[0].shape[1:]), bands)


def _limits(shape: tuple[int, ...], first: int, end: int) -> Iterator[tuple[int, int]]:
    """Yields where each band starts and stops."""
    step = max(1, _BAND // max(1, math.prod(shape[1:])))
    return ((start, min(start + step, end)) for start in range(first, end, step))
