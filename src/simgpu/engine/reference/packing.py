"""Packs filters, and recovers them. The reference computes only with plain ones."""

import numpy as np

from gpuspec.filter_packing import (
    FILTER_TRANSFORMS,
    HUGE_WEIGHT,
    ORDINARY_WEIGHT,
    OUTLIER_RATIO,
    PANEL,
    packed_shape,
)
from gpuspec.shaders import Shape
from simgpu.engine.reference.elementwise import Array


def pack(filters: Array, groups: int, tile: int, keeps_taps: bool = False) -> Array:
    _, panels, *taps, channels, _ = packed_shape(filters.shape, groups, tile, keeps_taps)
    if keeps_taps:
        transformed = _transformed(np.array(FILTER_TRANSFORMS[tile]), filters)
        transformed[_has_outlier(filters), :1, 0, 0] = np.nan
        flat = transformed.reshape(len(filters), channels, (tile + 2) ** 2)
        filters = np.concatenate([flat, filters.reshape(len(filters), channels, 9)], -1)
    elif tile:
        filters = _transformed(np.array(FILTER_TRANSFORMS[tile]), filters)
    each = len(filters) // groups
    filled = np.zeros((groups, panels * PANEL, channels, *taps), filters.dtype)
    filled[:, :each] = filters.reshape(groups, each, channels, *taps)
    return np.moveaxis(filled.reshape(groups, panels, PANEL, channels, *taps), (2, 3), (-1, -2))


def unpack(packed: Array, shape: Shape, groups: int = 1, tile: int = 0, keeps_taps: bool = False) -> Array:
    if packed.shape != packed_shape(shape, groups, tile, keeps_taps):
        raise ValueError("the packed filters have another shape")
    filters = np.moveaxis(packed, (-1, -2), (2, 3))
    if keeps_taps:
        filters = filters[..., -9:]
    elif tile:
        filters = _transformed(np.linalg.pinv(FILTER_TRANSFORMS[tile]), filters)
    filled = filters.reshape(groups, packed.shape[1] * PANEL, *shape[1:])
    return filled[:, : shape[0] // groups].reshape(shape)


def _has_outlier(filters: Array) -> Array:
    sizes, axes = np.abs(filters.astype(np.float32, copy=False)), (1, 2, 3)
    peaks = sizes.max(axes, initial=0)
    dwarfed = (sizes > 0) & (sizes * OUTLIER_RATIO < peaks[:, None, None, None])
    uneven = 2 * dwarfed.sum(axes) > (sizes > 0).sum(axes)
    return np.asarray(~(peaks <= HUGE_WEIGHT) | ((peaks > ORDINARY_WEIGHT) & uneven))


def _transformed(matrix: Array, squares: Array) -> Array:
    """`matrix @ square @ matrix.T`, as one large product."""
    both = np.kron(matrix, matrix).astype(squares.dtype)
    flat = squares.reshape(-1, both.shape[1]) @ both.T
    return np.asarray(flat).reshape(*squares.shape[:-2], len(matrix), len(matrix))
