"""Operators that pick elements, or put tensors together."""

from gpuspec import shaders
from gpustack.compiler import views
from gpustack.compiler.call import Call, distinct_axes, one_axis, required
from gpustack.compiler.dtypes import INDICES
from gpustack.compiler.ir import BAD_INDEX, Value, head
from gpustack.compiler.table import operator
from gpustack.skeleton import SkeletonError

_OPEN_ENDS = (2**31 - 1, 2**63 - 1)


@operator("Concat")
def concat(call: Call) -> Value:
    parts = [call.input(position) for position in range(max(call.arity, 1))]
    return views.concatenate(parts, one_axis(call.integer("axis"), parts[0].rank))


@operator("Gather")
def gather(call: Call) -> Value:
    data, indices = call.input(0), call.input(1, INDICES)
    axis = one_axis(call.integer("axis", 0), data.rank)
    if indices.count and not data.shape[axis]:
        raise SkeletonError(f"axis {axis} is empty, so every index is out of range")
    shape = data.shape[:axis] + indices.shape + data.shape[axis + 1 :]
    return head(shaders.Gather(axis), (data, indices, BAD_INDEX), data.dtype, shape)


@operator("Slice", structural=(1, 2, 3, 4))
def take_slice(call: Call) -> Value:
    x = call.input(0)
    starts = required("starts", call.integer_list("starts", 1, since=10))
    ends = required("ends", call.integer_list("ends", 2, since=10))
    axes = call.integer_list("axes", 3, since=10) or range(len(starts))
    steps = (call.integer_list("steps", 4) if call.opset >= 10 else None) or (1,) * len(starts)
    if not len(starts) == len(ends) == len(axes) == len(steps):
        raise SkeletonError("starts, ends, axes and steps differ in length")
    for axis, start, end, step in zip(distinct_axes(axes, x.rank), starts, ends, steps, strict=True):
        x = views.select(x, axis, _positions(x.shape[axis], start, end, step))
    return x


def _positions(size: int, start: int, end: int, step: int) -> range:
    if step == 0:
        raise SkeletonError("a step is 0")
    if step < 0 and end in _OPEN_ENDS:  # nothing by the specification, everything to onnxruntime
        raise SkeletonError(f"a backward slice that ends at {end} is ambiguous; use a very negative end")
    start, end = (bound + size if bound < 0 else bound for bound in (start, end))
    if step > 0:
        return range(max(start, 0), min(end, size), step)
    return range(min(max(start, 0), size - 1), max(end, -1), step)
