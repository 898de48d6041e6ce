"""Lowers ONNX operators that combine or order the elements along some axes.

They are the Reduce family, global pools, the softmaxes, ArgMax and ArgMin, running totals and TopK. Other
lowerings build on `reduce`.
"""

import math
from collections.abc import Callable, Set
from functools import partial
from typing import Literal

from gpuspec.shaders import Reduction, ReductionOp, Scan, Shape, Sort
from gpuspec.sizes import minimum
from gpustack.compiler import views
from gpustack.compiler.assumptions import at_most
from gpustack.compiler.call import Call, one_axis
from gpustack.compiler.dtypes import ANY, FLOATS, NUMBERS
from gpustack.compiler.ir import (
    Tensor,
    Value,
    accumulator,
    apply,
    cast,
    compare,
    constant,
    index,
    main_op,
    stored,
    where,
    widened,
)
from gpustack.compiler.operators.indexing import pick
from gpustack.compiler.spans import span
from gpustack.compiler.table import operator
from gpustack.skeleton import SkeletonError

_Combination = Callable[[Value, Shape], Value]


def reduce(op: ReductionOp, x: Value, axes: Shape) -> Value:
    """Reduces `x` over `axes`, which stay with size 1.

    The result is in the accumulator's type, or is int64 for argmax and argmin.
    """
    if not axes:
        return widened(x)
    shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
    dtype = "int64" if op.startswith("arg") else accumulator(x.dtype)
    return main_op(Reduction(op, axes), (x,), dtype, shape)


def mean(x: Value, axes: Shape) -> Value:
    terms = x if x.dtype in FLOATS | {"uint64"} else cast(x, "int64")  # a narrow sum would wrap
    return cast(reduce("sum", terms, axes) / math.prod(x.shape[axis] for axis in axes), x.dtype)


def softmax(x: Value, axes: Shape) -> Value:
    powers = stored(apply("exp", widened(x) - reduce("max", x, axes)))
    return cast(powers / reduce("sum", powers, axes), x.dtype)


def _log_softmax(x: Value, axes: Shape) -> Value:
    shifted = widened(x) - stored(reduce("max", x, axes))
    return cast(shifted - apply("log", reduce("sum", apply("exp", shifted), axes)), x.dtype)


def _hardmax(x: Value, axes: Shape) -> Value:
    first = axes[0]
    last = axes[-1] + 1
    rows = views.reshape(x, (*x.shape[:first], math.prod(x.shape[first:last]), *x.shape[last:]))
    # An empty row has no greatest element, so in a run in which the rows are empty, so is this search.
    searched = views.resized(rows.shape, first, minimum(rows.shape[first], 1))
    found = stored(main_op(Reduction("argmax", (first,)), (rows,), "int64", searched))
    repeated = Tensor(found.buffer, found.dtype, rows.shape, views.resized(found.strides, first, 0))
    best = compare("equal", index(rows.shape, first), repeated)
    return views.reshape(cast(best, x.dtype), x.shape)


def _as_float(x: Value) -> Value:
    """Casts `x` to a float type of at least single precision. Integers become float64."""
    return widened(x) if x.dtype in FLOATS else cast(x, "float64")


def _sum_of_squares(x: Value, axes: Shape) -> Value:
    x = widened(x)
    return reduce("sum", x * x, axes)


def _norm(p: int, x: Value, axes: Shape) -> Value:
    if p == 1:
        return reduce("sum", apply("abs", x), axes)
    if p == 2:
        return apply("sqrt", _sum_of_squares(_as_float(x), axes))
    return apply("pow", reduce("sum", apply("pow", apply("abs", _as_float(x)), p), axes), 1 / p)


def _log_sum(x: Value, axes: Shape) -> Value:
    return apply("log", reduce("sum", _as_float(x), axes))


def _log_sum_exp(x: Value, axes: Shape) -> Value:
    peak = _as_float(reduce("max", x, axes))
    # Subtracting an infinite peak from itself would give NaN.
    shift = stored(where(compare("less", apply("abs", peak), math.inf), peak, 0))
    return _log_sum(apply("exp", _as_float(x) - shift), axes) + shift


def _drop_axes(y: Value, axes: Shape) -> Value:
    """Removes the reduced axes, which have size 1."""
    return views.reshape(y, tuple(size for axis, size in enumerate(y.shape) if axis not in axes))


def _lower_reduce(combine: _Combination, types: Set[str], axes_input_since: int, call: Call) -> Value:
    """Lowers a Reduce operator, whose axes are an attribute before opset `axes_input_since`."""
    x = call.input(0, types)
    listed = call.integer_list("axes", 1, since=axes_input_since)
    keep = call.flag("keepdims", True)
    # With no axes there is still the rest of the formula: ReduceSumSquare squares.
    default = () if call.flag("noop_with_empty_axes", since=axes_input_since) else range(x.rank)
    axes = tuple(sorted({one_axis(axis, x.rank) for axis in listed or default}))
    y = cast(combine(x, axes), x.dtype)
    return y if keep else _drop_axes(y, axes)


def _lower_global_pool(combine: _Combination, call: Call) -> Value:
    x = call.input(0, FLOATS, min_rank=3)
    return cast(combine(x, tuple(range(2, x.rank))), x.dtype)


@operator("GlobalLpPool")
def global_lp_pool(call: Call) -> Value:
    p = call.integer("p", 2)
    if p < 1:
        raise SkeletonError(f"p must be positive, not {p}")
    return _lower_global_pool(partial(_norm, p), call)


def _lower_softmax_family(function: _Combination, call: Call) -> Value:
    """Lowers Softmax, LogSoftmax or Hardmax."""
    x = call.input(0, FLOATS)
    if call.opset >= 13:
        return function(x, (one_axis(call.integer("axis", -1), x.rank),))
    # Older opsets view the input as a matrix, whose rows span the axis and all that follow it.
    return function(x, tuple(range(one_axis(call.integer("axis", 1), x.rank), x.rank)))


def _lower_arg_extreme(op: Literal["argmax", "argmin"], call: Call) -> Value:
    x = call.input(0, NUMBERS)
    axis = one_axis(call.integer("axis", 0), x.rank)
    if not at_most(1, x.shape[axis]):
        raise SkeletonError(f"axis {axis} is empty, so it has no greatest or least element")
    if call.flag("select_last_index", since=12):
        y: Value = (x.shape[axis] - 1) - reduce(op, views.flip(x, axis), (axis,))
    else:
        y = reduce(op, x, (axis,))
    return y if call.flag("keepdims", True) else _drop_axes(y, (axis,))


def _lower_cumulative(op: Literal["sum", "prod"], call: Call) -> Value:
    """Lowers CumSum or CumProd."""
    x = call.input(0, NUMBERS)
    axis = one_axis(_one_integer(call.integer_list("axis", 1), "axis"), x.rank)
    exclusive = call.flag("exclusive")
    backward = call.flag("reverse")
    length = x.shape[axis]
    if not x.count:
        return x
    if backward:
        x = views.flip(x, axis)
    if exclusive:
        x = views.select(x, axis, span(0, x.shape[axis] - 1))
    y = cast(main_op(Scan(op, axis), (x,), accumulator(x.dtype), x.shape), x.dtype)
    if exclusive:
        neutral = constant(
            x.dtype, 1 if op == "prod" else 0, views.resized(x.shape, axis, minimum(length, 1))
        )
        y = views.concatenate([neutral, y], axis)
    return views.flip(y, axis) if backward else y


@operator("TopK", sizes=(1,))
def top_k(call: Call) -> list[Value]:
    x = call.input(0, NUMBERS)
    axis = one_axis(call.integer("axis", -1), x.rank)
    k = _one_integer(call.size_list("k", 1), "k") if call.opset >= 10 else call.integer("k")
    if not (at_most(0, k) and at_most(k, x.shape[axis])):
        raise SkeletonError(f"k is {k}, and the axis has {x.shape[axis]} elements")
    call.flag("sorted", True, since=11)  # an unsorted result may come in any order, so also in this one
    order = Sort(axis, descending=call.flag("largest", True, since=11))
    positions = stored(main_op(order, (x,), "int64", views.resized(x.shape, axis, k)))
    return [pick(x, positions, axis), positions]


def _one_integer(given: Shape | None, name: str) -> int:
    if given is None or len(given) != 1:
        raise SkeletonError(f"{name} must be a single integer")
    return given[0]


# Each operator's formula, the types that it accepts, and the opset in which its axes became an input.
_REDUCTIONS: dict[str, tuple[_Combination, Set[str], int]] = {
    "ReduceSum": (partial(reduce, "sum"), NUMBERS, 13),
    "ReduceProd": (partial(reduce, "prod"), NUMBERS, 18),
    "ReduceMax": (partial(reduce, "max"), ANY, 18),
    "ReduceMin": (partial(reduce, "min"), ANY, 18),
    "ReduceMean": (mean, NUMBERS, 18),
    "ReduceSumSquare": (_sum_of_squares, NUMBERS, 18),
    "ReduceL1": (partial(_norm, 1), NUMBERS, 18),
    "ReduceL2": (partial(_norm, 2), NUMBERS, 18),
    "ReduceLogSum": (_log_sum, NUMBERS, 18),
    "ReduceLogSumExp": (_log_sum_exp, NUMBERS, 18),
}
for _name, _definition in _REDUCTIONS.items():
    operator(_name, structural=(1,))(partial(_lower_reduce, *_definition))

operator("GlobalAveragePool")(partial(_lower_global_pool, mean))
operator("GlobalMaxPool")(partial(_lower_global_pool, partial(reduce, "max")))
operator("Softmax")(partial(_lower_softmax_family, softmax))
operator("LogSoftmax")(partial(_lower_softmax_family, _log_softmax))
operator("Hardmax")(partial(_lower_softmax_family, _hardmax))
operator("ArgMax")(partial(_lower_arg_extreme, "argmax"))
operator("ArgMin")(partial(_lower_arg_extreme, "argmin"))
operator("CumSum", structural=(1,))(partial(_lower_cumulative, "sum"))
operator("CumProd", structural=(1,))(partial(_lower_cumulative, "prod"))
