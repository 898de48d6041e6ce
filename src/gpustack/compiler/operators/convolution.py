"""Lowers ONNX's Conv, ConvTranspose and Col2Im operators, over any number of spatial axes.

The last two are computed phase by phase, as `conv_transpose_phases` explains.
"""

import math
from collections.abc import Sequence

from gpuspec.shaders import Convolution, Shape
from gpuspec.sizes import maximum, minimum
from gpustack.compiler import layouts
from gpustack.compiler.assumptions import at_most, equal, is_multiple, same_shape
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
from gpustack.compiler.narrow_weights import unwidened
from gpustack.compiler.operators.conv_transpose_phases import Phases, interleave, phase_sets
from gpustack.compiler.operators.padding import pad_with_constant
from gpustack.compiler.operators.reduction import reduce
from gpustack.compiler.operators.sliding_window import (
    SlidingAxis,
    SlidingWindow,
    check_window_attribute,
    place_windows,
    read_axes,
    slide,
)
from gpustack.compiler.spans import length_of, span
from gpustack.compiler.table import operator
from gpustack.compiler.views import flip, per_channel, reshape, select, transpose
from gpustack.skeleton import SkeletonError, UnsupportedOperator


def convolve(call: Call, x: Value, filters: Value) -> Value:
    """Convolves `x` with `filters`, using Conv's attributes from `call`.

    The result is in the accumulator's type, and has no bias.
    """
    groups = _read_groups(call, x, filters, transposed=False)
    axes = convolution_axes(call, x, filters.shape)
    positions = tuple(axis.positions(ceil=False) for axis in axes)
    return _convolution(x, filters, groups, slide(x, axes, positions))


def convolution_axes(call: Call, x: Value, filters: Shape) -> list[SlidingAxis]:
    """Takes Conv's attributes from `call`, and returns how filters of this shape slide along each axis."""
    return place_windows(call, x, filters[2:], call.integers("dilations"), spare=1)  # as onnxruntime


@operator("Conv")
def conv(call: Call) -> Value:
    x = call.input(0, FLOATS, min_rank=3)
    return _add_bias(call, x, convolve(call, x, call.input(1)))


@operator("ConvTranspose")
def conv_transpose(call: Call) -> Value:
    x = call.input(0, FLOATS, min_rank=3)
    filters = call.input(1)
    same_type(x, filters)
    groups = _read_groups(call, x, filters, transposed=True)
    axes, padding = read_axes(call, x, filters.shape[2:], call.integers("dilations"))
    return _add_bias(
        call, x, _convolve_transposed(x, filters, groups, axes, kept_ranges(call, axes, padding))
    )


@operator("Col2Im", structural=(2,), sizes=(1,))
def columns_to_image(call: Call) -> Value:
    """Adds each element of a block where a transposed convolution would put that tap's product."""
    x = call.input(0, FLOATS)
    image = required("image_shape", call.size_list("image_shape", 1))
    block = required("block_shape", call.integer_list("block_shape", 2))
    if x.rank != 3 or not image or not all(at_most(1, length) for length in image):
        raise SkeletonError(f"shape {list(x.shape)} cannot be folded into images of {list(image)}")
    axes, padding = read_axes(call, constant(x.dtype, 0, (1, 1, *image)), block, call.integers("dilations"))
    if padding != "NOTSET":
        raise UnsupportedOperator("attribute 'auto_pad' is not supported")
    counts = [axis.positions(ceil=False) for axis in axes]
    size = math.prod(block)
    fits = all(at_most(1, count) for count in counts) and equal(math.prod(counts), x.shape[2])
    if not (fits and is_multiple(x.shape[1], size)):
        raise SkeletonError(
            f"shape {list(x.shape)} does not hold the {list(block)} blocks of images of {list(image)}"
        )
    leading = (x.shape[0], x.shape[1] // size)
    blocks = reshape(x, (*leading, *block, *counts))
    kept = [span(axis.before, axis.before + axis.length) for axis in axes]
    axes = [axis._replace(length=count) for axis, count in zip(axes, counts, strict=True)]
    parts = [(phases, _sum_blocks(blocks, phases)) for phases in phase_sets(axes, kept)]
    return cast(interleave(parts, accumulator(x.dtype), leading, axes, kept), x.dtype)


def _sum_blocks(blocks: Tensor, phases: Sequence[Phases]) -> Value:
    """Sums blocks [N, C, *block, *counts] along their diagonals, to give [N, C, 1, *phases, *positions]."""
    rank = len(phases)
    margins = {2 + rank + number: (phase.window.span - 1,) * 2 for number, phase in enumerate(phases)}
    padded = stored(pad_with_constant(blocks, margins, constant(blocks.dtype, 0)))
    for number, phase in enumerate(phases):
        padded = select(padded, 2 + number, phase.first_taps)
    tap_steps = padded.strides[2 : 2 + rank]
    steps = padded.strides[2 + rank :]
    offset = padded.offset
    diagonals = []
    for phase, tap_step, step in zip(phases, tap_steps, steps, strict=True):
        offset += (phase.window.span - 1 + phase.positions.start) * step
        diagonals.append(phase.period * tap_step - phase.window.dilation * step)
    sums = (*padded.shape[: 2 + rank], *(length_of(phase.positions) for phase in phases))
    shape = (*sums, *(phase.window.size for phase in phases))
    terms = Tensor(padded.buffer, padded.dtype, shape, (*padded.strides, *diagonals), offset)
    return reshape(reduce("sum", terms, tuple(range(len(sums), len(shape)))), (*sums[:2], 1, *sums[2:]))


def _convolve_transposed(
    x: Tensor, filters: Tensor, groups: int, axes: Sequence[SlidingAxis], kept: list[range]
) -> Value:
    """Computes each phase as a channel of an ordinary convolution, and interleaves those channels."""
    rank = len(axes)
    group_channels = filters.shape[1]
    parts = []
    for phases in phase_sets(axes, kept):
        counts = tuple(length_of(phase.positions) for phase in phases)
        # In a run with a short input, the pads may remove a whole phase.
        sliding = slide(x, [phase.window for phase in phases], counts, least=0)
        y = _convolution(x, _phase_filters(filters, groups, phases), groups, sliding)
        if all(axis.stride == 1 for axis in axes) and counts == tuple(map(length_of, kept)):
            return y
        y = reshape(
            y, (x.shape[0], groups, *(len(phase.first_taps) for phase in phases), group_channels, *counts)
        )
        parts.append((phases, transpose(y, (0, 1, 2 + rank, *range(2, 2 + rank), *range(3 + rank, y.rank)))))
    return interleave(parts, accumulator(x.dtype), (x.shape[0], groups * group_channels), axes, kept)


def _read_groups(call: Call, x: Value, filters: Value, transposed: bool) -> int:
    """Takes the number of groups, and checks it and kernel_shape against the shapes of the operands."""
    groups = call.integer("group", 1)
    if not (
        filters.rank == x.rank >= 3
        and equal(x.shape[1], filters.shape[0] if transposed else filters.shape[1] * groups)
        and groups >= 1
        and at_most(groups, maximum(x.shape[1], 1))
        and is_multiple(filters.shape[0], groups)
    ):
        raise SkeletonError(
            f"filters of shape {list(filters.shape)} with group={groups} do not fit shape {list(x.shape)}"
        )
    stated = call.integers("kernel_shape")
    if stated is not None and not same_shape(filters.shape[2:], stated):
        raise SkeletonError(f"kernel_shape differs from that of the filters, {list(filters.shape[2:])}")
    return groups


def _convolution(x: Value, filters: Value, groups: int, sliding: SlidingWindow) -> Value:
    """Returns the convolution as a main op, with its operands in the layouts that suit it."""
    positions = sliding.positions
    dtype = accumulator(same_type(x, filters))
    shape = (x.shape[0], filters.shape[0], *positions)
    kind = Convolution(sliding.geometry, groups)
    images = sliding.crop(x)
    weights = stored(unwidened(filters))
    if groups == x.shape[1] == shape[1] > 1:
        images = layouts.for_windows(images)
        weights = layouts.depthwise_filters(weights)
    elif not weights.known and sliding.geometry.is_wide(positions):
        # Packing would cost more than the few times that each element is used.
        images, weights = widened(images), stored(widened(weights))
    elif layouts.worth_packing(weights, groups):
        tile = layouts.winograd_tile(weights, sliding.geometry, groups, shape)
        kind = Convolution(sliding.geometry, groups, packed=True, tile=tile, keeps_taps=bool(tile))
        images = layouts.channels_last(images)
        weights = layouts.packed(weights, groups, tile)
    return main_op(kind, (images, weights), dtype, shape)


def _add_bias(call: Call, x: Value, y: Value) -> Value:
    bias = call.optional(2)
    if bias is not None:
        same_type(x, bias)
        y += widened(per_channel(bias, y.shape))
    return cast(y, x.dtype)


def kept_ranges(call: Call, axes: Sequence[SlidingAxis], padding: str) -> list[range]:
    """Returns the part of a transposed convolution's full result that the pads leave, along each axis."""
    extras = check_window_attribute("output_padding", call.integers("output_padding"), len(axes), least=0)
    given = call.integers("output_shape")
    wanted = given and check_window_attribute("output_shape", given, len(axes), least=1)
    kept = []
    for number, (axis, extra) in enumerate(zip(axes, extras, strict=True)):
        full = (axis.length - 1) * axis.stride + axis.span + extra
        if wanted or padding.startswith("SAME"):
            size = wanted[number] if wanted else minimum(full, axis.length * axis.stride)
            start = (maximum(0, full - size) + (0 if padding == "SAME_UPPER" else 1)) // 2
            kept.append(span(start, start + size))
        else:
            kept.append(span(axis.before, full - axis.after))
        if not (at_most(1, axis.length) and at_most(1, kept[-1].stop - kept[-1].start)):
            raise SkeletonError(f"the pads leave nothing of axis {number + 2}")
    return kept


def _phase_filters(filters: Tensor, groups: int, phases: Sequence[Phases]) -> Tensor:
    """Rearranges filters [C, M / groups, ...] to [M * phases, C / groups, ...], with the taps reversed."""
    inputs, outputs = filters.shape[:2]
    rank = len(phases)
    cut = reshape(filters, (groups, inputs // groups, *filters.shape[1:]))
    for number, phase in enumerate(phases, 3):
        cut = select(cut, number, phase.first_taps)
    taps = [phase.window.size for phase in phases]
    steps = [phase.period * step for phase, step in zip(phases, cut.strides[3:], strict=True)]
    cut = Tensor(cut.buffer, cut.dtype, (*cut.shape, *taps), (*cut.strides, *steps), cut.offset)
    for number in range(3 + rank, cut.rank):
        cut = flip(cut, number)
    arranged = transpose(cut, (0, *range(3, 3 + rank), 2, 1, *range(3 + rank, cut.rank)))
    count = groups * outputs * math.prod(len(phase.first_taps) for phase in phases)
    return reshape(arranged, (count, inputs // groups, *taps))
