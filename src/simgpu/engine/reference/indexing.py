"""The numpy engine's main ops that work with indices: gather, pick, scatter and sort.

Indices are data, and data must never cause a fault. So an index that is out of range is clamped, and the
job's `flag` is set to 1, which the TEE checks after the run.
"""

import numpy as np

from simgpu.engine.reference.elementwise import Array


def gather(axis: int, data: Array, indices: Array, flag: Array) -> Array:
    """Returns the slices of `data` along the axis that the indices name, as ONNX's Gather does."""
    return np.asarray(np.take(data, clamped(indices, data.shape[axis], flag), axis))


def pick(axis: int, data: Array, indices: Array, flag: Array) -> Array:
    """Returns one element of `data` for each index, as ONNX's GatherElements does."""
    return np.asarray(data[_coordinates(axis, data, indices, flag)])


def scatter(
    combine: np.ufunc | None, axis: int, data: Array, indices: Array, flag: Array, updates: Array
) -> Array:
    """Returns a copy of `data` with the updates combined into it, as ONNX's ScatterElements does.

    Without `combine` they replace its elements. They apply in C order, so the last of several for one element
    stays.
    """
    result = data.flatten()
    coordinates = _coordinates(axis, data, indices, flag)
    positions = np.ravel_multi_index(coordinates, data.shape).ravel()
    if combine:
        combine.at(result, positions, updates.ravel())
    else:
        result[positions] = updates.ravel()
    return result.reshape(data.shape)


def sort(data: Array, axis: int, descending: bool, count: int) -> Array:
    """Returns the positions of the first `count` elements in sorted order. Ties keep their order."""
    if descending:  # negating would break unsigned values, and reversing the result would reverse ties
        order = data.shape[axis] - 1 - np.flip(np.argsort(np.flip(data, axis), axis, kind="stable"), axis)
    else:
        order = np.argsort(data, axis, kind="stable")
    return np.asarray(np.take(order, np.arange(count), axis))


def _coordinates(axis: int, data: Array, indices: Array, flag: Array) -> tuple[Array, ...]:
    """Returns each index's own coordinates, with the one along the axis replaced by its value."""
    coordinates: list[Array] = list(np.indices(indices.shape, sparse=True))
    coordinates[axis] = clamped(indices, data.shape[axis], flag)
    return tuple(coordinates)


def clamped(indices: Array, size: int, flag: Array) -> Array:
    """Returns the indices within range, and flags any that was not. A negative one counts from the end."""
    indices = indices.astype(np.int64)
    indices = np.where(indices < 0, indices + size, indices)
    if ((indices < 0) | (indices >= size)).any():
        flag[...] = 1
        return np.asarray(np.clip(indices, 0, size - 1))
    return indices
