"""Convolution and its transpose, over any number of axes."""

import math
from collections.abc import Sequence

from gpuspec.shaders import Convolution, Shape
from gpustack.compiler import layouts
from gpustack.compiler.call import Call, required
from gpustack.compiler.dtypes import FLOATS
from gpustack.compiler.ir import (
    Tensor,
    Value,
    accumulator,
    cast,
    constant,
    main_op,
    same_type,
    stored,
    widened,
)
from gpustack.compiler.operators.conv_transpose_phases import Phases, interleave, phase_sets
from gpustack.compiler.operators.padding import filled
from gpustack.compiler.operators.reduction import reduce
from gpustack.compiler.operators.sliding_window import SlidingAxis, place_windows, read_axes, settings, slide
from gpustack.compiler.table import operator
from gpustack.compiler.views import flip, per_channel, reshape, select, transpose
from gpustack.skeleton import SkeletonError, UnsupportedOperator


def convolve(call: Call, x: Value, filters: Value) -> Value:
    """Takes Conv's attributes from the call. The result has the accumulator's type."""
    groups = _groups(call, x, filters, transposed=False)
    axes = convolution_axes(call, x, filters.shape)
    return _convolution(x, filters, groups, axes, tuple(axis.positions(ceil=False) for axis in axes))


def convolution_axes(call: Call, x: Value, filters: Shape) -> list[SlidingAxis]:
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
    """Each element of a block lands where a transposed convolution would put that tap's product."""
    x = call.input(0, FLOATS)
    image, block = (
        required(name, call.integer_list(name, position))
        for position, name in ((1, "image_shape"), (2, "block_shape"))
    )
    if x.rank != 3 or not image or min(image) < 1:
        raise SkeletonError(f"shape {list(x.shape)} cannot be folded into images of {list(image)}")
    axes, padding = read_axes(call, constant(x.dtype, 0, (1, 1, *image)), block, call.integers("dilations"))
    if padding != "NOTSET":
        raise UnsupportedOperator("attribute 'auto_pad' is not supported")
    counts, size = [axis.positions(ceil=False) for axis in axes], math.prod(block)
    if min(counts) < 1 or math.prod(counts) != x.shape[2] or x.shape[1] % size:
        raise SkeletonError(
            f"shape {list(x.shape)} is not blocks of {list(block)} of images of {list(image)}"
        )
    leading = (x.shape[0], x.shape[1] // size)
    blocks = reshape(x, (*leading, *block, *counts))
    kept = [range(axis.before, axis.before + axis.length) for axis in axes]
    axes = [axis._replace(length=count) for axis, count in zip(axes, counts, strict=True)]
    parts = [(phases, _summed_blocks(blocks, phases)) for phases in phase_sets(axes, kept)]
    return cast(interleave(parts, accumulator(x.dtype), leading, axes, kept), x.dtype)


def _summed_blocks(blocks: Tensor, phases: Sequence[Phases]) -> Value:
    """From [N, C, *block, *counts] to [N, C, 1, *phases, *positions], by sums along diagonals."""
    rank = len(phases)
    margins = {2 + rank + number: (each.window.span - 1,) * 2 for number, each in enumerate(phases)}
    padded = stored(filled(blocks, margins, constant(blocks.dtype, 0)))
    for number, each in enumerate(phases):
        padded = select(padded, 2 + number, each.first_taps)
    tap_steps, steps = padded.strides[2 : 2 + rank], padded.strides[2 + rank :]
    offset, diagonals = padded.offset, []
    for each, tap_step, step in zip(phases, tap_steps, steps, strict=True):
        offset += (each.window.span - 1 + each.positions.start) * step
        diagonals.append(each.period * tap_step - each.window.dilation * step)
    sums = (*padded.shape[: 2 + rank], *(len(each.positions) for each in phases))
    shape = (*sums, *(each.window.size for each in phases))
    terms = Tensor(padded.buffer, padded.dtype, shape, (*padded.strides, *diagonals), offset)
    return reshape(reduce("sum", terms, tuple(range(len(sums), len(shape)))), (*sums[:2], 1, *sums[2:]))


def _transposed(
    x: Tensor, filters: Tensor, groups: int, axes: Sequence[SlidingAxis], kept: list[range]
) -> Value:
    """An ordinary convolution gives each phase of the strides as a channel, and those are interleaved."""
    rank, each_group = len(axes), filters.shape[1]
    parts = []
    for phases in phase_sets(axes, kept):
        counts = tuple(len(each.positions) for each in phases)
        windows = [each.window for each in phases]
        y = _convolution(x, _phase_filters(filters, groups, phases), groups, windows, counts)
        if all(axis.stride == 1 for axis in axes) and counts == tuple(map(len, kept)):
            return y
        y = reshape(y, (x.shape[0], groups, *(len(each.first_taps) for each in phases), each_group, *counts))
        parts.append((phases, transpose(y, (0, 1, 2 + rank, *range(2, 2 + rank), *range(3 + rank, y.rank)))))
    return interleave(parts, accumulator(x.dtype), (x.shape[0], groups * each_group), axes, kept)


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


def _convolution(x: Value, filters: Value, groups: int, axes: list[SlidingAxis], positions: Shape) -> Value:
    sliding = slide(x, axes, positions)
    dtype, shape = accumulator(same_type(x, filters)), (x.shape[0], filters.shape[0], *positions)
    kind, images, weights = Convolution(sliding.geometry, groups), sliding.crop(x), stored(filters)
    if groups == x.shape[1] == shape[1] > 1:
        images, weights = layouts.for_windows(images), layouts.depthwise_filters(weights)
    elif not weights.known and sliding.geometry.is_wide(positions):
        pass  # packing would cost more than the few times that each element is used
    elif layouts.worth_packing(weights, groups):
        tile = layouts.winograd_tile(weights, sliding.geometry, groups, shape)
        kind = Convolution(sliding.geometry, groups, packed=True, tile=tile, keeps_taps=bool(tile))
        images, weights = layouts.channels_last(images), layouts.packed(weights, groups, tile)
    return main_op(kind, (images, weights), dtype, shape)


def _with_bias(call: Call, x: Value, y: Value) -> Value:
    bias = call.optional(2)
    if bias is not None:
        same_type(x, bias)
        y += widened(per_channel(bias, y.shape))
    return cast(y, x.dtype)


def kept_ranges(call: Call, axes: Sequence[SlidingAxis], padding: str) -> list[range]:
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


def _phase_filters(filters: Tensor, groups: int, phases: Sequence[Phases]) -> Tensor:
    """From [C, M / groups, ...] to [M * phases, C / groups, ...]: each phase's taps, backward."""
    (inputs, outputs), rank = filters.shape[:2], len(phases)
    cut = reshape(filters, (groups, inputs // groups, *filters.shape[1:]))
    for number, each in enumerate(phases, 3):
        cut = select(cut, number, each.first_taps)
    taps = [each.window.size for each in phases]
    steps = [each.period * step for each, step in zip(phases, cut.strides[3:], strict=True)]
    cut = Tensor(cut.buffer, cut.dtype, (*cut.shape, *taps), (*cut.strides, *steps), cut.offset)
    for number in range(3 + rank, cut.rank):
        cut = flip(cut, number)
    arranged = transpose(cut, (0, *range(3, 3 + rank), 2, 1, *range(3 + rank, cut.rank)))
    count = groups * outputs * math.prod(len(each.first_taps) for each in phases)
    return reshape(arranged, (count, inputs // groups, *taps))
