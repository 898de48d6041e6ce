"""The helpers with which the cpu engine's planner turns a shader's views into pointers and strides for the C.

A view is a strided tensor at an offset in one of a job's buffers. A span is that tensor at its address in
this process. Neighbouring axes that are evenly spaced in memory can be merged, which gives the C fewer and
longer loops.
"""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from gpuspec.shaders import ITEM_SIZES, Shape, View

# The most elements in a view. Its buffer sets no limit, since it may repeat them, and
# the C's arithmetic must not overflow.
MAX_COUNT = 1 << 36


class UnsupportedInC(Exception):
    """The C cannot run this shader, or the planner cannot be sure that it is well formed.

    The numpy engine then runs it, or faults.
    """


class AddressSpan(NamedTuple):
    """A strided tensor at an address in this process. Its strides count elements."""

    address: int
    dtype: str
    shape: Shape
    strides: Shape  # 0 along an axis of size 1


class MergedAxis(NamedTuple):
    """An axis that several spans share. It may stand for several of their original axes."""

    size: int
    steps: Shape  # the stride along this axis in each of the spans that are walked together


def require(condition: object) -> None:
    """Raises `UnsupportedInC` unless the condition holds."""
    if not condition:
        raise UnsupportedInC


def locate(view: View, buffers: Sequence[memoryview]) -> AddressSpan:
    """Returns the span of a view, which the caller has checked to lie inside its buffer."""
    require(0 < math.prod(view.shape) <= MAX_COUNT)
    item = ITEM_SIZES[view.dtype]
    address = np.frombuffer(buffers[view.buffer], np.uint8).ctypes.data + view.offset * item
    require(address % item == 0)
    strides = tuple(stride if size > 1 else 0 for size, stride in zip(view.shape, view.strides, strict=True))
    return AddressSpan(address, view.dtype, view.shape, strides)


def axes_of(shape: Shape, strides: Iterable[Shape]) -> list[MergedAxis]:
    """Returns the axes of several spans of one shape, given each span's strides."""
    return list(map(MergedAxis, shape, zip(*strides, strict=True)))


def merge_axes(axes: Iterable[MergedAxis]) -> list[MergedAxis]:
    """Returns the fewest axes that visit the same elements in the same order."""
    result: list[MergedAxis] = []
    for axis in axes:
        if axis.size == 1:
            continue
        if result and result[-1].steps == tuple(step * axis.size for step in axis.steps):
            result[-1] = MergedAxis(result[-1].size * axis.size, axis.steps)
        else:
            result.append(axis)
    return result


def uniform_step(shape: Shape, strides: Shape, single: int) -> int:
    """Returns the one step that visits all the elements in C order, or `single` if there is one element.

    It raises `UnsupportedInC` if the elements are not evenly spaced.
    """
    axes = merge_axes(axes_of(shape, [strides]))
    require(len(axes) <= 1)
    return axes[0].steps[0] if axes else single
