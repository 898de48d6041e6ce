"""Convolutions and matrix products, and their filters. cuDNN and cuBLAS see only plain ones."""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from gpuspec.filter_packing import (
    FILTER_TRANSFORMS,
    HUGE_WEIGHT,
    ORDINARY_WEIGHT,
    OUTLIER_RATIO,
    PANEL,
    packed_shape,
)
from gpuspec.shaders import Convolution, MainOp, Pack, Shape
from simgpu.engine.cuda import integers
from simgpu.engine.cuda.card import Card
from simgpu.engine.cuda.sliding_windows import channels_last, padded, pads_itself, windows
from simgpu.engine.cuda.values import CudaValue, require, widened

_LIBRARY = {1: functional.conv1d, 2: functional.conv2d, 3: functional.conv3d}


def pack(main_op: Pack, filters: CudaValue, card: Card) -> CudaValue:
    tensor, groups = filters.tensor, main_op.groups
    _, panels, *taps, channels, _ = packed_shape(
        tuple(tensor.shape), groups, main_op.tile, main_op.keeps_taps
    )
    if main_op.tile:
        require(filters.is_float)
        tensor = _transformed(card.constant(np.array(FILTER_TRANSFORMS[main_op.tile])), tensor)
    if main_op.keeps_taps:
        tensor[:, :1, 0, 0].masked_fill_(_has_outlier(filters.tensor)[:, None], math.nan)
        tensor = torch.cat([tensor.flatten(2), filters.tensor.flatten(2)], -1)
    each = len(tensor) // groups
    filled = tensor.new_zeros((groups, panels * PANEL, channels, *taps))
    filled[:, :each].copy_(tensor.reshape(groups, each, channels, *taps))
    return CudaValue(
        filled.reshape(groups, panels, PANEL, channels, *taps).movedim((2, 3), (-1, -2)), filters.dtype
    )


def ready_filters(
    main_op: MainOp | None, first: Shape, second: CudaValue, shape: Shape, card: Card
) -> Tensor:
    """A convolution's filters [M, C, ...] with the channels last, or a packed product's [N, K].

    `first` is the other operand's shape, and `shape` the result's.
    """
    filters = widened(second).tensor
    if not isinstance(main_op, Convolution):
        return _unpack(filters, (shape[-1], first[-1]), Pack(), card).contiguous()
    plain = (shape[1], first[1] // main_op.groups, *main_op.geometry.size)
    if main_op.packed:
        filters = _unpack(filters, plain, Pack(main_op.groups, main_op.tile, main_op.keeps_taps), card)
    require(filters.shape == plain)
    return channels_last(filters)


def matrix_product(a: CudaValue, b: Tensor) -> CudaValue:
    require(a.tensor.ndim >= 2 and b.ndim >= 2 and a.tensor.shape[-1] == b.shape[-2])
    return CudaValue(a.tensor @ b, a.dtype) if a.is_float else integers.matrix_product(a.tensor, b, a.dtype)


def convolve(main_op: Convolution, images: CudaValue, filters: Tensor, shape: Shape) -> CudaValue:
    tensor, geometry, groups, rank = images.tensor, main_op.geometry, main_op.groups, len(shape) - 2
    require(tensor.shape[1] == groups * filters.shape[1] and shape[1] % groups == 0)
    # With strides of 1, cuDNN may choose Winograd's or Fourier's transform, which would round the sums of
    # integers that a quantised model keeps in floats, and spread one outlier over a tile or a whole image.
    exact_enough = max(geometry.strides) > 1 or 1 == filters.shape[1] < groups
    if images.is_float and exact_enough and rank in _LIBRARY and tensor.numel() and filters.numel():
        if pads_itself(tensor, geometry, shape):
            pads = geometry.pads_before
        else:
            tensor, pads = padded(tensor, geometry, shape, 0), (0,) * rank
        tensor, filters = channels_last(tensor), channels_last(filters)
        result = _LIBRARY[rank](tensor, filters, None, geometry.strides, pads, geometry.dilations, groups)
        return CudaValue(result, images.dtype)

    each, depth = shape[1] // groups, math.prod(filters.shape[1:])
    patches = windows(tensor, geometry, shape, 0).unflatten(1, (groups, filters.shape[1]))
    rows = patches.movedim((1, 2), (0, -1)).reshape(groups, shape[0] * math.prod(shape[2:]), depth)
    columns = filters.movedim(1, -1).reshape(groups, each, depth).mT
    product = matrix_product(CudaValue(rows, images.dtype), columns).tensor
    result = product.transpose(0, 1).reshape(shape[0], *shape[2:], shape[1]).movedim(-1, 1)
    return CudaValue(result, images.dtype)


def _unpack(packed: Tensor, shape: Shape, packing: Pack, card: Card) -> Tensor:
    groups, tile = packing.groups, packing.tile
    require(packed.shape == packed_shape(shape, groups, tile, packing.keeps_taps))
    filters = packed.movedim((-1, -2), (2, 3))
    if packing.keeps_taps:
        filters = filters[..., -9:]
    elif tile:
        require(packed.is_floating_point())
        filters = _transformed(card.constant(np.linalg.pinv(FILTER_TRANSFORMS[tile])), filters)
    filled = filters.reshape(groups, packed.shape[1] * PANEL, *shape[1:])
    return filled[:, : shape[0] // groups].reshape(shape)


def _has_outlier(filters: Tensor) -> Tensor:
    sizes = functional.pad(filters.flatten(1).float().abs(), (0, 1))  # a filter may have no channels
    peaks = sizes.amax(1)
    dwarfed = (sizes > 0) & (sizes * OUTLIER_RATIO < peaks[:, None])
    uneven = 2 * dwarfed.sum(1) > (sizes > 0).sum(1)
    return ~(peaks <= HUGE_WEIGHT) | ((peaks > ORDINARY_WEIGHT) & uneven)


def _transformed(matrix: Tensor, squares: Tensor) -> Tensor:
    """`matrix @ square @ matrix.T`, as one large product."""
    both = torch.kron(matrix, matrix).to(squares.dtype)
    return (squares.flatten(-2) @ both.T).unflatten(-1, (len(matrix), len(matrix)))
