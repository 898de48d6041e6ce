"""The kernels whose addresses depend on data. A bad index is clamped and flagged, and never followed."""

import numpy as np

from simgpu.engine.reference.elementwise import Array


def gather(axis: int, data: Array, indices: Array, flag: Array) -> Array:
    return np.asarray(np.take(data, _clamped(indices, data.shape[axis], flag), axis))


def pick(axis: int, data: Array, indices: Array, flag: Array) -> Array:
    return np.asarray(data[_coordinates(axis, data, indices, flag)])


def scatter(
    combine: np.ufunc | None, axis: int, data: Array, indices: Array, flag: Array, updates: Array
) -> Array:
    """Updates apply in C order, so of several that replace one element, the last stays."""
    result = data.flatten()
    coordinates = _coordinates(axis, data, indices, flag)
    positions = np.ravel_multi_index(coordinates, data.shape).ravel()
    if combine:
        combine.at(result, positions, updates.ravel())
    else:
        result[positions] = updates.ravel()
    return result.reshape(data.shape)


def sort(data: Array, axis: int, descending: bool, count: int) -> Array:
    if descending:  # negating would break unsigned values, and reversing the result would reverse ties
        order = data.shape[axis] - 1 - np.flip(np.argsort(np.flip(data, axis), axis, kind="stable"), axis)
    else:
        order = np.argsort(data, axis, kind="stable")
    return np.asarray(np.take(order, np.arange(count), axis))


def _coordinates(axis: int, data: Array, indices: Array, flag: Array) -> tuple[Array, ...]:
    coordinates: list[Array] = list(np.indices(indices.shape, sparse=True))
    coordinates[axis] = _clamped(indices, data.shape[axis], flag)
    return tuple(coordinates)


def _clamped(indices: Array, size: int, flag: Array) -> Array:
    """A negative index counts from the end."""
    indices = indices.astype(np.int64)
    indices = np.where(indices < 0, indices + size, indices)
    if ((indices < 0) | (indices >= size)).any():
        flag[...] = 1
        return np.asarray(np.clip(indices, 0, size - 1))
    return indices
