"""Lowers ONNX's MaxPool, AveragePool and LpPool operators, and MaxUnpool, which reverses MaxPool.

A tap is one position within a window.
"""

import math
from collections.abc import Sequence
from typing import Literal

from gpuspec.shaders import Geometry, Scatter, Shape, Window
from gpuspec.sizes import if_positive, lower, upper
from gpustack.compiler.assumptions import at_most, same_shape
from gpustack.compiler.call import Call, required
from gpustack.compiler.dtypes import FLOATS, LARGEST_FLOAT
from gpustack.compiler.ir import (
    BAD_INDEX,
    Tensor,
    Value,
    accumulator,
    apply,
    cast,
    compare,
    constant,
    dense_strides,
    index,
    main_op,
    remainder,
    stored,
    where,
    widened,
)
from gpustack.compiler.layouts import for_windows
from gpustack.compiler.operators.reduction import reduce
from gpustack.compiler.operators.sliding_window import (
    SlidingAxis,
    SlidingWindow,
    check_window_attribute,
    place_windows,
    slide,
)
from gpustack.compiler.table import operator
from gpustack.compiler.views import reshape
from gpustack.skeleton import SkeletonError

# The opsets from which a pool has ceil_mode, has dilations, and is centred.
_SINCE = {"MaxPool": (10, 10, math.inf), "LpPool": (18, 18, 0), "AveragePool": (10, 19, 19)}


def pool_windows(call: Call, op: str, x: Value) -> SlidingWindow:
    """Takes the attributes of the pooling operator `op`, and returns how its window slides over `x`.

    With auto_pad, long strides can leave elements over. Where onnxruntime accepts that, it centres the
    windows. In MaxPool and older AveragePool it does not, so there they start at the edge, as in TensorFlow.
    """
    ceil_since, dilations_since, centred_since = _SINCE[op]
    size = required("kernel_shape", call.integers("kernel_shape"))
    dilations = call.integers("dilations") if call.opset >= dilations_since else None
    axes = place_windows(call, x, size, dilations, spare=0 if call.opset >= centred_since else None)
    ceil = call.flag("ceil_mode", since=ceil_since)
    for axis in axes:
        shortest = axis.dilation if upper(axis.before) > 0 else 1  # Taps could straddle a shorter axis.
        pads_fit = at_most(axis.before, axis.span - 1) and at_most(axis.after, axis.span - 1)
        if not (at_most(shortest, axis.length) and pads_fit):
            raise SkeletonError("with these pads, a window could hold nothing but padding")
    # A window that overhangs by less than a stride is still placed once, as in onnxruntime.
    counts = (if_positive(-axis.slack, axis.positions(True), axis.positions(ceil)) for axis in axes)
    return slide(x, axes, tuple(counts))


def _pool(op: Literal["sum", "max"], x: Value, sliding: SlidingWindow) -> Value:
    shape = x.shape[:2] + sliding.positions
    return main_op(Window(op, sliding.geometry), (for_windows(sliding.crop(x)),), accumulator(x.dtype), shape)


@operator("MaxPool")
def max_pool(call: Call) -> Sequence[Value]:
    x = call.input(0, FLOATS | {"int8", "uint8"}, min_rank=3)
    column_major = call.flag("storage_order")
    sliding = pool_windows(call, "MaxPool", x)
    images = x if x.dtype in FLOATS else cast(x, "float32")  # Engines pool floats many times faster.
    y = cast(_pool("max", images, sliding), x.dtype)
    return [y, _positions_of_maxima(x, sliding, column_major)] if call.outputs > 1 else [y]


def _positions_of_maxima(x: Tensor, sliding: SlidingWindow, column_major: bool) -> Value:
    """Returns MaxPool's indices, which count through the whole of `x`. The first of equal maxima wins."""
    # Padding becomes minus infinity, so the data must stay above that.
    dtype = "float64" if x.dtype == "float64" else "float32"
    windows = _unfold(apply("max", cast(x, dtype), -LARGEST_FLOAT[dtype]), sliding)
    shape = windows.shape[: x.rank]
    size = sliding.geometry.size
    tap = reshape(reduce("argmax", reshape(windows, (*shape, math.prod(size))), (x.rank,)), shape)

    lengths = x.shape[2:]
    steps = dense_strides(lengths[::-1])[::-1] if column_major else dense_strides(lengths)
    position = (index(shape, 0) * shape[1] + index(shape, 1)) * math.prod(lengths)
    for number, (axis, step, inner) in enumerate(zip(sliding.axes, steps, dense_strides(size), strict=True)):
        own_tap = remainder(tap / inner, axis.size)
        position += (index(shape, 2 + number) * axis.stride + own_tap * axis.dilation - axis.before) * step
    return position


def _unfold(x: Value, sliding: SlidingWindow) -> Tensor:
    """Returns a view [N, C, *positions, *window] of the images, padded with minus infinity."""
    geometry = sliding.geometry
    ones = (1,) * len(sliding.axes)
    padding = Window("max", Geometry(ones, ones, ones, geometry.pads_before))
    padded = stored(main_op(padding, (x,), x.dtype, x.shape[:2] + sliding.reach))
    moves = map(math.prod, zip(padded.strides[2:] * 2, geometry.strides + geometry.dilations, strict=True))
    shape = x.shape[:2] + sliding.positions + geometry.size
    return Tensor(padded.buffer, x.dtype, shape, (*padded.strides[:2], *moves))


@operator("MaxUnpool", sizes=(2,))
def max_unpool(call: Call) -> Value:
    x = call.input(0, FLOATS, min_rank=3)
    indices = call.input(1, {"int64"})
    if not same_shape(indices.shape, x.shape):
        raise SkeletonError(f"indices of shape {list(indices.shape)} do not fit shape {list(x.shape)}")
    rank = x.rank - 2
    size = check_window_attribute(
        "kernel_shape", required("kernel_shape", call.integers("kernel_shape")), rank, least=1
    )
    strides = check_window_attribute("strides", call.integers("strides"), rank, least=1)
    pads = check_window_attribute("pads", call.integers("pads"), 2 * rank, least=0)
    lengths = ((x.shape[2 + i] - 1) * strides[i] + size[i] - pads[i] - pads[rank + i] for i in range(rank))
    shape = call.size_list("output_shape", 2) or (*x.shape[:2], *lengths)
    if (
        len(shape) != x.rank
        or not same_shape(shape[:2], x.shape[:2])
        or not all(at_most(1, n) for n in shape[2:])
    ):
        raise SkeletonError(f"shape {list(x.shape)} cannot be unpooled to {list(shape)}")
    count = math.prod(shape)
    flat = reshape(indices, (x.count,))
    # A negative index is moved out of range, so that it is flagged and does not count from the end.
    targets = where(compare("less", flat, 0), count, flat)
    operands = (constant(x.dtype, 0, (count,)), targets, BAD_INDEX, reshape(x, flat.shape))
    return reshape(main_op(Scatter("set", 0), operands, x.dtype, (count,)), shape)


@operator("LpPool")
def lp_pool(call: Call) -> Value:
    x = call.input(0, FLOATS, min_rank=3)
    p = call.integer("p", 2)
    if p < 1:
        raise SkeletonError(f"p must be at least 1, not {p}")
    sliding = pool_windows(call, "LpPool", x)
    sums = _pool("sum", apply("pow", apply("abs", widened(x)), p), sliding)
    return cast(apply("pow", sums, 1 / p), x.dtype)


@operator("AveragePool")
def average_pool(call: Call) -> Value:
    x = call.input(0, FLOATS, min_rank=3)
    count_pads = call.flag("count_include_pad")
    sliding = pool_windows(call, "AveragePool", x)
    sums = _pool("sum", x, sliding)
    divisor: Value | float = 1.0
    for number, axis in enumerate(sliding.axes):
        taps = _count_taps(axis, (sliding.positions[number], *[1] * (x.rank - number - 3)), count_pads)
        divisor = cast(taps, sums.dtype) * divisor if isinstance(taps, Value) else divisor * taps
    return cast(sums / (stored(divisor) if isinstance(divisor, Value) else divisor), x.dtype)


def _count_taps(axis: SlidingAxis, shape: Shape, count_pads: bool) -> Value | int:
    """Returns how many taps count toward the average, at each position along the first axis of `shape`."""
    low, high = axis.before, axis.before + axis.length
    if count_pads:
        low, high = 0, high + axis.after
    if upper(low) <= 0 <= lower(high - (shape[0] - 1) * axis.stride - axis.span):
        return axis.size
    start = index(shape, 0) * axis.stride

    def taps_before(edge: int) -> Value:
        return apply(
            "min", apply("max", apply("sub", edge + axis.dilation - 1, start), 0) / axis.dilation, axis.size
        )

    return taps_before(high) - taps_before(low)
