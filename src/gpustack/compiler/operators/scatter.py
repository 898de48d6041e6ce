"""Lowers ONNX's scatter operators, which return a copy of a tensor with some of its elements updated."""

import math
from typing import Literal

from gpuspec import shaders
from gpustack.compiler import views
from gpustack.compiler.assumptions import at_most, same_shape
from gpustack.compiler.call import Call, one_axis
from gpustack.compiler.dtypes import FLOATS, INDICES
from gpustack.compiler.ir import (
    BAD_INDEX,
    Value,
    cast,
    compare,
    constant,
    index,
    main_op,
    remainder,
    same_type,
    stored,
    where,
)
from gpustack.compiler.operators.indexing import check_positions, flat_positions, pick
from gpustack.compiler.table import operator
from gpustack.skeleton import SkeletonError

_Reduction = shaders.ScatterOp | Literal["mean"]
# Maps each value of the `reduction` attribute to its operation, and the opset that introduced it.
_REDUCTIONS: dict[str, tuple[_Reduction, int]] = {
    "none": ("set", 0),
    "add": ("sum", 16),
    "mul": ("prod", 16),
    "max": ("max", 18),
    "min": ("min", 18),
    "mean": ("mean", 29),
}


def _scatter(op: _Reduction, data: Value, indices: Value, updates: Value, axis: int) -> Value:
    """Returns `data` with `updates` combined into it by `op`, where `indices` point along `axis`."""
    dtype = same_type(data, updates)
    check_positions(data, indices, axis)
    _check_updates(updates, indices.shape)
    if not updates.count:
        return data
    if op == "mean":
        return cast(_scatter_mean(data, stored(indices), updates, axis), dtype)
    return main_op(shaders.Scatter(op, axis), (data, indices, BAD_INDEX, updates), dtype, data.shape)


def _check_updates(updates: Value, shape: shaders.Shape) -> None:
    if not same_shape(updates.shape, shape):
        raise SkeletonError(f"updates must have shape {list(shape)}, not {list(updates.shape)}")


def _scatter_mean(data: Value, indices: Value, updates: Value, axis: int) -> Value:
    """Returns the mean of each element and its updates.

    It divides before adding, so that no sum overflows.
    """
    if data.dtype == "bool":
        raise SkeletonError("booleans have no mean")
    wide = "float64" if data.dtype in FLOATS else "uint64" if data.dtype == "uint64" else "int64"
    data = cast(data, wide)
    updates = cast(updates, wide)

    def total(own: Value, others: Value) -> Value:
        return stored(_scatter("sum", own, indices, others, axis))

    counts = total(constant(wide, 1, data.shape), constant(wide, 1, updates.shape))
    divisors = stored(pick(counts, indices, axis))
    quotients = total(data / counts, updates / divisors)
    if wide == "float64":
        return quotients
    left = total(remainder(data, counts), remainder(updates, divisors))
    # The mean of integers must round down, but integer division rounds toward zero.
    return quotients + left / counts - cast(compare("less", remainder(left, counts), 0), wide)


def _read_reduction(call: Call) -> _Reduction:
    known = [name for name, (_, since) in _REDUCTIONS.items() if call.opset >= since]
    return _REDUCTIONS[call.choice("reduction", *known)][0]


@operator("Scatter")
@operator("ScatterElements")
def scatter_elements(call: Call) -> Value:
    data = call.input(0)
    indices = call.input(1, INDICES)
    updates = call.input(2)
    return _scatter(
        _read_reduction(call), data, indices, updates, one_axis(call.integer("axis", 0), data.rank)
    )


@operator("ScatterND")
def scatter_nd(call: Call) -> Value:
    data = call.input(0, min_rank=1)
    indices = call.input(1, INDICES, min_rank=1)
    updates = call.input(2)
    indexed = indices.shape[-1]
    if indexed > data.rank:
        raise SkeletonError(f"the indices name {indexed} axes, and the data has {data.rank}")
    row = data.shape[indexed:]
    _check_updates(updates, indices.shape[:-1] + row)
    rows = views.reshape(data, (math.prod(data.shape[:indexed]), *row))
    positions = views.along(flat_positions(indices, data.shape[:indexed]), 0, rows.rank)
    updates = views.reshape(updates, (positions.count, *row))
    result = _scatter(_read_reduction(call), rows, views.broadcast(positions, updates.shape), updates, 0)
    return views.reshape(result, data.shape)


@operator("TensorScatter")
def tensor_scatter(call: Call) -> Value:
    cache = call.input(0, min_rank=2)
    update = call.input(1)
    given = call.optional(2, INDICES)
    axis = one_axis(call.integer("axis", -2), cache.rank)
    if axis == 0:
        raise SkeletonError("axis must not be 0, which is the batch axis")
    room = cache.shape[axis]
    if update.rank != cache.rank or not at_most(update.shape[axis], room):
        raise SkeletonError(f"an update of shape {list(update.shape)} does not fit {list(cache.shape)}")
    length = update.shape[axis]
    _check_updates(update, views.resized(cache.shape, axis, length))
    if given and not same_shape(given.shape, cache.shape[:1]):
        raise SkeletonError(f"write_indices must hold {cache.shape[0]} indices, one for each sample")
    start = cast(views.along(given, 0, cache.rank), "int64") if given else constant("int64", 0)
    step = index(views.resized((1,) * cache.rank, axis, length), axis)
    if call.choice("mode", "linear", "circular") == "circular":
        positions = remainder(remainder(start, room) + step, room)
    else:  # a negative start is an error, and must not count from the end
        positions = where(compare("less", start, 0), room, start + step)
    return _scatter("set", cache, views.broadcast(positions, update.shape), update, axis)
