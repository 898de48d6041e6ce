"""Reads and writes a shader's views on the card, for the cuda engine.

A view is a strided tensor at an offset in one of a job's buffers, and `memory` is the card's copy of that
buffer's bytes. PyTorch has no negative strides, so such axes are walked forward and then flipped.
"""

import math

import torch
from msgspec.structs import replace
from torch import Tensor

from gpuspec.shaders import View
from simgpu.engine import byte_range
from simgpu.engine.cuda.values import HELD, STORED, CudaValue, from_stored, require


def is_dense(view: View) -> bool:
    """Returns whether the view covers its whole byte range, with no gaps and no repeats."""
    covered = 1
    for stride, size in sorted(zip(map(abs, view.strides), view.shape, strict=True)):
        if size > 1 and stride != covered:
            return False
        covered *= size
    return True


def unbroadcast(view: View) -> View:
    """Returns the view with each axis that only repeats its elements shrunk to size 1."""
    sizes = zip(view.shape, view.strides, strict=True)
    return replace(view, shape=tuple(size if stride else min(size, 1) for size, stride in sizes))


def load(view: View, memory: Tensor) -> CudaValue:
    """Returns the view's elements, without a copy where possible."""
    tensor = _with_positive_strides(view, memory)
    backward = _backward_axes(view)
    return from_stored(tensor.flip(backward) if backward else tensor, view.dtype)


def loads_without_copy(view: View) -> bool:
    """Returns whether what `load` returns is the memory itself."""
    return HELD[view.dtype] == STORED[view.dtype] and not _backward_axes(view)


def store(view: View, memory: Tensor, tensor: Tensor) -> None:
    """Writes a tensor, broadcast to the view's shape. A view that repeats its elements is refused."""
    tensor = tensor.expand(view.shape)
    backward = _backward_axes(view)
    require(unbroadcast(view) == view or not math.prod(view.shape))
    _with_positive_strides(view, memory).copy_(tensor.flip(backward) if backward else tensor)


def as_output(view: View, memory: Tensor) -> Tensor | None:
    """Returns the view as a tensor that a result can be computed straight into, or None if it cannot."""
    return (
        _with_positive_strides(view, memory) if view.dtype == "float32" and not _backward_axes(view) else None
    )


def _backward_axes(view: View) -> list[int]:
    return [axis for axis, size in enumerate(view.shape) if size > 1 and view.strides[axis] < 0]


def _with_positive_strides(view: View, memory: Tensor) -> Tensor:
    if 0 in view.shape:
        return torch.empty(view.shape, dtype=STORED[view.dtype], device=memory.device)
    items = memory[slice(*byte_range(view))].view(STORED[view.dtype])
    axes = zip(view.shape, view.strides, strict=True)
    return items.as_strided(view.shape, [abs(stride) if size > 1 else 1 for size, stride in axes])
