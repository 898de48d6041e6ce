"""Represents a shader's dtypes as PyTorch tensors, and converts between them as numpy does.

Every part of the cuda engine computes on these values. PyTorch cannot compute with wide unsigned integers, so
uint16 and uint32 are held in the next larger signed type, and uint64 as the int64 with the same bits.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from gpuspec.shaders import NARROW_FLOATS

SIGN = -(1 << 63)  # the sign bit of an int64
_BAND = 1 << 24  # elements: enough to keep a card busy, and little of its memory

_NATIVE = ("int8", "uint8", "int16", "int32", "int64", *NARROW_FLOATS, "float32", "float64")
_SAME = {name: getattr(torch, name) for name in _NATIVE} | {"uint64": torch.int64}
# Each dtype's PyTorch type in memory, where it must have the same size, and while it is computed with.
STORED = _SAME | {"bool": torch.uint8, "uint16": torch.int16, "uint32": torch.int32}
HELD = _SAME | {"bool": torch.bool, "uint16": torch.int32, "uint32": torch.int64}
_MASKS = {"uint16": 0xFFFF, "uint32": 0xFFFF_FFFF}


class CudaValue(NamedTuple):
    """A tensor, and the shader's dtype that it stands for. The tensor's own type is `HELD[dtype]`."""

    tensor: Tensor
    dtype: str

    @property
    def is_float(self) -> bool:
        return "float" in self.dtype


def require(condition: object) -> None:
    """Raises ValueError unless the condition holds, which leaves the job to the numpy engine."""
    if not condition:
        raise ValueError("the card cannot run this shader")


def band_length(size: int) -> int:
    """Returns how many items of this size to work on at a time, where all at once could fill the card."""
    return max(1, _BAND // max(size, 1))


def from_stored(tensor: Tensor, dtype: str) -> CudaValue:
    """Returns the value of a tensor that has the type `STORED[dtype]`, as memory does."""
    return CudaValue(tensor, dtype) if dtype in _SAME else wrapped(tensor, dtype)


def wrapped(tensor: Tensor, dtype: str) -> CudaValue:
    """Converts a tensor to a value of `dtype`. Integers that do not fit keep their low bits."""
    tensor = tensor.to(HELD[dtype])
    return CudaValue(tensor & _MASKS[dtype] if dtype in _MASKS else tensor, dtype)


def cast(value: CudaValue, dtype: str) -> CudaValue:
    """Converts a value to `dtype`, with the rounding and overflow of numpy's `astype` on x86."""
    tensor = value.tensor
    if value.dtype == dtype:
        return value
    if "bfloat16" in (value.dtype, dtype) and "float32" not in (value.dtype, dtype):
        return cast(cast(value, "float32"), dtype)
    if value.is_float and "int" in dtype:
        return wrapped(_truncated(tensor, dtype), dtype)
    if value.dtype == "uint64" and dtype.startswith("float"):
        wide = torch.float64 if dtype == "float64" else torch.float32
        half = halved(tensor) | (tensor & 1)  # the last bit still decides the rounding
        tensor = torch.where(tensor < 0, half.to(wide) * 2, tensor.to(wide))
    if (value.dtype, dtype) == ("float64", "float16"):
        tensor = _rounded_to_odd(tensor)
    return wrapped(tensor, dtype)


def bitcast(value: CudaValue, dtype: str) -> CudaValue:
    """Reinterprets a value's bits as another dtype of the same size."""
    require(STORED[dtype].itemsize == STORED[value.dtype].itemsize)
    return from_stored(value.tensor.to(STORED[value.dtype]).view(STORED[dtype]), dtype)


def widened(value: CudaValue) -> CudaValue:
    """Converts floats of 16 bits to float32, in which their sums are kept. Other types stay as they are."""
    return cast(value, "float32") if value.dtype in NARROW_FLOATS else value


def halved(bits: Tensor) -> Tensor:
    """Returns half of a uint64, by a logical shift of the int64 that holds it."""
    return (bits >> 1) & ~SIGN


def ordered(value: CudaValue) -> Tensor:
    """Returns a tensor whose elements PyTorch orders as the value's own dtype would order them."""
    if value.dtype == "bool":
        return value.tensor.to(torch.uint8)
    return value.tensor ^ SIGN if value.dtype == "uint64" else value.tensor


def from_ordered(tensor: Tensor, dtype: str) -> CudaValue:
    """Undoes `ordered`."""
    return CudaValue(tensor ^ SIGN if dtype == "uint64" else tensor.to(HELD[dtype]), dtype)


def _rounded_to_odd(doubles: Tensor) -> Tensor:
    """Rounds doubles to single precision, to odd, so that rounding them again to half does no harm.

    PyTorch goes through single precision on its way from double to half.
    """
    single = doubles.float()
    bits = single.view(torch.int32) - (single.abs() > doubles.abs()).int()
    return (bits | (single != doubles).int()).view(torch.float32)


def _truncated(floats: Tensor, dtype: str) -> Tensor:
    """Truncates floats to integers. One that does not fit becomes the most negative, as on x86.

    A card would saturate instead.
    """
    floats = floats.float() if floats.dtype == torch.float16 else floats
    if dtype == "uint64":
        floats = torch.where(floats >= 2.0**63, floats - 2.0**64, floats)
    limit = 2.0**63 if HELD[dtype] == torch.int64 else 2.0**31
    return floats.masked_fill(~(floats.abs() < limit), -limit).to(torch.int64)
