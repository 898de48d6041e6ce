"""Views at their real addresses, and the merging of their axes."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from gpuspec.shaders import ITEM_SIZES, Shape, View

MAX_COUNT = 1 << 36  # of a view, which may repeat its elements; this keeps the C from overflowing


class Unplanned(Exception):
    """The C cannot run this, or cannot be sure that it is well formed. The reference engine decides."""


class AddressSpan(NamedTuple):
    address: int
    dtype: str
    shape: Shape
    strides: Shape  # 0 along an axis of size 1


class MergedAxis(NamedTuple):
    size: int
    steps: Shape  # in each of several spans


def require(condition: object) -> None:
    if not condition:
        raise Unplanned


def locate(view: View, buffers: Sequence[memoryview]) -> AddressSpan:
    """The view must lie inside its buffer."""
    require(0 < math.prod(view.shape) <= MAX_COUNT)
    item = ITEM_SIZES[view.dtype]
    address = np.frombuffer(buffers[view.buffer], np.uint8).ctypes.data + view.offset * item
    require(address % item == 0)
    strides = tuple(stride * (size > 1) for size, stride in zip(view.shape, view.strides, strict=True))
    return AddressSpan(address, view.dtype, view.shape, strides)


def axes_of(shape: Shape, strides: Iterable[Shape]) -> list[MergedAxis]:
    return list(map(MergedAxis, shape, zip(*strides, strict=True)))


def merged(axes: Iterable[MergedAxis]) -> list[MergedAxis]:
    """The fewest axes that visit the same elements in the same order."""
    result: list[MergedAxis] = []
    for axis in axes:
        if axis.size == 1:
            continue
        if result and result[-1].steps == tuple(step * axis.size for step in axis.steps):
            result[-1] = MergedAxis(result[-1].size * axis.size, axis.steps)
        else:
            result.append(axis)
    return result


def even_step(shape: Shape, strides: Shape, single: int) -> int:
    """The step between all the elements, in C order; `single` if there is only one."""
    axes = merged(axes_of(shape, [strides]))
    require(len(axes) <= 1)
    return axes[0].steps[0] if axes else single
