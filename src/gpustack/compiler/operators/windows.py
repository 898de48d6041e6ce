"""Convolution and its transpose, over any number of axes."""

import math
from collections.abc import Iterable, Sequence

from gpuspec.shaders import Convolution, Shape
from gpustack.compiler import layouts
from gpustack.compiler.call import Call, required
from gpustack.compiler.dtypes import FLOATS
from gpustack.compiler.ir import (
    Tensor,
    Value,
    accumulator,
    cast,
    compare,
    constant,
    head,
    index,
    same_type,
    stored,
    widened,
)
from gpustack.compiler.operators.sliding import Axis, place_windows, read_axes, settings, slide, zero_extended
from gpustack.compiler.table import operator
from gpustack.compiler.views import flip, per_channel, reshape, select, transpose
from gpustack.skeleton import SkeletonError, Unsupported


def convolve(call: Call, x: Value, filters: Value) -> Value:
    """Takes Conv's attributes from the call. The result has the accumulator's type."""
    groups = _groups(call, x, filters, transposed=False)
    axes = convolution_axes(call, x, filters.shape)
    return _convolution(x, filters, groups, axes, tuple(axis.positions(ceil=False) for axis in axes))


def convolution_axes(call: Call, x: Value, filters: Shape) -> list[Axis]:
    return place_windows(call, x, filters[2:], call.integers("dilations"), spare=1)  # as onnxruntime


@operator("Conv")
def conv(call: Call) -> Value:
    x = call.input(0, FLOATS, min_rank=3)
    return _with_bias(call, x, convolve(call, x, call.input(1)))


@operator("ConvTranspose")
def conv_transpose(call: Call) -> Value:
    x, filters = call.input(0, FLOATS, min_rank=3), call.input(1)
    same_type(x, filters)
    groups = _groups(call, x, filters, transposed=True)
    axes, padding = read_axes(call, x, filters.shape[2:], call.integers("dilations"))
    return _with_bias(call, x, _transposed(x, filters, groups, axes, kept_ranges(call, axes, padding)))


@operator("Col2Im", structural=(1, 2))
def columns_to_image(call: Call) -> Value:
    """A transposed convolution, in which each element of a block has a filter that selects its place."""
    x = call.input(0, FLOATS)
    image, block = (
        required(name, call.integer_list(name, position))
        for position, name in ((1, "image_shape"), (2, "block_shape"))
    )
    if x.rank != 3 or not image or min(image) < 1:
        raise SkeletonError(f"shape {list(x.shape)} cannot be folded into images of {list(image)}")
    axes, padding = read_axes(call, constant(x.dtype, 0, (1, 1, *image)), block, call.integers("dilations"))
    if padding != "NOTSET":
        raise Unsupported("attribute 'auto_pad' is not supported")
    counts, size = [axis.positions(ceil=False) for axis in axes], math.prod(block)
    if min(counts) < 1 or math.prod(counts) != x.shape[2] or x.shape[1] % size:
        raise SkeletonError(
            f"shape {list(x.shape)} is not blocks of {list(block)} of images of {list(image)}"
        )
    batch, channels = x.shape[0], x.shape[1] // size
    identity = cast(compare("equal", index((size, 1), 0), index((size,), 0)), x.dtype)
    blocks, filters = reshape(x, (batch * channels, size, *counts)), reshape(identity, (size, 1, *block))
    kept = [range(axis.before, axis.before + axis.length) for axis in axes]
    axes = [axis._replace(length=count) for axis, count in zip(axes, counts, strict=True)]
    y = _transposed(blocks, filters, 1, axes, kept)
    return reshape(cast(y, x.dtype), (batch, channels, *image))


def _transposed(x: Tensor, filters: Tensor, groups: int, axes: Sequence[Axis], kept: list[range]) -> Value:
    """One ordinary convolution gives each phase of the strides as a channel, and those are interleaved.

    So nothing is spent on multiplying the zeros that the definition puts between the image's elements.
    """
    strides, kept = [axis.stride for axis in axes], list(kept)
    counts = [-(-part.stop // stride) for part, stride in zip(kept, strides, strict=True)]

    phase_filters = _phase_filters(filters, groups, axes)
    phase_axes = []
    for number, (axis, taps) in enumerate(zip(axes, phase_filters.shape[2:], strict=True)):
        dilation, part = axis.dilation if axis.stride == 1 else 1, kept[number]
        padding = (taps - 1) * dilation
        skipped = min(part.start // axis.stride, padding)  # positions that the pads would remove whole
        counts[number] -= skipped
        kept[number] = range(part.start - skipped * axis.stride, part.stop - skipped * axis.stride)
        phase_axes.append(Axis(axis.length, taps, 1, dilation, padding - skipped, 0))
    phases = _convolution(x, phase_filters, groups, phase_axes, tuple(counts))

    leading, rank = (x.shape[0], filters.shape[1] * groups), len(axes)
    order = (0, 1, *_interleaved(range(2 + rank, 2 + 2 * rank), range(2, 2 + rank)))
    y = transpose(reshape(phases, (*leading, *strides, *counts)), order)
    y = reshape(y, (*leading, *map(math.prod, zip(counts, strides, strict=True))))
    for number, part in enumerate(kept, 2):
        y = select(y, number, part)
    return y


def _groups(call: Call, x: Value, filters: Value, transposed: bool) -> int:
    groups = call.integer("group", 1)
    if not (
        filters.rank == x.rank >= 3
        and 1 <= groups <= max(x.shape[1], 1)
        and x.shape[1] == (filters.shape[0] if transposed else filters.shape[1] * groups)
        and filters.shape[0] % groups == 0
    ):
        raise SkeletonError(
            f"filters of shape {list(filters.shape)} with group={groups} do not fit shape {list(x.shape)}"
        )
    if call.integers("kernel_shape") not in (None, filters.shape[2:]):
        raise SkeletonError(f"kernel_shape differs from that of the filters, {list(filters.shape[2:])}")
    return groups


def _convolution(x: Value, filters: Value, groups: int, axes: list[Axis], positions: Shape) -> Value:
    sliding = slide(x, axes, positions)
    dtype, shape = accumulator(same_type(x, filters)), (x.shape[0], filters.shape[0], *positions)
    kind, images, weights = Convolution(sliding.geometry, groups), sliding.crop(x), stored(filters)
    if groups == x.shape[1] == shape[1] > 1:
        images, weights = layouts.for_windows(images), layouts.depthwise_filters(weights)
    elif not weights.known and sliding.geometry.is_wide(positions):
        pass  # packing would cost more than the few times that each element is used
    elif layouts.worth_packing(weights, groups):
        tile = layouts.winograd_tile(weights, sliding.geometry, groups, shape)
        kind = Convolution(sliding.geometry, groups, packed=True, tile=tile)
        images, weights = layouts.channels_last(images), layouts.packed(weights, groups, tile)
    return head(kind, (images, weights), dtype, shape)


def _with_bias(call: Call, x: Value, y: Value) -> Value:
    bias = call.optional(2)
    if bias is not None:
        same_type(x, bias)
        y += widened(per_channel(bias, y.shape))
    return cast(y, x.dtype)


def kept_ranges(call: Call, axes: Sequence[Axis], padding: str) -> list[range]:
    """The part of a transposed convolution's full result that the pads leave, along each axis."""
    extras = settings("output_padding", call.integers("output_padding"), len(axes), least=0)
    given = call.integers("output_shape")
    wanted = given and settings("output_shape", given, len(axes), least=1)
    kept = []
    for number, (axis, extra) in enumerate(zip(axes, extras, strict=True)):
        full = (axis.length - 1) * axis.stride + axis.span + extra
        if wanted or padding.startswith("SAME"):
            size = wanted[number] if wanted else min(full, axis.length * axis.stride)
            start = (max(0, full - size) + (padding != "SAME_UPPER")) // 2
            kept.append(range(start, start + size))
        else:
            kept.append(range(axis.before, full - axis.after))
        if not (kept[-1] and axis.length):
            raise SkeletonError(f"the pads leave nothing of axis {number + 2}")
    return kept


def _phase_filters(filters: Tensor, groups: int, axes: Sequence[Axis]) -> Tensor:
    """From [C, M / groups, ...] to [M * phases, C / groups, ...]: each phase's taps, backward."""
    dtype, (inputs, outputs), rank = filters.dtype, filters.shape[:2], len(axes)

    def extended(value: Tensor, sizes: Iterable[int]) -> Value:
        shape = (inputs, outputs, *sizes)
        return value if shape == value.shape else cast(zero_extended(value, shape), dtype)

    # Without a stride there is one phase, and the convolution can do the dilating.
    gaps = [axis.dilation if axis.stride > 1 else 1 for axis in axes]
    sizes, strides = filters.shape[2:], [axis.stride for axis in axes]
    apart = reshape(filters, (inputs, outputs, *_interleaved(sizes, [1] * rank)))
    lengths = [size * gap for size, gap in zip(sizes, gaps, strict=True)]
    dilated = reshape(extended(apart, _interleaved(sizes, gaps)), (inputs, outputs, *lengths))
    taps = [-(-length // stride) for length, stride in zip(lengths, strides, strict=True)]
    whole = extended(dilated, map(math.prod, zip(taps, strides, strict=True)))

    cut = reshape(whole, (groups, inputs // groups, outputs, *_interleaved(taps, strides)))
    for number in range(3, cut.rank, 2):
        cut = flip(cut, number)
    arranged = transpose(cut, (0, 2, *range(4, cut.rank, 2), 1, *range(3, cut.rank, 2)))
    return reshape(arranged, (groups * outputs * math.prod(strides), inputs // groups, *taps))


def _interleaved(first: Iterable[int], second: Iterable[int]) -> Shape:
    return tuple(item for pair in zip(first, second, strict=True) for item in pair)
