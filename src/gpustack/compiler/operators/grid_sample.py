"""Lowers ONNX's GridSample operator, which samples images at coordinates that another tensor gives.

Each sample is a weighted sum of neighbouring elements, called taps. Shaders compute the taps' positions and
weights, pick those elements, and add them up.
"""

import math

from gpuspec.shaders import Pick, Shape
from gpuspec.sizes import maximum
from gpustack.compiler.assumptions import at_most, same_shape
from gpustack.compiler.call import Call
from gpustack.compiler.dtypes import FLOATS
from gpustack.compiler.ir import (
    BAD_INDEX,
    Value,
    accumulator,
    apply,
    cast,
    constant,
    index,
    main_op,
    stored,
    where,
)
from gpustack.compiler.operators.interpolation import RADII, apply_weights, clamp, filter_weight, within
from gpustack.compiler.operators.reduction import reduce
from gpustack.compiler.table import operator
from gpustack.compiler.views import broadcast, reshape, select
from gpustack.skeleton import SkeletonError

_SHARPNESS = -0.75  # the coefficient `a` of the cubic filter


@operator("GridSample")
def grid_sample(call: Call) -> Value:
    x = call.input(0, FLOATS, min_rank=3)
    grid = call.input(1, FLOATS)
    rank = x.rank - 2
    fits = grid.rank == x.rank and same_shape((grid.shape[0], grid.shape[-1]), (x.shape[0], rank))
    if not (fits and all(at_most(1, length) for length in x.shape[2:])):
        raise SkeletonError(f"a grid of shape {list(grid.shape)} cannot sample shape {list(x.shape)}")
    modes = ("linear", "nearest", "cubic") if call.opset >= 20 else ("bilinear", "nearest", "bicubic")
    mode = call.choice("mode", *modes).removeprefix("bi")
    padding = call.choice("padding_mode", "zeros", "border", "reflection")
    corners = call.flag("align_corners")

    batch, channels = x.shape[:2]
    sizes = grid.shape[1:-1]
    points = math.prod(sizes)
    taps = 2 * RADII[mode] if mode in RADII else 1
    dtype = accumulator(x.dtype)
    # The tables have the shape [N, *taps, points], with an axis of taps for each axis of the image.
    grid = reshape(grid, (batch, *[1] * rank, points, rank))
    offsets: Value = constant("int64", 0)
    weights: Value = constant(dtype, 1)
    for axis, length in enumerate(x.shape[2:]):
        unit = reshape(select(grid, grid.rank - 1, range(rank - 1 - axis, rank - axis)), grid.shape[:-1])
        shifted = cast(unit, dtype) + 1
        coordinates = shifted / 2 * (length - 1) if corners else (shifted * length - 1) / 2
        positions, own_weights = _neighbours(coordinates, mode, (taps, *[1] * (rank - axis)))
        if padding == "zeros":
            own_weights = where(within(positions, 0, length - 1), own_weights, 0)
        elif padding == "reflection":
            positions = _reflect(positions, 0, length - 1) if corners else _reflect(positions, -0.5, length)
        # The clamp before the cast handles huge values, and the one after it handles NaNs.
        offsets = offsets * length + clamp(cast(clamp(positions, 0, length), "int64"), 0, length - 1)
        weights *= own_weights

    count = taps**rank
    flat = reshape(offsets, (batch, 1, count * points))
    picked_shape = (batch, channels, count * points)
    indices = broadcast(flat, picked_shape)
    images = reshape(x, (batch, channels, math.prod(x.shape[2:])))
    picked = main_op(Pick(2), (images, indices, BAD_INDEX), x.dtype, picked_shape)
    weighted = apply_weights(cast(picked, dtype), reshape(weights, flat.shape))
    y = reduce("sum", reshape(weighted, (batch, channels, count, points)), (2,))
    return reshape(cast(y, x.dtype), (batch, channels, *sizes))


def _neighbours(coordinates: Value, mode: str, taps: Shape) -> tuple[Value, Value]:
    """Returns the positions and the weights of each coordinate's taps, along the first axis of `taps`."""
    if mode == "nearest":
        return stored(apply("round", coordinates)), constant(coordinates.dtype, 1, coordinates.shape)
    positions = stored(
        apply("floor", coordinates) + cast(index(taps, 0) - (RADII[mode] - 1), coordinates.dtype)
    )
    return positions, filter_weight(mode, positions - coordinates, _SHARPNESS)


def _reflect(x: Value, low: float, extent: int) -> Value:
    """Reflects positions at `low` and at `low + extent` until they lie between the two."""
    period = maximum(2 * extent, 1)  # With no extent, the only element is taken wherever this leads.
    return apply("abs", x - low - apply("round", (x - low) / period) * period) + low
