"""Lowers ONNX operators that rescale a tensor by its statistics, such as LayerNormalization and LRN."""

import math
from collections.abc import Sequence

from gpuspec.shaders import Geometry, Shape, Window
from gpustack.compiler.assumptions import is_multiple, same_shape
from gpustack.compiler.call import Call, distinct_axes, one_axis
from gpustack.compiler.dtypes import BY_ONNX_CODE, FLOATS
from gpustack.compiler.ir import (
    Tensor,
    Value,
    accumulator,
    apply,
    cast,
    compare,
    constant,
    main_op,
    stored,
    where,
    widened,
)
from gpustack.compiler.operators.reduction import reduce
from gpustack.compiler.spans import span
from gpustack.compiler.table import operator
from gpustack.compiler.views import broadcasts_to, concatenate, per_channel, reshape, resized, select
from gpustack.skeleton import MAX_LIST, SkeletonError

_FEW_NEIGHBOURS = 15


def _mean(x: Value, axes: Shape) -> Value:
    return reduce("sum", x, axes) / math.prod(x.shape[axis] for axis in axes)


def _moments(x: Value, axes: Shape) -> tuple[Tensor, Value]:
    """Returns the mean and the variance.

    It takes two passes, since a single pass would lose a small variance under a large mean.
    """
    mean = stored(_mean(x, axes))
    deviation = x - mean
    return mean, _mean(deviation * deviation, axes)


def _inverse_deviation(call: Call, variance: Value) -> Tensor:
    """Returns 1 / sqrt(variance + epsilon), with the node's epsilon."""
    return stored(apply("div", 1, apply("sqrt", variance + call.number("epsilon", 1e-5))))


def _read_stash_type(call: Call) -> str:
    """Takes the stash_type attribute, which is the precision that the node requests for its statistics."""
    code = call.integer("stash_type", 1)
    if BY_ONNX_CODE.get(code) not in FLOATS:
        raise SkeletonError(f"stash_type={code} is not supported, only floats of 16 to 64 bits")
    return BY_ONNX_CODE[code]


def _widen_for_statistics(x: Value, stash_type: str) -> Value:
    """Casts `x` for computing statistics, to the widest of its own type, `stash_type` and float32."""
    return cast(x, "float64") if stash_type == "float64" else widened(x)


def _channel_input(call: Call, position: int, x: Value) -> Value:
    """Takes an input with one value per channel of `x`, ready to broadcast, in the accumulator's type."""
    return cast(per_channel(call.input(position, FLOATS), x.shape), accumulator(x.dtype))


def _fit_parameter(parameter: Value, x: Value) -> Value:
    """Checks that a scale or a bias broadcasts to `x`, and casts it to that type."""
    if not broadcasts_to(parameter.shape, x.shape):
        raise SkeletonError(f"an input of shape {list(parameter.shape)} does not fit shape {list(x.shape)}")
    return cast(parameter, x.dtype)


@operator("BatchNormalization")
def batch_normalization(call: Call) -> Sequence[Value]:
    given = call.input(0, FLOATS, min_rank=1)
    x = given if given.rank > 1 else reshape(given, (*given.shape, 1))
    scale = _channel_input(call, 1, x)
    bias = _channel_input(call, 2, x)
    running = [per_channel(call.input(position, FLOATS), x.shape) for position in (3, 4)]
    mean = cast(running[0], accumulator(x.dtype))
    variance = cast(running[1], accumulator(x.dtype))
    momentum = call.number("momentum", 0.9)
    updated = []
    if call.flag("training_mode", since=14):
        mean, variance = _moments(widened(x), (0, *range(2, x.rank)))
        variance = stored(variance)
        for old, new in zip(running, (mean, variance), strict=True):
            blend = cast(old, new.dtype) * momentum + new * (1 - momentum)
            updated.append(reshape(cast(blend, old.dtype), x.shape[1:2]))
    factor = scale / apply("sqrt", variance + call.number("epsilon", 1e-5))
    return [reshape(cast((widened(x) - mean) * factor + bias, x.dtype), given.shape), *updated]


@operator("InstanceNormalization")
def instance_normalization(call: Call) -> Value:
    x = call.input(0, FLOATS, min_rank=3)
    mean, variance = _moments(widened(x), tuple(range(2, x.rank)))
    factor = _inverse_deviation(call, variance) * _channel_input(call, 1, x)
    return cast((widened(x) - mean) * factor + _channel_input(call, 2, x), x.dtype)


@operator("GroupNormalization")
def group_normalization(call: Call) -> Value:
    x = call.input(0, FLOATS, min_rank=2)
    groups = call.integer("num_groups")
    if groups < 1 or not is_multiple(x.shape[1], groups):
        raise SkeletonError(f"{x.shape[1]} channels cannot be divided into {groups} groups")
    grouped = reshape(x, (x.shape[0], groups, x.shape[1] // groups, math.prod(x.shape[2:])))
    wide = _widen_for_statistics(grouped, _read_stash_type(call) if call.opset >= 21 else "float32")
    unit, per_group = ("channel", grouped.shape[2]) if call.opset >= 21 else ("group", 1)

    def parameter(position: int) -> Value:
        given = call.input(position, FLOATS)
        if not same_shape(given.shape, (groups * per_group,)):
            raise SkeletonError(f"in opset {call.opset}, input {position} must have one value per {unit}")
        return cast(reshape(given, (groups, per_group, 1)), wide.dtype)

    mean, variance = _moments(wide, (2, 3))
    y = (wide - mean) * (_inverse_deviation(call, variance) * parameter(1)) + parameter(2)
    return reshape(cast(y, x.dtype), x.shape)


def _trailing_axes(call: Call, x: Value) -> Shape:
    return tuple(range(one_axis(call.integer("axis", -1), x.rank), x.rank))


@operator("LayerNormalization")
def layer_normalization(call: Call) -> Sequence[Value]:
    x = call.input(0, FLOATS)
    scale = call.input(1, FLOATS)
    bias = call.optional(2, FLOATS)
    stash_type = _read_stash_type(call)
    wide = _widen_for_statistics(x, stash_type)
    mean, variance = _moments(wide, _trailing_axes(call, x))
    inverse = _inverse_deviation(call, variance)
    y = (wide - mean) * inverse * _fit_parameter(scale, wide)
    if bias is not None:
        y += _fit_parameter(bias, wide)
    return cast(y, x.dtype), cast(mean, stash_type), cast(inverse, stash_type)


@operator("RMSNormalization")
def rms_normalization(call: Call) -> Value:
    x = call.input(0, FLOATS)
    scale = call.input(1, FLOATS)
    wide = _widen_for_statistics(x, _read_stash_type(call))
    inverse = _inverse_deviation(call, _mean(wide * wide, _trailing_axes(call, x)))
    return cast(wide * inverse * _fit_parameter(scale, wide), scale.dtype)


@operator("MeanVarianceNormalization")
def mean_variance_normalization(call: Call) -> Value:
    x = call.input(0, FLOATS)
    listed = call.integers("axes")
    axes = distinct_axes((0, 2, 3) if listed is None else listed or range(x.rank), x.rank)
    epsilon = call.number("epsilon", 1e-9) if call.opset >= 29 else 1e-9
    mean, variance = _moments(widened(x), axes)
    return cast((widened(x) - mean) / (apply("sqrt", variance) + epsilon), x.dtype)


@operator("LpNormalization")
def lp_normalization(call: Call) -> Value:
    x = call.input(0, FLOATS)
    p = call.integer("p", 2)
    if p not in (1, 2):
        raise SkeletonError(f"p must be 1 or 2, not {p}")
    axes = (one_axis(call.integer("axis", -1), x.rank),)
    wide = cast(x, "float64")  # so that squares fit
    if p == 1:
        norm = reduce("sum", apply("abs", wide), axes)
    else:
        norm = apply("sqrt", reduce("sum", wide * wide, axes))
    return cast(wide / where(compare("equal", norm, 0), 1, norm), x.dtype)


@operator("LRN")
def local_response_normalization(call: Call) -> Value:
    x = call.input(0, FLOATS, min_rank=2)
    size = call.integer("size")
    if not 1 <= size <= MAX_LIST:
        raise SkeletonError(f"size must be from 1 to {MAX_LIST}, not {size}")
    wide = widened(x)
    sums = _sum_over_channels(wide * wide, size)
    base = sums * (call.number("alpha", 1e-4) / size) + call.number("bias", 1.0)
    return cast(wide / apply("pow", base, call.number("beta", 0.75)), x.dtype)


def _sum_over_channels(x: Value, size: int) -> Value:
    """Returns, for each channel, the sum of the `size` channels around it."""
    before = (size - 1) // 2
    channels = x.shape[1]
    if size <= _FEW_NEIGHBOURS:  # shifted views fuse with what follows, in any layout
        ends = [constant(x.dtype, 0, resized(x.shape, 1, pad)) for pad in (before, size - 1 - before)]
        padded = concatenate((ends[0], x, ends[1]), 1)
        shifted = [select(padded, 1, span(shift, shift + channels)) for shift in range(size)]
        return sum(shifted[1:], shifted[0])
    # The tensor is viewed as an image with a row for each channel, so that a window can slide over them.
    rows = reshape(x, (x.shape[0], 1, channels, math.prod(x.shape[2:])))
    window = Window("sum", Geometry((size, 1), (1, 1), (1, 1), (before, 0)))
    return reshape(main_op(window, (rows,), x.dtype, rows.shape), x.shape)
