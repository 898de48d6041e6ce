"""Computes exact products and convolutions of bytes, for the lowerings in `quantisation`.

A convolution is the product of its unfolded windows with its filters. Zero points arrive ready to broadcast.
"""

import math

from gpuspec.filter_packing import PANEL
from gpuspec.shaders import MAX_RANK, IntegerProduct
from gpuspec.sizes import maximum, upper, varies
from gpuspec.weight_blocks import WORD, packed_bytes_shape
from gpustack.compiler.assumptions import equal
from gpustack.compiler.call import Call
from gpustack.compiler.ir import (
    Tensor,
    Value,
    broadcast_shapes,
    cast,
    channels_last_strides,
    constant,
    copy,
    main_op,
    same_type,
    stored,
)
from gpustack.compiler.operators.convolution import convolution_axes, convolve
from gpustack.compiler.operators.matmul import matrix_product
from gpustack.compiler.operators.padding import pad_with_constant
from gpustack.compiler.operators.sliding_window import SlidingWindow, slide
from gpustack.compiler.table import own_operator
from gpustack.compiler.views import reshape, select, transpose
from gpustack.skeleton import SMALL_WEIGHT, SkeletonError

BYTES = frozenset({"int8", "uint8"})

_SINGLE_DEPTH = 2**24 // 255**2  # Single precision sums this many products of bytes exactly.
_FEW_CHANNELS = 8  # Windows with fewer in a group are slow to unfold.


@own_operator("Unpack")
def unpack(call: Call) -> Value:
    """Returns the matrix [depth, columns] that input 0 holds packed. A product reads input 0 in its place."""
    packed, depth, columns = call.input(0, BYTES), call.integer("depth"), call.integer("columns")
    if min(depth, columns) < 1 or packed.shape != packed_bytes_shape(depth, columns):
        raise SkeletonError(f"its input is not a packed matrix of shape {[depth, columns]}")
    padded = reshape(copy(transpose(packed, (1, 3, 0, 2))), (packed.shape[1] * WORD, packed.shape[0] * PANEL))
    matrix = select(select(padded, 0, range(depth)), 1, range(columns))
    matrix.buffer.rearranged[_packed_key(matrix)] = packed
    return matrix


def _packed_key(matrix: Tensor) -> tuple[object, ...]:
    return "packed bytes", matrix.offset, matrix.shape, matrix.strides


def subtract_zero_point(x: Value, zero: Value | None, dtype: str) -> Value:
    """Returns `x` minus its zero point, in `dtype`."""
    if zero is None:
        return cast(x, dtype)
    same_type(x, zero)
    return cast(x, dtype) - cast(zero, dtype)


def integer_product(a: Tensor, a_zero: Tensor | None, b: Tensor, b_zero: Tensor | None) -> Value:
    """Returns the int32 product of two stacks of matrices. A vector counts as a row or a column."""
    if not equal(a.shape[-1], b.shape[max(b.rank - 2, 0)]):
        raise SkeletonError(f"shapes {list(a.shape)} and {list(b.shape)} cannot be multiplied")

    def multiply(left: Value, right: Value) -> Value:
        shape = (*broadcast_shapes(left.shape[:-2], right.shape[:-2]), left.shape[-2], right.shape[-1])
        matrices = stored(right)
        packed = matrices.buffer.rearranged.get(_packed_key(matrices))
        operands = (left, packed or matrices, _zero_point(a, a_zero), _zero_point(b, b_zero))
        return main_op(IntegerProduct(bool(packed)), operands, "int32", shape)

    return matrix_product(a, b, multiply)


def _zero_point(x: Tensor, zero: Tensor | None) -> Tensor:
    if zero is None:
        return stored(constant(x.dtype, 0))
    same_type(x, zero)
    return zero


def integer_convolution(
    call: Call, x: Tensor, x_zero: Tensor | None, filters: Tensor, filter_zero: Tensor | None
) -> Value:
    """Returns the int32 convolution, using Conv's attributes from `call`. Padding stands for a real zero."""
    attributes = call.rest()
    depth = math.prod(filters.shape[1:])
    is_exact_in_single = upper(depth) <= _SINGLE_DEPTH
    unfolds = x.count and filters.count and not varies(*filters.shape) and 2 * x.rank - 1 <= MAX_RANK
    unfolds = unfolds and not (is_exact_in_single and filters.shape[1] < _FEW_CHANNELS)
    dtype = "float32" if is_exact_in_single else "float64"
    weights = stored(subtract_zero_point(filters, filter_zero, dtype))
    weights.buffer.known &= upper(weights.count) <= SMALL_WEIGHT  # The set-up must not keep a wide copy.
    # Even if it is never computed, this checks the attributes and the shapes.
    on_floats = Call(call.opset, (), attributes)
    total = convolve(on_floats, subtract_zero_point(x, x_zero, dtype), weights)
    on_floats.finish()
    if not unfolds:  # Only a float64 can be too large, and then it wraps around.
        return cast(cast(total, "int64") if dtype == "float64" else total, "int32")

    batch, count, *positions = total.shape
    groups = Call(call.opset, (), attributes).integer("group", 1)
    axes = convolution_axes(Call(call.opset, (), attributes), x, filters.shape)
    rows = _unfolded(x, _zero_point(x, x_zero), slide(x, axes, tuple(positions)), groups)
    by_tap = transpose(filters, (*range(2, filters.rank), 1, 0))
    stack = (groups,) if groups > 1 else ()
    matrices = reshape(by_tap, (depth, *stack, count // groups))
    if filter_zero and filter_zero.rank:
        filter_zero = reshape(filter_zero, (*stack, 1, count // groups))
    rows = reshape(rows, (*stack, batch * math.prod(positions), depth))
    if stack:
        y: Value = transpose(
            integer_product(rows, x_zero, transpose(matrices, (1, 0, 2)), filter_zero), (1, 0, 2)
        )
    else:
        y = integer_product(rows, x_zero, matrices, filter_zero)
    return transpose(reshape(y, (batch, *positions, count)), (0, x.rank - 1, *range(1, x.rank - 1)))


def _unfolded(x: Tensor, zero: Tensor, sliding: SlidingWindow, groups: int) -> Tensor:
    """Returns a view [groups, N, *positions, *window, channels of a group] of the padded images."""
    geometry = sliding.geometry
    images = stored(sliding.crop(x))
    if images.strides[1] != 1:
        images = copy(images, channels_last_strides(images.shape))
    ends = zip(geometry.pads_before, images.shape[2:], sliding.reach, strict=True)
    margins = {
        axis: (before, maximum(reach - before - length, 0))
        for axis, (before, length, reach) in enumerate(ends, 2)
    }
    padded = stored(pad_with_constant(images, margins, zero))
    image_step, channel_step, *steps = padded.strides
    channels = x.shape[1] // groups
    shape = (groups, x.shape[0], *sliding.positions, *geometry.size, channels)
    strides = (
        *(channels * channel_step, image_step),
        *(step * stride for step, stride in zip(steps, geometry.strides, strict=True)),
        *(step * dilation for step, dilation in zip(steps, geometry.dilations, strict=True)),
        channel_step,
    )
    return Tensor(padded.buffer, padded.dtype, shape, strides, padded.offset)
