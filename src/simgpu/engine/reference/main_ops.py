"""The numpy engine's main ops: the convolution, product, reduction or other kernel that starts a shader.

`gpuspec.shaders` defines each op's operands. Images are [N, C, *spatial axes]. A window stops at *positions*,
and its elements are *taps*. `shape` is always that of the result.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from gpuspec.shaders import (
    AlignRegions,
    Attention,
    BlockLookup,
    BlockProduct,
    Convolution,
    Gather,
    Geometry,
    IntegerProduct,
    MainOp,
    MatrixProduct,
    Pack,
    Pick,
    Random,
    Recurrence,
    Reduction,
    Sample,
    Scan,
    Scatter,
    Shape,
    Sort,
    SuppressBoxes,
    TransposedBlockProduct,
    UpdateTable,
    Window,
)
from simgpu.engine.reference import (
    attention,
    blocks,
    detection,
    indexing,
    integers,
    packing,
    recurrence,
    sampling,
)
from simgpu.engine.reference.dtypes import computable
from simgpu.engine.reference.elementwise import Array

_ALL = slice(None)
_COMBINERS: dict[str, np.ufunc] = {"sum": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum}
_MAX_LOOPED_TAPS = 64  # numpy reduces along a short axis more slowly than Python loops over it
_UNFOLD_BYTES = 8 << 20  # a convolution unfolds its image in bands of about this size


def run_main_op(main_op: MainOp, operands: Sequence[Array], shape: Shape) -> Array:
    """Returns the main op's result, on which the shader's epilogue then runs."""
    match main_op:
        case Convolution():
            images, filters = _widened(operands[0]), _widened(operands[1])
            if main_op.packed:
                unpacked_shape = (shape[1], images.shape[1] // main_op.groups, *main_op.geometry.size)
                filters = packing.unpack(
                    filters, unpacked_shape, main_op.groups, main_op.tile, main_op.keeps_taps
                )
            return _convolve(main_op, images, filters, shape)
        case MatrixProduct():
            a, b = _widened(operands[0]), _widened(operands[1])
            if main_op.packed:
                b = packing.unpack(b, (shape[-1], a.shape[-1])).T
            return _matrix_product(a, b)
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
            return indexing.sort(
                computable(operands[0]), main_op.axis, main_op.descending, shape[main_op.axis]
            )
        case Random():
            return _random(main_op, operands[0], shape)
        case SuppressBoxes():
            return detection.suppress_boxes(main_op.centred, *operands, count=shape[-1])
        case AlignRegions():
            return detection.align_regions(main_op, *operands, shape=shape)
        case Recurrence():
            return recurrence.run_recurrence(main_op, *operands, shape=shape)
        case IntegerProduct():
            return integers.product(main_op, *operands, shape=shape)
        case BlockProduct():
            return blocks.product(main_op, *operands, shape=shape)
        case TransposedBlockProduct():
            return blocks.transposed_product(main_op, *operands, shape=shape)
        case BlockLookup():
            return blocks.look_up(main_op, *operands, shape=shape)
        case Attention():
            return attention.attend(main_op.scale, *operands)
        case Sample():
            return sampling.sample(*operands)
        case UpdateTable():
            raise ValueError("a job without a size table cannot update it")


def _random(main_op: Random, seed_and_run: Array, shape: Shape) -> Array:
    seed, run = seed_and_run.tolist()
    entropy = (seed if main_op.seed is None else main_op.seed, run, main_op.stream)
    generator = np.random.Generator(np.random.Philox([number % (1 << 64) for number in entropy]))
    return generator.standard_normal(shape) if main_op.normal else generator.random(shape)


def _widened(array: Array) -> Array:
    """Converts floats of 16 bits to float32, in which their sums are kept. Other types stay as they are."""
    return array.astype(np.float32) if array.dtype == np.float16 else computable(array)


def _identity(op: str, dtype: np.dtype[Any]) -> float:
    """Returns the value that leaves the result of this kind of reduction unchanged."""
    if op in ("sum", "prod") or dtype.kind == "b":
        return op in ("prod", "min")  # True serves as 1 and False as 0, in any dtype
    if dtype.kind == "f":
        return -np.inf if op == "max" else np.inf
    return int(np.iinfo(dtype).min if op == "max" else np.iinfo(dtype).max)


def _reduce(main_op: Reduction, data: Array) -> Array:
    if main_op.op in ("argmax", "argmin"):
        (axis,) = main_op.axes
        return np.asarray((np.argmax if main_op.op == "argmax" else np.argmin)(data, axis, keepdims=True))
    identity = _identity(main_op.op, data.dtype)
    return np.asarray(
        _COMBINERS[main_op.op].reduce(data, main_op.axes, data.dtype, keepdims=True, initial=identity)
    )


def _matrix_product(a: Array, b: Array) -> Array:
    if b.ndim == 2 and a.ndim > 2:  # one large product is faster than a batch of small ones
        rows = a.reshape(math.prod(a.shape[:-1]), a.shape[-1])
        return np.asarray(rows @ b).reshape(*a.shape[:-1], b.shape[-1])
    return np.asarray(a @ b)


def _padded(images: Array, geometry: Geometry, positions: Shape, padding: float) -> Array:
    """Returns the images with enough padding for every window."""
    padded_shape = list(images.shape[:2])
    inside = [_ALL, _ALL]
    for length, before, count, stride, span in zip(
        images.shape[2:], geometry.pads_before, positions, geometry.strides, geometry.spans, strict=True
    ):
        padded_shape.append(max(before + length, (count - 1) * stride + span))
        inside.append(slice(before, before + length))
    if tuple(padded_shape) == images.shape:
        return images
    padded = np.full(padded_shape, padding, images.dtype)
    padded[tuple(inside)] = images
    return padded


def _windows(images: Array, geometry: Geometry, positions: Shape) -> Array:
    """Returns a view [N, C, *positions, *window] of the images, padded with zeros."""
    padded = _padded(images, geometry, positions, 0)
    all_windows = sliding_window_view(padded, geometry.spans, axis=tuple(range(2, images.ndim)))
    starts = [
        slice(0, count * stride, stride) for count, stride in zip(positions, geometry.strides, strict=True)
    ]
    taps = [slice(None, None, step) for step in geometry.dilations]
    return np.asarray(all_windows[(_ALL, _ALL, *starts, *taps)])


def _pool(main_op: Window, images: Array, shape: Shape) -> Array:
    """Pools one axis after another, so that a window costs the sum of its sides and not their product."""
    combine = _COMBINERS[main_op.op]
    identity = _identity(main_op.op, images.dtype)
    geometry = main_op.geometry
    result = _padded(images, geometry, shape[2:], identity)
    steps = zip(shape[2:], geometry.size, geometry.strides, geometry.dilations, strict=True)
    for axis, (count, size, stride, dilation) in enumerate(steps, 2):
        all_windows = sliding_window_view(result, (size - 1) * dilation + 1, axis)
        taps = all_windows[(*[_ALL] * axis, slice(0, count * stride, stride))][..., ::dilation]
        if size > _MAX_LOOPED_TAPS:
            result = combine.reduce(taps, -1, images.dtype)
            continue
        result = taps[..., 0]
        for tap in range(1, size):
            result = combine(result, taps[..., tap], out=result if tap > 1 else None)
    return result


def _convolve(main_op: Convolution, images: Array, filters: Array, shape: Shape) -> Array:
    """Convolves by unfolding bands of windows into matrices (im2col), which the filters multiply."""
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
