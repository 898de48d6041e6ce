"""The cuda engine's main ops: the convolution, product, reduction or other kernel that starts a shader.

This module picks the PyTorch code for each op, and holds the reductions, pools and scans. The others have
modules of their own. `shape` is always that of the result.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from gpuspec import shaders
from gpuspec.shaders import Shape
from simgpu.engine.cuda import (
    attention,
    blocks,
    indexing,
    integers,
    products,
    recurrence,
    sampling,
    sliding_windows,
)
from simgpu.engine.cuda.card import Card
from simgpu.engine.cuda.values import SIGN, CudaValue, from_ordered, ordered, require, widened, wrapped


def run_main_op(
    main_op: shaders.MainOp, operands: Sequence[CudaValue], shape: Shape, card: Card, filters: Tensor | None
) -> tuple[CudaValue, Tensor | None]:
    """Returns the main op's result and, for an op with indices, a tensor that is true if one was clamped.

    `filters` are the op's filters if the caller has them unpacked already.
    """
    match main_op:
        case shaders.Random() | shaders.SuppressBoxes() | shaders.AlignRegions() | shaders.UpdateTable():
            raise ValueError("only the numpy engine has this main op")
        case shaders.Gather() | shaders.Pick() | shaders.Scatter():
            data, indices, _, *updates = operands
            return indexing.run_indexing_op(main_op, data, indices, *updates)
        case shaders.BlockLookup():
            codes, indices, _, *settings = operands
            return blocks.look_up(main_op, codes, indices, *settings, shape=shape)
        case shaders.Convolution() | shaders.MatrixProduct():
            return _multiply(main_op, operands, shape, card, filters), None
        case shaders.IntegerProduct():
            return integers.byte_product(main_op, *operands, shape=shape), None
        case shaders.BlockProduct():
            return blocks.product(main_op, *operands, shape=shape), None
        case shaders.TransposedBlockProduct():
            return blocks.transposed_product(main_op, *operands, shape=shape), None
        case shaders.Recurrence():
            return recurrence.run_recurrence(main_op, *operands, shape=shape), None
        case shaders.Attention():
            return attention.attend(main_op.scale, *operands), None
        case shaders.Sample():
            return sampling.sample(*operands), None
    (data,) = operands
    match main_op:
        case shaders.Pack():
            return products.pack(main_op, data, card), None
        case shaders.Reduction():
            return _reduce(main_op, widened(data)), None
        case shaders.Window():
            return _pool(main_op, widened(data), shape), None
        case shaders.Scan():
            return _scan(main_op, widened(data)), None
        case shaders.Sort():
            return indexing.sort(main_op, data, shape[main_op.axis]), None


def _multiply(
    main_op: shaders.Convolution | shaders.MatrixProduct,
    operands: Sequence[CudaValue],
    shape: Shape,
    card: Card,
    filters: Tensor | None,
) -> CudaValue:
    first, second = operands
    first = widened(first)
    require(first.dtype == ("float32" if second.dtype in shaders.NARROW_FLOATS else second.dtype))
    if isinstance(main_op, shaders.MatrixProduct) and not main_op.packed:
        return products.matrix_product(first, widened(second).tensor)
    if filters is None:
        filters = products.unpack_filters(main_op, tuple(first.tensor.shape), second, shape, card)
    if isinstance(main_op, shaders.MatrixProduct):
        return products.matrix_product(first, filters.T)
    sliding_windows.check_geometry(first.tensor, main_op.geometry, shape)
    return products.convolve(main_op, first, filters, shape)


def _reduce(main_op: shaders.Reduction, data: CudaValue) -> CudaValue:
    tensor = data.tensor
    axes = [range(tensor.ndim)[axis] for axis in main_op.axes]
    if main_op.op in ("argmax", "argmin"):
        (axis,) = axes
        return CudaValue(getattr(ordered(data), main_op.op)(axis, keepdim=True), "int64")
    if not axes:  # PyTorch would take an empty list to mean every axis
        return data
    if main_op.op in ("max", "min"):
        keys = ordered(data)
        if not tensor.numel():
            shape = [1 if axis in axes else size for axis, size in enumerate(tensor.shape)]
            return from_ordered(keys.new_full(shape, _identity(main_op.op, data.dtype)), data.dtype)
        return from_ordered(getattr(keys, "a" + main_op.op)(axes, keepdim=True), data.dtype)
    if main_op.op == "sum":
        return wrapped(tensor.sum(axes, keepdim=True), data.dtype)
    for axis in axes:
        tensor = tensor.prod(axis, keepdim=True)
    return wrapped(tensor, data.dtype)


def _pool(main_op: shaders.Window, images: CudaValue, shape: Shape) -> CudaValue:
    geometry = main_op.geometry
    taps = list(range(2 - len(shape), 0))  # the window's axes, which come last
    sliding_windows.check_geometry(images.tensor, geometry, shape)
    if main_op.op == "sum":
        return wrapped(sliding_windows.windows(images.tensor, geometry, shape, 0).sum(taps), images.dtype)
    keys = ordered(images)
    padding = _identity("max", images.dtype)
    if images.is_float and len(taps) == 2 and keys.numel() and all(shape):
        keys = sliding_windows.channels_last(sliding_windows.padded(keys, geometry, shape, padding))
        return CudaValue(
            functional.max_pool2d(keys, geometry.size, geometry.strides, 0, geometry.dilations), images.dtype
        )
    return from_ordered(sliding_windows.windows(keys, geometry, shape, padding).amax(taps), images.dtype)


def _scan(main_op: shaders.Scan, data: CudaValue) -> CudaValue:
    accumulate = torch.cumsum if main_op.op == "sum" else torch.cumprod
    return wrapped(accumulate(data.tensor, main_op.axis), data.dtype)


def _identity(op: str, dtype: str) -> float:
    """Returns the identity of a maximum or a minimum, in the form that `ordered` gives to this dtype."""
    if dtype.startswith("float"):
        return -math.inf if op == "max" else math.inf
    if dtype == "uint64":
        return SIGN if op == "max" else ~SIGN
    if dtype == "bool":
        return op == "min"
    limits = torch.iinfo(getattr(torch, dtype))
    return int(limits.min if op == "max" else limits.max)
