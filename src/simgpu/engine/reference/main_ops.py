"""The general kernels that may come before a shader's elementwise program."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from gpuspec.shaders import (
    Convolution,
    Gather,
    Geometry,
    MainOp,
    MatrixProduct,
    Pack,
    Pick,
    Reduction,
    Scan,
    Scatter,
    Shape,
    Sort,
    Window,
)
from simgpu.engine.reference import indexing, packing
from simgpu.engine.reference.elementwise import Array

_ALL = slice(None)
_COMBINERS: dict[str, np.ufunc] = {"sum": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum}
_MAX_LOOPED_TAPS = 64  # numpy reduces along a short axis more slowly than Python loops over it
_UNFOLD_BYTES = 8 << 20  # a convolution unfolds its image in bands of about this size


def run_head(main_op: MainOp, operands: Sequence[Array], shape: Shape) -> Array:
    match main_op:
        case Convolution():
            images, filters = _widened(operands[0]), _widened(operands[1])
            if main_op.packed:
                plain = (shape[1], images.shape[1] // main_op.groups, *main_op.geometry.size)
                filters = packing.unpack(filters, plain, main_op.groups, main_op.tile, main_op.keeps_taps)
            return _convolve(main_op, images, filters, shape)
        case MatrixProduct():
            a, b = _widened(operands[0]), _widened(operands[1])
            return _matrix_product(a, packing.unpack(b, (shape[-1], a.shape[-1])).T if main_op.packed else b)
        case Pack():
            return packing.pack(operands[0], main_op.groups, main_op.tile, main_op.keeps_taps)
        case Reduction():
            return _reduce(main_op, _widened(operands[0]))
        case Window():
            return _pool(main_op, _widened(operands[0]), shape)
        case Gather():
            return indexing.gather(main_op.axis, *operands)
        case Pick():
            return indexing.pick(main_op.axis, *operands)
        case Scatter():
            return indexing.scatter(_COMBINERS.get(main_op.op), main_op.axis, *operands)
        case Scan():
            data = _widened(operands[0])
            return np.asarray(_COMBINERS[main_op.op].accumulate(data, main_op.axis, data.dtype))
        case Sort():
            return indexing.sort(operands[0], main_op.axis, main_op.descending, shape[main_op.axis])


def _widened(array: Array) -> Array:
    """Half-precision sums are kept in single precision."""
    return array.astype(np.float32) if array.dtype == np.float16 else array


def _neutral(op: str, dtype: np.dtype[Any]) -> float:
    if op in ("sum", "prod") or dtype.kind == "b":
        return op in ("prod", "min")
    if dtype.kind == "f":
        return -np.inf if op == "max" else np.inf
    return int(np.iinfo(dtype).min if op == "max" else np.iinfo(dtype).max)


def _reduce(main_op: Reduction, data: Array) -> Array:
    if main_op.op in ("argmax", "argmin"):
        (axis,) = main_op.axes
        return np.asarray((np.argmax if main_op.op == "argmax" else np.argmin)(data, axis, keepdims=True))
    neutral = _neutral(main_op.op, data.dtype)
    return np.asarray(
        _COMBINERS[main_op.op].reduce(data, main_op.axes, data.dtype, keepdims=True, initial=neutral)
    )


def _matrix_product(a: Array, b: Array) -> Array:
    if b.ndim == 2 and a.ndim > 2:  # one large product is faster than a batch of small ones
        rows = a.reshape(math.prod(a.shape[:-1]), a.shape[-1])
        return np.asarray(rows @ b).reshape(*a.shape[:-1], b.shape[-1])
    return np.asarray(a @ b)


def _spans(geometry: Geometry) -> list[int]:
    return [(size - 1) * step + 1 for size, step in zip(geometry.size, geometry.dilations, strict=True)]


def _padded(images: Array, geometry: Geometry, positions: Shape, padding: float) -> Array:
    padded_shape, inside = list(images.shape[:2]), [_ALL, _ALL]
    for length, before, count, stride, span in zip(
        images.shape[2:], geometry.pads_before, positions, geometry.strides, _spans(geometry), strict=True
    ):
        padded_shape.append(max(before + length, (count - 1) * stride + span))
        inside.append(slice(before, before + length))
    if tuple(padded_shape) == images.shape:
        return images
    padded = np.full(padded_shape, padding, images.dtype)
    padded[tuple(inside)] = images
    return padded


def _windows(images: Array, geometry: Geometry, positions: Shape) -> Array:
    """A view [N, C, *positions, *window] of the images, padded with zeros."""
    padded = _padded(images, geometry, positions, 0)
    every = sliding_window_view(padded, _spans(geometry), axis=tuple(range(2, images.ndim)))
    starts = [
        slice(0, count * stride, stride) for count, stride in zip(positions, geometry.strides, strict=True)
    ]
    taps = [slice(None, None, step) for step in geometry.dilations]
    return np.asarray(every[(_ALL, _ALL, *starts, *taps)])


def _pool(main_op: Window, images: Array, shape: Shape) -> Array:
    """One axis after another, so that a window costs the sum of its sides and not their product."""
    combine, neutral, geometry = _COMBINERS[main_op.op], _neutral(main_op.op, images.dtype), main_op.geometry
    result = _padded(images, geometry, shape[2:], neutral)
    steps = zip(shape[2:], geometry.size, geometry.strides, geometry.dilations, strict=True)
    for axis, (count, size, stride, dilation) in enumerate(steps, 2):
        every = sliding_window_view(result, (size - 1) * dilation + 1, axis)
        taps = every[(*[_ALL] * axis, slice(0, count * stride, stride))][..., ::dilation]
        if size > _MAX_LOOPED_TAPS:
            result = combine.reduce(taps, -1, images.dtype)
            continue
        result = taps[..., 0]
        for tap in range(1, size):
            result = combine(result, taps[..., tap], out=result if tap > 1 else None)
    return result


def _convolve(main_op: Convolution, images: Array, filters: Array, shape: Shape) -> Array:
    rank = images.ndim - 2
    windows = _windows(images, main_op.geometry, shape[2:])
    # [N, C, *window, *positions]: a band of it, copied, is the right-hand side of a matrix product.
    unfolded = windows.transpose(0, 1, *range(2 + rank, 2 + 2 * rank), *range(2, 2 + rank))
    depth = math.prod(filters.shape[1:])
    matrices = filters.reshape(main_op.groups, shape[1] // main_op.groups, depth)
    row = math.prod(shape[3:])
    result = np.empty((shape[0], *matrices.shape[:2], shape[2] * row), images.dtype)
    band = max(1, _UNFOLD_BYTES // max(1, main_op.groups * depth * row * images.itemsize))
    for image in range(shape[0]):
        for first in range(0, shape[2], band):
            last = min(first + band, shape[2])
            columns = unfolded[image][(*[_ALL] * (rank + 1), slice(first, last))]
            columns = columns.reshape(main_op.groups, depth, (last - first) * row)
            np.matmul(matrices, columns, out=result[image, :, :, first * row : last * row])
    return result.reshape(shape)
