"""Tensors of the shader's types. PyTorch cannot compute with wide unsigned integers, so uint16 and uint32
are held in the next larger signed type, and uint64 as the int64 with the same bits."""

from typing import NamedTuple

import torch
from torch import Tensor

SIGN = -(1 << 63)

_NATIVE = ("int8", "uint8", "int16", "int32", "int64", "float16", "float32", "float64")
_SAME = {name: getattr(torch, name) for name in _NATIVE} | {"uint64": torch.int64}
STORED = _SAME | {"bool": torch.uint8, "uint16": torch.int16, "uint32": torch.int32}
HELD = _SAME | {"bool": torch.bool, "uint16": torch.int32, "uint32": torch.int64}
_MASKS = {"uint16": 0xFFFF, "uint32": 0xFFFF_FFFF}


class CudaValue(NamedTuple):
    tensor: Tensor
    dtype: str

    @property
    def is_float(self) -> bool:
        return self.dtype.startswith("float")


def require(condition: object) -> None:
    if not condition:
        raise ValueError("the card cannot run this shader")


def from_stored(tensor: Tensor, dtype: str) -> CudaValue:
    return CudaValue(tensor, dtype) if dtype in _SAME else wrapped(tensor, dtype)


def wrapped(tensor: Tensor, dtype: str) -> CudaValue:
    """Integers keep their low bits."""
    tensor = tensor.to(HELD[dtype])
    return CudaValue(tensor & _MASKS[dtype] if dtype in _MASKS else tensor, dtype)


def cast(value: CudaValue, dtype: str) -> CudaValue:
    tensor = value.tensor
    if value.dtype == dtype:
        return value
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
    require(STORED[dtype].itemsize == STORED[value.dtype].itemsize)
    return from_stored(value.tensor.to(STORED[value.dtype]).view(STORED[dtype]), dtype)


def widened(value: CudaValue) -> CudaValue:
    """Half-precision sums are kept in single precision."""
    return cast(value, "float32") if value.dtype == "float16" else value


def halved(bits: Tensor) -> Tensor:
    """Of a uint64."""
    return (bits >> 1) & ~SIGN


def ordered(value: CudaValue) -> Tensor:
    """Numbers that PyTorch orders as the value's are. `from_ordered` undoes it."""
    if value.dtype == "bool":
        return value.tensor.to(torch.uint8)
    return value.tensor ^ SIGN if value.dtype == "uint64" else value.tensor


def from_ordered(tensor: Tensor, dtype: str) -> CudaValue:
    return CudaValue(tensor ^ SIGN if dtype == "uint64" else tensor.to(HELD[dtype]), dtype)


def _rounded_to_odd(doubles: Tensor) -> Tensor:
    """To single precision, through which PyTorch goes, in such a way that rounding again does no harm."""
    single = doubles.float()
    bits = single.view(torch.int32) - (single.abs() > doubles.abs()).int()
    return (bits | (single != doubles).int()).view(torch.float32)


def _truncated(floats: Tensor, dtype: str) -> Tensor:
    """What does not fit becomes the least integer, as on x86. A card would saturate."""
    floats = floats.float() if floats.dtype == torch.float16 else floats
    if dtype == "uint64":
        floats = torch.where(floats >= 2.0**63, floats - 2.0**64, floats)
    limit = 2.0**63 if HELD[dtype] == torch.int64 else 2.0**31
    return floats.masked_fill(~(floats.abs() < limit), -limit).to(torch.int64)
