"""Lowers ONNX operators whose results follow from each element's position: fills, ranges and masks.

The host computes a node that depends on no model input as a constant, so its result reaches the TEE as a
weight.
"""

import math
from collections.abc import Sequence, Set

from gpuspec.shaders import NARROW_FLOATS, Sort
from gpuspec.sizes import VaryingSize, bounds, if_positive, maximum, upper, varies
from gpustack.compiler import views
from gpustack.compiler.assumptions import at_most, same_shape
from gpustack.compiler.call import Call, one_axis, required
from gpustack.compiler.dtypes import ANY, BOOLEANS, BY_ONNX_CODE, FLOATS, INDICES, NUMBERS
from gpustack.compiler.ir import (
    Value,
    apply,
    cast,
    compare,
    constant,
    dense_strides,
    index,
    main_op,
    remainder,
    spread,
    stored,
    where,
)
from gpustack.compiler.operators.indexing import gather
from gpustack.compiler.spans import span
from gpustack.compiler.table import operator
from gpustack.skeleton import MAX_MEMORY, SkeletonError, Structural

_MASK_BITS = 62  # how many items of a mask one int64 constant carries


@operator("ConstantOfShape", sizes=(0,))
def constant_of_shape(call: Call) -> Value:
    """Fills a shape with one value.

    The host passes the `value` attribute as input 1, since it is a weight.
    """
    shape = required("the shape", call.size_list("the shape", 0))
    given = call.optional(1)
    return spread(views.scalar(given, "value") if given else constant("float32", 0), shape)


@operator("Range", structural=(2,), sizes=(0, 1))
def number_range(call: Call) -> Value:
    first = _read_structural(call, 0, FLOATS | INDICES | {"int16"}, may_vary=True)
    start = _one_number(first, "start")
    limit = _one_number(_read_structural(call, 1, {first.dtype}, may_vary=True), "limit")
    delta = _one_number(_read_structural(call, 2, {first.dtype}), "delta")
    stash = call.integer("stash_type", 1) if call.opset >= 27 else 1
    if first.dtype in NARROW_FLOATS and BY_ONNX_CODE.get(stash) not in ("float32", "float64"):
        raise SkeletonError(f"stash_type={stash} is not supported, only float and double")
    if delta == 0:
        raise SkeletonError("delta must not be 0")
    real = first.dtype in FLOATS
    steps = max((limit - start) / delta, 0) if real else maximum(-_whole((start - limit) // delta), 0)
    if (most := steps if real else upper(_whole(steps))) > MAX_MEMORY:
        raise SkeletonError(f"a range of {most:.3g} numbers is too large")
    position = cast(index((math.ceil(steps) if real else _whole(steps),), 0), "float64" if real else "int64")
    return cast(position * delta + start, first.dtype)


def _whole(number: float) -> int:
    return number if isinstance(number, VaryingSize) else int(number)


def _read_structural(call: Call, position: int, types: Set[str], may_vary: bool = False) -> Structural:
    """Takes a required structural input."""
    given = call.structural(position, types, may_vary)
    if given is None:
        raise SkeletonError(f"input {position} is missing")
    return given


def _one_number(given: Structural, name: str) -> float:
    if len(given.items) == 1 and varies(given.items[0]):
        return given.items[0]
    if len(given.items) != 1 or not math.isfinite(given.items[0]):
        raise SkeletonError(f"{name} must be a single finite number")
    return given.items[0] if given.dtype in FLOATS else int(given.items[0])


@operator("EyeLike")
def eye_like(call: Call) -> Value:
    x = call.input(0)
    code = call.integer("dtype", 0)
    if x.rank != 2:
        raise SkeletonError(f"the input must have 2 axes, and has shape {list(x.shape)}")
    if code and code not in BY_ONNX_CODE:
        raise SkeletonError(f"dtype={code} is not a supported type")
    return cast(compare("equal", _diagonal_offset(x), call.integer("k", 0)), BY_ONNX_CODE.get(code, x.dtype))


@operator("Trilu")
def trilu(call: Call) -> Value:
    x = call.input(0, min_rank=2)
    given = call.optional(1, INDICES)
    k = cast(views.scalar(given, "k"), "int64") if given else 0
    low, high = (k, _diagonal_offset(x)) if call.flag("upper", True) else (_diagonal_offset(x), k)
    return where(compare("less_equal", low, high), x, 0)


def _diagonal_offset(x: Value) -> Value:
    """Returns how far above the main diagonal of its matrix each element lies."""
    return index(x.shape[-2:], 1) - index(x.shape[-2:], 0)


@operator("OneHot", sizes=(1,))
def one_hot(call: Call) -> Value:
    indices = call.input(0, NUMBERS)
    values = call.input(2)
    depth = _whole(_one_number(_read_structural(call, 1, NUMBERS, may_vary=True), "depth"))
    axis = one_axis(call.integer("axis", -1), indices.rank + 1)
    if not (at_most(1, depth) and at_most(depth, MAX_MEMORY)):
        raise SkeletonError(f"depth must be from 1 to {MAX_MEMORY:,}")
    if not same_shape(values.shape, (2,)):
        raise SkeletonError(f"values must be the pair [off, on], and has shape {list(values.shape)}")
    chosen = cast(views.reshape(indices, (*indices.shape[:axis], 1, *indices.shape[axis:])), "int64")
    if not indices.dtype.startswith("uint"):  # onnxruntime counts from the end before opset 11 too
        chosen = where(compare("less", chosen, 0), chosen + depth, chosen)
    hot = compare("equal", chosen, index(views.resized(chosen.shape, axis, depth), axis))
    return where(hot, views.select(values, 0, range(1, 2)), views.select(values, 0, range(1)))


@operator("NonZero", structural=(0,))
def non_zero(call: Call) -> Value:
    x = _read_structural(call, 0, ANY)
    if not x.shape:  # the specification and onnxruntime disagree on the result's shape
        raise SkeletonError("the input must have at least one axis")
    positions = views.along(_true_positions(x.items), 1, 2)
    axes = zip(x.shape, dense_strides(x.shape), strict=True)
    return views.concatenate([remainder(positions / stride, size) for size, stride in axes], 0)


@operator("Compress", structural=(1,))
def compress(call: Call) -> Value:
    x = call.input(0, min_rank=1)
    condition = _read_structural(call, 1, BOOLEANS)
    if len(condition.shape) != 1:
        raise SkeletonError(f"the condition must be a list, and has shape {list(condition.shape)}")
    unset = -(x.rank + 1)
    axis = call.integer("axis", unset)
    if axis == unset:
        x = views.reshape(x, (x.count,))
        axis = 0
    axis = one_axis(axis, x.rank)
    least, most = bounds(x.shape[axis])
    mask = condition.items[:most]
    # An item past the end of the axis selects nothing.
    beyond = sum(
        if_positive(x.shape[axis] - place, 0, 1) for place in range(max(least, 0), len(mask)) if mask[place]
    )
    positions = _true_positions(mask)
    return gather(x, views.select(positions, 0, span(0, positions.count - beyond)), axis)


def _true_positions(mask: Sequence[float]) -> Value:
    """Returns the positions of a constant mask's non-zero items, in order.

    A shader cannot hold a table, so the mask is packed into the bits of constants. The shader unpacks the
    bits, and a stable sort brings the positions of the set ones to the front.
    """
    count = sum(map(bool, mask))
    if not count:
        return constant("int64", 0, (0,))
    pieces = [mask[start : start + _MASK_BITS] for start in range(0, len(mask), _MASK_BITS)]
    numbers = [sum(1 << place for place, item in enumerate(piece) if item) for piece in pieces]
    words = views.concatenate([constant("int64", number, (1, 1)) for number in numbers], 0)
    bits = cast(apply("and", words, apply("pow", 2, index((_MASK_BITS,), 0))), "bool")
    return stored(main_op(Sort(0, descending=True), (views.reshape(bits, (bits.count,)),), "int64", (count,)))
