"""Views of a buffer's bytes on the card. PyTorch has no negative strides, so those axes are flipped."""

import math

import torch
from msgspec.structs import replace
from torch import Tensor

from gpuspec.shaders import ITEM_SIZES, View
from simgpu.engine.cuda.values import STORED, CudaValue, from_stored, require


def reach(view: View) -> tuple[int, int]:
    """From its first byte to the end of its last. It must not be empty."""
    steps = [(size - 1) * stride for size, stride in zip(view.shape, view.strides, strict=True)]
    first = view.offset + sum(step for step in steps if step < 0)
    last = view.offset + sum(step for step in steps if step > 0)
    return first * ITEM_SIZES[view.dtype], (last + 1) * ITEM_SIZES[view.dtype]


def is_dense(view: View) -> bool:
    """Whether it covers all that it reaches."""
    covered = 1
    for stride, size in sorted(zip(map(abs, view.strides), view.shape, strict=True)):
        if size > 1 and stride != covered:
            return False
        covered *= size
    return True


def unbroadcast(view: View) -> View:
    sizes = zip(view.shape, view.strides, strict=True)
    return replace(view, shape=tuple(size if stride else min(size, 1) for size, stride in sizes))


def load(view: View, memory: Tensor) -> CudaValue:
    tensor, backward = _forward(view, memory), _backward_axes(view)
    return from_stored(tensor.flip(backward) if backward else tensor, view.dtype)


def store(view: View, memory: Tensor, tensor: Tensor) -> None:
    tensor, backward = tensor.expand(view.shape), _backward_axes(view)
    require(unbroadcast(view) == view or not math.prod(view.shape))
    _forward(view, memory).copy_(tensor.flip(backward) if backward else tensor)


def room(view: View, memory: Tensor) -> Tensor | None:
    """The view itself, if a result can be computed straight into it."""
    return _forward(view, memory) if view.dtype == "float32" and not _backward_axes(view) else None


def _backward_axes(view: View) -> list[int]:
    return [axis for axis, size in enumerate(view.shape) if size > 1 and view.strides[axis] < 0]


def _forward(view: View, memory: Tensor) -> Tensor:
    if 0 in view.shape:
        return torch.empty(view.shape, dtype=STORED[view.dtype], device=memory.device)
    items = memory[slice(*reach(view))].view(STORED[view.dtype])
    axes = zip(view.shape, view.strides, strict=True)
    return items.as_strided(view.shape, [abs(stride) if size > 1 else 1 for size, stride in axes])
