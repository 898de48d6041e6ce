"""Operators that combine the elements along some axes."""

import math

from gpuspec.shaders import Reduction, ReductionOp, Shape
from gpustack.compiler.call import Call, distinct_axes, one_axis
from gpustack.compiler.dtypes import FLOATS, INDICES
from gpustack.compiler.ir import Value, accumulator, apply, cast, head, stored, widened
from gpustack.compiler.table import operator
from gpustack.compiler.views import reshape


def reduce(op: ReductionOp, x: Value, axes: Shape) -> Value:
    """In the accumulator's type. The axes stay, with size 1."""
    shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
    return head(Reduction(op, axes), (x,), "int64" if op.startswith("arg") else accumulator(x.dtype), shape)


def mean(x: Value, axes: Shape) -> Value:
    return cast(reduce("sum", x, axes) / math.prod(x.shape[axis] for axis in axes), x.dtype)


@operator("ReduceMean", structural=(1,))
def reduce_mean(call: Call) -> Value:
    x = call.input(0, FLOATS | INDICES | {"uint32", "uint64"})
    listed = call.integer_list("axes", 1, since=18)
    keep = call.flag("keepdims", True)
    if call.flag("noop_with_empty_axes", since=18) and not listed:
        return x
    axes = distinct_axes(listed or range(x.rank), x.rank)
    y = mean(x, axes)
    return y if keep else reshape(y, tuple(size for axis, size in enumerate(x.shape) if axis not in axes))


@operator("GlobalAveragePool")
def global_average_pool(call: Call) -> Value:
    x = call.input(0, FLOATS, min_rank=3)
    return mean(x, tuple(range(2, x.rank)))


@operator("Softmax")
def softmax(call: Call) -> Value:
    x = call.input(0, FLOATS)
    if call.opset >= 13:
        axes: Shape = (one_axis(call.integer("axis", -1), x.rank),)
    else:  # the input was seen as a matrix, cut before the axis
        axes = tuple(range(one_axis(call.integer("axis", 1), x.rank), x.rank))
    powers = stored(apply("exp", widened(x) - reduce("max", x, axes)))
    return cast(powers / reduce("sum", powers, axes), x.dtype)
