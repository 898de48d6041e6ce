"""Where a transposed convolution puts its results.

Along an axis, tap k of element i lands at i * stride + k * dilation. Taps that land on the same places,
modulo the stride, form a *phase*, and each phase is an ordinary convolution. Phases differ in their number of
taps by at most one. Those that differ are computed apart, because a filler tap of zero would turn an infinity
into a NaN in a result that does not depend on it.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gpuspec.shaders import Shape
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
from gpustack.compiler.views import select


class Phases(NamedTuple):
    """Those along one axis that have equally many taps.

    Position t of the phase whose first tap is k lands at t * stride + k * dilation.
    """

    first_taps: range
    period: int  # between the taps of one phase
    positions: range  # those that the pads do not remove from every phase
    window: SlidingAxis  # of the convolution that gives those positions, with each phase's taps backward


def phase_sets(axes: Sequence[SlidingAxis], kept: Sequence[range]) -> Iterator[tuple[Phases, ...]]:
    """Each set can be computed at once. `kept` is the part of the full result that is wanted."""
    return itertools.product(*map(_phases, axes, kept))


def _phases(axis: SlidingAxis, kept: range) -> Iterator[Phases]:
    common = math.gcd(axis.stride, axis.dilation)
    period, dilation = axis.stride // common, axis.dilation // common
    fewest, fuller = divmod(axis.size, period)
    for first_taps, taps in ((range(fuller), fewest + 1), (range(fuller, period), fewest)):
        if not (first_taps and taps):
            continue
        padding = (taps - 1) * dilation
        start = max(0, -((first_taps[-1] * axis.dilation - kept.start) // axis.stride))
        stop = min(axis.length + padding, (kept[-1] - first_taps[0] * axis.dilation) // axis.stride + 1)
        if start < stop:
            window = SlidingAxis(axis.length, taps, 1, dilation, padding - start, 0)
            yield Phases(first_taps, period, range(start, stop), window)


def interleave(
    parts: Sequence[tuple[Sequence[Phases], Value]],
    dtype: str,
    leading: Shape,
    axes: Sequence[SlidingAxis],
    kept: Sequence[range],
) -> Tensor:
    """Joins parts [N, groups, C / groups, *phases, *positions] into images. `leading` is (N, C)."""
    places = [list(map(_places, phases, axes)) for phases, _ in parts]
    extents = [
        range(min(each.start for each in along), max(each.stop for each in along))
        for along in zip(kept, *places, strict=True)
    ]
    shape = (*leading, *map(len, extents))
    strides = channels_last_strides(shape) if dtype == "float32" else dense_strides(shape)
    image_step, channel_step, *steps = strides
    phase_steps = [axis.dilation * step for axis, step in zip(axes, steps, strict=True)]
    position_steps = [axis.stride * step for axis, step in zip(axes, steps, strict=True)]

    kernels = [Kernel(constant(dtype, 0, shape), strides)] if any(map(_has_gaps, axes, kept)) else []
    for (_, part), own in zip(parts, places, strict=True):
        offset = sum(
            (it.start - whole.start) * step for it, whole, step in zip(own, extents, steps, strict=True)
        )
        written = (image_step, part.shape[2] * channel_step, channel_step, *phase_steps, *position_steps)
        kernels.append(Kernel(part, written, offset))
    images = assemble(dtype, shape, kernels, strides)
    for number, (wanted, whole) in enumerate(zip(kept, extents, strict=True), 2):
        images = select(images, number, range(wanted.start - whole.start, wanted.stop - whole.start))
    return images


def _places(phases: Phases, axis: SlidingAxis) -> range:
    """From the first place in the full result that the phases reach to the last."""
    first, last = (
        phases.positions[end] * axis.stride + phases.first_taps[end] * axis.dilation for end in (0, -1)
    )
    return range(first, last + 1)


def _has_gaps(axis: SlidingAxis, kept: range) -> bool:
    """Whether some wanted place may belong to no phase, and so is zero."""
    dense = axis.stride == 1 or (axis.dilation == 1 and axis.size >= axis.stride)
    return not dense or kept.stop > (axis.length - 1) * axis.stride + axis.span
