"""Lowers ONNX's quantisation operators, and its products and convolutions of quantised tensors.

`integer_products` computes those exactly. In this module, a setting is a scale or a zero point.
"""

from collections.abc import Set

from gpuspec.shaders import Shape
from gpuspec.sizes import upper
from gpustack.compiler.assumptions import equal, same_shape
from gpustack.compiler.call import Call, one_axis
from gpustack.compiler.dtypes import FLOATS, from_onnx, integer_range
from gpustack.compiler.ir import Tensor, Value, apply, cast, compare, stored, where, widened
from gpustack.compiler.operators.elementwise import skip_small_float_settings
from gpustack.compiler.operators.integer_products import (
    BYTES,
    integer_convolution,
    integer_product,
    subtract_zero_point,
)
from gpustack.compiler.operators.reduction import reduce
from gpustack.compiler.spans import span
from gpustack.compiler.table import operator
from gpustack.compiler.views import per_channel, reshape, select
from gpustack.skeleton import SkeletonError

_QUANTISED = BYTES | {"int16", "uint16"}


def _round_and_saturate(scaled: Value, zero: Value | None, dtype: str) -> Value:
    """Rounds, adds the zero point and saturates to `dtype`. Ties go to even, and NaN to the least value."""
    rounded: Value = apply("round", widened(scaled))
    if zero is not None:
        rounded += cast(zero, rounded.dtype)
    least, greatest = integer_range(dtype)
    return cast(apply("min", apply("fmax", rounded, least), greatest), dtype)


def _per_axis(setting: Tensor, shape: Shape, axis: int) -> Tensor:
    """Reshapes a setting to broadcast over `shape`. It is one number, or one for each position on `axis`."""
    if setting.count == 1:
        return reshape(setting, ())
    axis = one_axis(axis, len(shape))
    if not same_shape(setting.shape, (shape[axis],)):
        raise _shape_error(setting, shape, f"on axis {axis}")
    return reshape(setting, setting.shape + (1,) * (len(shape) - axis - 1))


def _per_block(setting: Tensor, shape: Shape, axis: int, block: int) -> Tensor:
    """Repeats each scale or zero point over its block. The last block may be short."""
    axis = one_axis(axis, len(shape))
    before = shape[:axis]
    length = shape[axis]
    after = shape[axis + 1 :]
    blocks = -(-length // block)
    if not same_shape(setting.shape, (*before, blocks, *after)):
        raise _shape_error(setting, shape, f"in blocks of {block} on axis {axis}")
    block = min(block, upper(length))
    strides = (*setting.strides[: axis + 1], 0, *setting.strides[axis + 1 :])
    repeated = Tensor(
        setting.buffer, setting.dtype, (*before, blocks, block, *after), strides, setting.offset
    )
    return select(reshape(repeated, (*before, blocks * block, *after)), axis, span(0, length))


def _shape_error(setting: Tensor, shape: Shape, how: str) -> SkeletonError:
    return SkeletonError(
        f"a scale or zero point of shape {list(setting.shape)} does not fit shape {list(shape)} {how}"
    )


def _scale_and_zero(call: Call, shape: Shape, zero_types: Set[str]) -> tuple[Tensor, Tensor | None]:
    """Takes the scale and the zero point from inputs 1 and 2, ready to broadcast to `shape`."""
    axis = call.integer("axis", 1) if call.opset >= 13 else 1
    block = call.integer("block_size", 0) if call.opset >= 21 else 0
    if block < 0:
        raise SkeletonError(f"block_size must not be negative, and is {block}")

    def spread(setting: Tensor) -> Tensor:
        if block and setting.count != 1:
            return _per_block(setting, shape, axis, block)
        return _per_axis(setting, shape, axis)

    zero = call.optional(2, zero_types)
    return spread(call.input(1, FLOATS)), None if zero is None else spread(zero)


def _read_type(call: Call, name: str, since: int, types: Set[str]) -> str | None:
    """Takes an attribute that names one of `types` from opset `since` on, or returns None if it is unset."""
    code = call.integer(name, 0) if call.opset >= since else 0
    if code and from_onnx(code) not in types:
        raise SkeletonError(f"{name} is {from_onnx(code)}, not one of {', '.join(sorted(types))}")
    return from_onnx(code) if code else None


@operator("QuantizeLinear")
def quantize(call: Call) -> Value:
    x = call.input(0, FLOATS | {"int32"})
    declared = _read_type(call, "output_dtype", 21, _QUANTISED)
    scale, zero = _scale_and_zero(call, x.shape, {declared} if declared else _QUANTISED)
    skip_small_float_settings(call, rounding=False)
    # Only since opset 23 is a half-precision scale said to make the division one of half precision.
    unstated = scale.dtype if call.opset >= 23 else widened(scale).dtype
    precision = _read_type(call, "precision", 23, FLOATS) or unstated
    dtype = zero.dtype if zero is not None else declared or "uint8"
    return _round_and_saturate(cast(x, precision) / cast(scale, precision), zero, dtype)


@operator("DequantizeLinear")
def dequantize(call: Call) -> Value:
    x = call.input(0, _QUANTISED | {"int32"})
    scale, zero = _scale_and_zero(call, x.shape, {x.dtype})
    dtype = _read_type(call, "output_dtype", 23, FLOATS) or scale.dtype
    working = "float64" if dtype == "float64" else "float32"
    steps = subtract_zero_point(x, zero, working if x.dtype in _QUANTISED else "int64")
    return cast(cast(steps, working) * cast(scale, working), dtype)


@operator("DynamicQuantizeLinear")
def quantize_dynamically(call: Call) -> tuple[Value, Value, Value]:
    x = call.input(0, {"float32"})
    axes = tuple(range(x.rank))
    least = stored(apply("min", reduce("min", x, axes), 0))
    span = apply("max", reduce("max", x, axes), 0) - least
    scale = stored(where(compare("equal", span, 0), 1, span / 255))
    zero = stored(_round_and_saturate(apply("neg", least) / scale, None, "uint8"))
    return _round_and_saturate(x / scale, zero, "uint8"), reshape(scale, ()), reshape(zero, ())


def _per_line(setting: Tensor, matrices: Tensor, axis: int) -> Tensor:
    """Reshapes a setting with a value for each row (axis -2) or column (axis -1) of some matrices."""
    if setting.rank < 2 or setting.count == 1:
        if matrices.rank < 2 and not equal(setting.count, 1):
            raise _shape_error(setting, matrices.shape, "as a whole")
        return _per_axis(setting, matrices.shape, axis)
    sizes = zip(reversed(setting.shape), reversed(matrices.shape), strict=False)
    summed = -1 if axis == -2 else -2
    fits = equal(setting.shape[summed], 1) and all(a == 1 or equal(a, b) for a, b in sizes)
    if setting.rank > matrices.rank or not fits:
        raise _shape_error(setting, matrices.shape, "by row" if axis == -2 else "by column")
    return setting


def _integer_product(a: Tensor, a_zero: Tensor | None, b: Tensor, b_zero: Tensor | None) -> Value:
    """Returns the exact int32 product of two stacks of matrices, after subtracting their zero points."""
    return integer_product(a, a_zero and _per_line(a_zero, a, -2), b, b_zero and _per_line(b_zero, b, -1))


def _integer_convolution(
    call: Call, x: Tensor, x_zero: Tensor | None, filters: Tensor, filter_zero: Tensor | None
) -> Value:
    filter_zero = filter_zero and _per_axis(filter_zero, filters.shape, 0)
    return integer_convolution(call, x, x_zero and _per_tensor(x_zero), filters, filter_zero)


def _per_tensor(setting: Tensor) -> Tensor:
    if not equal(setting.count, 1):
        raise SkeletonError(f"a scale or zero point of shape {list(setting.shape)} should be one number")
    return reshape(setting, ())


def _requantise(call: Call, total: Value, left_scale: Value, right_scale: Value) -> Value:
    """Quantises an int32 product to the scale and zero point of inputs 6 and 7."""
    scale = _per_tensor(call.input(6, FLOATS))
    zero = _per_tensor(call.input(7, BYTES))
    factor = widened(left_scale) * widened(right_scale) / widened(scale)
    return _round_and_saturate(cast(total, factor.dtype) * factor, zero, zero.dtype)


@operator("MatMulInteger")
def matmul_integer(call: Call) -> Value:
    a = call.input(0, BYTES, min_rank=1)
    b = call.input(1, BYTES, min_rank=1)
    return _integer_product(a, call.optional(2), b, call.optional(3))


@operator("QLinearMatMul")
def matmul_quantised(call: Call) -> Value:
    a = call.input(0, BYTES, min_rank=1)
    b = call.input(3, BYTES, min_rank=1)
    total = _integer_product(a, call.input(2), b, call.input(5))
    a_scale = _per_line(call.input(1, FLOATS), a, -2)
    b_scale = _per_line(call.input(4, FLOATS), b, -1)
    # The product with a vector lacks that vector's axis.
    if b.rank == 1:
        a_scale = reshape(a_scale, a_scale.shape[:-1])
    if a.rank == 1:
        b_scale = reshape(b_scale, b_scale.shape[:-2] + b_scale.shape[-1:])
    return _requantise(call, total, a_scale, b_scale)


@operator("ConvInteger")
def conv_integer(call: Call) -> Value:
    x = call.input(0, BYTES, min_rank=3)
    filters = call.input(1, BYTES, min_rank=3)
    return _integer_convolution(call, x, call.optional(2), filters, call.optional(3))


@operator("QLinearConv")
def conv_quantised(call: Call) -> Value:
    x = call.input(0, BYTES, min_rank=3)
    filters = call.input(3, BYTES, min_rank=3)
    total = _integer_convolution(call, x, call.input(2), filters, call.input(5))
    if (bias := call.optional(8, {"int32"})) is not None:
        total += per_channel(bias, total.shape)
    filter_scale = _per_axis(call.input(4, FLOATS), total.shape, 1)
    return _requantise(call, total, _per_tensor(call.input(1, FLOATS)), filter_scale)
