"""Packs filters, and recovers them. The reference computes only with plain ones."""

import numpy as np

from gpuspec.packing import FILTER_TRANSFORMS, PANEL, packed_shape
from gpuspec.shaders import Shape
from simgpu.engine.reference.elementwise import Array


def pack(filters: Array, groups: int, tile: int) -> Array:
    _, panels, *taps, channels, _ = packed_shape(filters.shape, groups, tile)
    if tile:
        filters = _transformed(np.array(FILTER_TRANSFORMS[tile]), filters)
    each = len(filters) // groups
    filled = np.zeros((groups, panels * PANEL, channels, *taps), filters.dtype)
    filled[:, :each] = filters.reshape(groups, each, channels, *taps)
    return np.moveaxis(filled.reshape(groups, panels, PANEL, channels, *taps), (2, 3), (-1, -2))


def unpack(packed: Array, shape: Shape, groups: int = 1, tile: int = 0) -> Array:
    if packed.shape != packed_shape(shape, groups, tile):
        raise ValueError("the packed filters have another shape")
    filters = np.moveaxis(packed, (-1, -2), (2, 3))
    if tile:
        filters = _transformed(np.linalg.pinv(FILTER_TRANSFORMS[tile]), filters)
    filled = filters.reshape(groups, packed.shape[1] * PANEL, *shape[1:])
    return filled[:, : shape[0] // groups].reshape(shape)


def _transformed(matrix: Array, squares: Array) -> Array:
    """`matrix @ square @ matrix.T`, as one large product."""
    both = np.kron(matrix, matrix).astype(squares.dtype)
    flat = squares.reshape(-1, both.shape[1]) @ both.T
    return np.asarray(flat).reshape(*squares.shape[:-2], len(matrix), len(matrix))
