"""Splits a transposed convolution into ordinary convolutions, and interleaves their results.

`convolution` uses this to lower ConvTranspose and Col2Im. A tap is one position of a filter. Along an axis,
tap k of element i lands at i * stride + k * dilation. Taps that land on the same places, modulo the stride,
form a *phase*, and each phase is an ordinary convolution.

Phases differ in their number of taps by at most one. Those that differ are computed apart, because a filler
tap of zero would turn an infinity into a NaN in a result that does not depend on it.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from functools import reduce
from typing import NamedTuple

from gpuspec.shaders import Shape
from gpuspec.sizes import maximum, minimum, upper
from gpustack.compiler.ir import (
    Kernel,
    Tensor,
    Value,
    assemble,
    channels_last_strides,
    constant,
    dense_strides,
)
from gpustack.compiler.operators.sliding_window import SlidingAxis
from gpustack.compiler.spans import length_of, span
from gpustack.compiler.views import select


class Phases(NamedTuple):
    """The phases along one axis that have equally many taps.

    Position t of the phase whose first tap is k lands at t * stride + k * dilation.
    """

    first_taps: range
    period: int  # between the taps of one phase
    positions: range  # those that the pads do not remove from every phase
    window: SlidingAxis  # of the convolution that gives those positions, with each phase's taps backward


def phase_sets(axes: Sequence[SlidingAxis], kept: Sequence[range]) -> Iterator[tuple[Phases, ...]]:
    """Yields each combination of one `Phases` per axis, which a single convolution can compute.

    `kept` is the wanted part of the full result, along each axis.
    """
    return itertools.product(*map(_axis_phases, axes, kept))


def _axis_phases(axis: SlidingAxis, kept: range) -> Iterator[Phases]:
    common = math.gcd(axis.stride, axis.dilation)
    period = axis.stride // common
    dilation = axis.dilation // common
    fewest, fuller = divmod(axis.size, period)
    for first_taps, taps in ((range(fuller), fewest + 1), (range(fuller, period), fewest)):
        if not (first_taps and taps):
            continue
        padding = (taps - 1) * dilation
        start = maximum(0, -((first_taps[-1] * axis.dilation - kept.start) // axis.stride))
        stop = minimum(
            axis.length + padding, (kept.stop - 1 - first_taps[0] * axis.dilation) // axis.stride + 1
        )
        if upper(stop - start) > 0:
            window = SlidingAxis(axis.length, taps, 1, dilation, padding - start, 0)
            yield Phases(first_taps, period, span(start, stop), window)


def interleave(
    parts: Sequence[tuple[Sequence[Phases], Value]],
    dtype: str,
    leading: Shape,
    axes: Sequence[SlidingAxis],
    kept: Sequence[range],
) -> Tensor:
    """Joins parts [N, groups, C / groups, *phases, *positions] into images. `leading` is (N, C)."""
    places = [list(map(_reached_range, phases, axes)) for phases, _ in parts]
    extents = [
        span(reduce(minimum, (part.start for part in along)), reduce(maximum, (part.stop for part in along)))
        for along in zip(kept, *places, strict=True)
    ]
    shape = (*leading, *map(length_of, extents))
    strides = channels_last_strides(shape) if dtype == "float32" else dense_strides(shape)
    image_step, channel_step, *steps = strides
    phase_steps = [axis.dilation * step for axis, step in zip(axes, steps, strict=True)]
    position_steps = [axis.stride * step for axis, step in zip(axes, steps, strict=True)]

    kernels = [Kernel(constant(dtype, 0, shape), strides)] if any(map(_has_gaps, axes, kept)) else []
    for (_, part), own in zip(parts, places, strict=True):
        offset = sum(
            (reached.start - whole.start) * step
            for reached, whole, step in zip(own, extents, steps, strict=True)
        )
        written = (image_step, part.shape[2] * channel_step, channel_step, *phase_steps, *position_steps)
        kernels.append(Kernel(part, written, offset))
    images = assemble(dtype, shape, kernels, strides)
    for number, (wanted, whole) in enumerate(zip(kept, extents, strict=True), 2):
        images = select(images, number, span(wanted.start - whole.start, wanted.stop - whole.start))
    return images


def _reached_range(phases: Phases, axis: SlidingAxis) -> range:
    """Returns the range from the first to the last place in the full result that the phases reach."""
    first = phases.positions[0] * axis.stride + phases.first_taps[0] * axis.dilation
    last = (phases.positions.stop - 1) * axis.stride + phases.first_taps[-1] * axis.dilation
    return span(first, last + 1)


def _has_gaps(axis: SlidingAxis, kept: range) -> bool:
    """Returns whether some wanted place may belong to no phase, and so must be filled with zero."""
    dense = axis.stride == 1 or (axis.dilation == 1 and axis.size >= axis.stride)
    return not dense or upper(kept.stop - (axis.length - 1) * axis.stride - axis.span) > 0
