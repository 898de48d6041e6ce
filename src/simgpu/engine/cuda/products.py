"""The cuda engine's convolutions and matrix products, and the packing of their filters.

A recording packs filters into panels that suit the cpu engine (see `gpuspec.filter_packing`). This engine
must write the same layout to memory, but cuDNN and cuBLAS cannot read it, so filters are unpacked before use.
`shape` is always that of the result, except in `_unpack`.
"""

import math
from collections.abc import Sequence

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
from gpuspec.shaders import Convolution, IntegerProduct, MainOp, Pack, Shape
from simgpu.engine.cuda import integers
from simgpu.engine.cuda.card import Card
from simgpu.engine.cuda.sliding_windows import channels_last, fits_symmetric_padding, padded, windows
from simgpu.engine.cuda.values import CudaValue, require, widened, wrapped

_CONVOLUTIONS = {1: functional.conv1d, 2: functional.conv2d, 3: functional.conv3d}


def pack(main_op: Pack, filters: CudaValue, card: Card) -> CudaValue:
    """Returns the result of the `Pack` main op: the filters in panels."""
    tensor = filters.tensor
    groups = main_op.groups
    _, panels, *taps, channels, _ = packed_shape(
        tuple(tensor.shape), groups, main_op.tile, main_op.keeps_taps
    )
    if main_op.tile:
        require(filters.is_float)
        tensor = _transformed(card.constant(np.array(FILTER_TRANSFORMS[main_op.tile])), tensor)
    if main_op.keeps_taps:
        tensor[:, :1, 0, 0].masked_fill_(_has_outlier(filters.tensor)[:, None], math.nan)
        tensor = torch.cat([tensor.flatten(2), filters.tensor.flatten(2)], -1)
    per_group = len(tensor) // groups
    filled = tensor.new_zeros((groups, panels * PANEL, channels, *taps))
    filled[:, :per_group].copy_(tensor.reshape(groups, per_group, channels, *taps))
    return CudaValue(
        filled.reshape(groups, panels, PANEL, channels, *taps).movedim((2, 3), (-1, -2)), filters.dtype
    )


def unpack_filters(
    main_op: MainOp | None, other_shape: Shape, operand: CudaValue, shape: Shape, card: Card
) -> Tensor:
    """Returns a convolution's filters [M, C, ...] with the channels last, or a packed product's [N, K].

    `operand` holds the filters, packed or not, and `other_shape` is the shape of the op's other operand.
    """
    filters = widened(operand).tensor
    if not isinstance(main_op, Convolution):
        return _unpack(filters, (shape[-1], other_shape[-1]), Pack(), card).contiguous()
    unpacked_shape = (shape[1], other_shape[1] // main_op.groups, *main_op.geometry.size)
    if main_op.packed:
        filters = _unpack(
            filters, unpacked_shape, Pack(main_op.groups, main_op.tile, main_op.keeps_taps), card
        )
    require(filters.shape == unpacked_shape)
    return channels_last(filters)


def matrix_product(a: CudaValue, b: Tensor) -> CudaValue:
    require(a.tensor.ndim >= 2 and b.ndim >= 2 and a.tensor.shape[-1] == b.shape[-2])
    return CudaValue(a.tensor @ b, a.dtype) if a.is_float else integers.matrix_product(a.tensor, b, a.dtype)


def integer_product(main_op: IntegerProduct, operands: Sequence[CudaValue], shape: Shape) -> CudaValue:
    """Multiplies bytes in double precision, which is exact for any depth that fits in memory."""
    require(len(operands) == 4 and all(operand.dtype in ("int8", "uint8") for operand in operands))
    a, b, a_zero, b_zero = (operand.tensor.double() for operand in operands)
    if main_op.packed:
        require(b.ndim == 4)
        b = b.permute(1, 3, 0, 2).flatten(2).flatten(0, 1)[: a.shape[-1], : shape[-1]]
    require(a.ndim >= 2 and b.ndim >= 2 and a.shape[-1] == b.shape[-2])
    return wrapped(((a - a_zero) @ (b - b_zero)).long(), "int32")


def convolve(main_op: Convolution, images: CudaValue, filters: Tensor, shape: Shape) -> CudaValue:
    """Convolves with unpacked filters: by cuDNN where that is exact enough, and else as a matrix product."""
    tensor = images.tensor
    geometry, groups = main_op.geometry, main_op.groups
    rank = len(shape) - 2
    require(tensor.shape[1] == groups * filters.shape[1] and shape[1] % groups == 0)
    # With strides of 1, cuDNN may choose Winograd's or Fourier's transform, which would round the sums of
    # integers that a quantised model keeps in floats, and spread one outlier over a tile or a whole image.
    depthwise = filters.shape[1] == 1 and groups > 1
    exact_enough = max(geometry.strides) > 1 or depthwise
    if images.is_float and exact_enough and rank in _CONVOLUTIONS and tensor.numel() and filters.numel():
        if fits_symmetric_padding(tensor, geometry, shape):
            pads = geometry.pads_before
        else:
            tensor = padded(tensor, geometry, shape, 0)
            pads = (0,) * rank
        tensor, filters = channels_last(tensor), channels_last(filters)
        result = _CONVOLUTIONS[rank](
            tensor, filters, None, geometry.strides, pads, geometry.dilations, groups
        )
        return CudaValue(result, images.dtype)

    per_group = shape[1] // groups
    depth = math.prod(filters.shape[1:])
    patches = windows(tensor, geometry, shape, 0).unflatten(1, (groups, filters.shape[1]))
    rows = patches.movedim((1, 2), (0, -1)).reshape(groups, shape[0] * math.prod(shape[2:]), depth)
    columns = filters.movedim(1, -1).reshape(groups, per_group, depth).mT
    product = matrix_product(CudaValue(rows, images.dtype), columns).tensor
    result = product.transpose(0, 1).reshape(shape[0], *shape[2:], shape[1]).movedim(-1, 1)
    return CudaValue(result, images.dtype)


def _unpack(packed: Tensor, shape: Shape, packing: Pack, card: Card) -> Tensor:
    """Returns the filters of this `shape` that were packed with these settings."""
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
    """Returns whether each filter has a weight so large that Winograd's transform would erase the others."""
    magnitudes = functional.pad(filters.flatten(1).float().abs(), (0, 1))  # a filter may have no channels
    peaks = magnitudes.amax(1)
    far_smaller = (magnitudes > 0) & (magnitudes * OUTLIER_RATIO < peaks[:, None])
    uneven = 2 * far_smaller.sum(1) > (magnitudes > 0).sum(1)
    return ~(peaks <= HUGE_WEIGHT) | ((peaks > ORDINARY_WEIGHT) & uneven)


def _transformed(matrix: Tensor, squares: Tensor) -> Tensor:
    """Returns `matrix @ square @ matrix.T` for every square, computed as one large product."""
    both = torch.kron(matrix, matrix).to(squares.dtype)
    return (squares.flatten(-2) @ both.T).unflatten(-1, (len(matrix), len(matrix)))
