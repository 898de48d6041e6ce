"""The helpers with which the cpu engine's planner turns a shader's views into pointers and strides for the C.

A view is a strided tensor at an offset in one of a job's buffers. A span is that tensor at its address in
this process. Neighbouring axes that are evenly spaced in memory can be merged, which gives the C fewer and
longer loops.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from gpuspec.shaders import ITEM_SIZES, MAX_RANK, Shape, View
from gpuspec.size_formulas import Evaluator
from gpuspec.sizes import varies
from simgpu.engine.cpu.template import drafted

# The most elements in a view. Its buffer sets no limit, since it may repeat them, and
# the C's arithmetic must not overflow.
MAX_COUNT = 1 << 36

_TYPICAL_CELL = 64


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

    @property
    def is_contiguous(self) -> bool:
        """Returns whether the elements lie side by side, in C order."""
        axes = merge_axes(axes_of(self.shape, [self.strides]))
        return not axes or (len(axes) == 1 and axes[0].steps == (1,))

    def is_dense_along(self, axis: int) -> bool:
        return self.strides[axis] == 1 or self.shape[axis] == 1


class MergedAxis(NamedTuple):
    """An axis that several spans share. It may stand for several of their original axes."""

    size: int
    steps: Shape  # the stride along this axis in each of the spans that are walked together


def require(condition: object) -> None:
    """Raises `UnsupportedInC` unless the condition holds."""
    if not condition:
        raise UnsupportedInC


def require_at_most(value: int, limit: int) -> None:
    """Requires that `value` is at most `limit`. If either varies, that becomes a guard of the template."""
    room = limit - value
    if varies(room):
        drafted().guards[room] = None
    else:
        require(room >= 0)


def require_inside(view: View, buffers: Sequence[memoryview]) -> None:
    """Requires that a view has elements, and that all of them lie inside its buffer.

    This is `check_views` for a view whose sizes may vary.
    """
    require(len(view.shape) == len(view.strides) <= 2 * MAX_RANK and view.dtype in ITEM_SIZES)
    require(0 <= view.buffer < len(buffers))
    # A guard would stop these too, but by then the planner has stored numbers that look like placeholders.
    require(math.prod(abs(size) for size in view.shape if not varies(size)) <= MAX_COUNT)
    require(varies(view.offset) or 0 <= view.offset <= MAX_COUNT)
    first = last = view.offset
    for size, stride in zip(view.shape, view.strides, strict=True):
        require_at_most(1, size)
        if size == 1:
            continue
        backward = _typical(stride) < 0
        require_at_most(0, -stride if backward else stride)
        require_at_most(-stride if backward else stride, MAX_COUNT)
        if backward:
            first += (size - 1) * stride
        else:
            last += (size - 1) * stride
    require_at_most(0, first)
    require_at_most(last + 1, len(buffers[view.buffer]) // ITEM_SIZES[view.dtype])


def _typical(size: int) -> int:
    """Returns a likely value of a size, for choices that affect only speed."""
    return Evaluator(defaultdict(lambda: _TYPICAL_CELL))(size) if varies(size) else size


def outermost_first(axes: Iterable[MergedAxis]) -> list[MergedAxis]:
    """Sorts axes by their steps in the first span, the longest step first."""
    return sorted(axes, key=lambda axis: -abs(_typical(axis.steps[0])))


def locate(view: View, buffers: Sequence[memoryview]) -> AddressSpan:
    """Returns the span of a view, which the caller has checked to lie inside its buffer."""
    require(0 not in view.shape)
    require_at_most(math.prod(view.shape), MAX_COUNT)
    item = ITEM_SIZES[view.dtype]
    address = np.frombuffer(buffers[view.buffer], np.uint8).ctypes.data + view.offset * item
    require(address % item == 0)
    strides = tuple(0 if size == 1 else stride for size, stride in zip(view.shape, view.strides, strict=True))
    return AddressSpan(address, view.dtype, view.shape, strides)


def repeating_strides(span: AddressSpan, shape: Shape) -> Shape:
    """Returns the strides with which a span repeats to fill `shape`."""
    missing = len(shape) - len(span.shape)
    require(missing >= 0)
    require(all(size in (1, wanted) for size, wanted in zip(span.shape, shape[missing:], strict=True)))
    return (0,) * missing + span.strides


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
