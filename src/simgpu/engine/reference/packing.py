"""The numpy engine's `Pack` main op, which lays filters out in panels, and its inverse.

`gpuspec.filter_packing` defines the layout, which suits the cpu engine. The numpy engine gains nothing from
it, so it unpacks filters before it computes with them.
"""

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
    """Returns filters [M, C, *window] in panels. A `tile` first applies Winograd's transform to them."""
    _, panels, *taps, channels, _ = packed_shape(filters.shape, groups, tile, keeps_taps)
    if keeps_taps:
        transformed = _transformed(np.array(FILTER_TRANSFORMS[tile]), filters)
        transformed[_has_outlier(filters), :1, 0, 0] = np.nan
        flat = transformed.reshape(len(filters), channels, (tile + 2) ** 2)
        filters = np.concatenate([flat, filters.reshape(len(filters), channels, 9)], -1)
    elif tile:
        filters = _transformed(np.array(FILTER_TRANSFORMS[tile]), filters)
    per_group = len(filters) // groups
    filled = np.zeros((groups, panels * PANEL, channels, *taps), filters.dtype)
    filled[:, :per_group] = filters.reshape(groups, per_group, channels, *taps)
    return np.moveaxis(filled.reshape(groups, panels, PANEL, channels, *taps), (2, 3), (-1, -2))


def unpack(packed: Array, shape: Shape, groups: int = 1, tile: int = 0, keeps_taps: bool = False) -> Array:
    """Returns the filters of this `shape` that were packed with these settings."""
    if packed.shape != packed_shape(shape, groups, tile, keeps_taps):
        raise ValueError(f"an array of shape {packed.shape} is not a packing of filters of shape {shape}")
    filters = np.moveaxis(packed, (-1, -2), (2, 3))
    if keeps_taps:
        filters = filters[..., -9:]
    elif tile:
        filters = _transformed(np.linalg.pinv(FILTER_TRANSFORMS[tile]), filters)
    filled = filters.reshape(groups, packed.shape[1] * PANEL, *shape[1:])
    return filled[:, : shape[0] // groups].reshape(shape)


def _has_outlier(filters: Array) -> Array:
    """Returns whether each filter has a weight so large that Winograd's transform would erase the others."""
    magnitudes = np.abs(filters.astype(np.float32, copy=False))
    axes = (1, 2, 3)
    peaks = magnitudes.max(axes, initial=0)
    far_smaller = (magnitudes > 0) & (magnitudes * OUTLIER_RATIO < peaks[:, None, None, None])
    uneven = 2 * far_smaller.sum(axes) > (magnitudes > 0).sum(axes)
    return np.asarray(~(peaks <= HUGE_WEIGHT) | ((peaks > ORDINARY_WEIGHT) & uneven))


def _transformed(matrix: Array, squares: Array) -> Array:
    """Returns `matrix @ square @ matrix.T` for every square, computed as one large product."""
    both = np.kron(matrix, matrix).astype(squares.dtype)
    flat = squares.reshape(-1, both.shape[1]) @ both.T
    return np.asarray(flat).reshape(*squares.shape[:-2], len(matrix), len(matrix))
