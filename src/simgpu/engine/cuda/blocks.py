"""The cuda engine's main ops on weights that are quantised in blocks, as `gpuspec.weight_blocks` lays out.

A matrix stays quantised in the card's memory. Each product expands it anew, a band of panels at a time.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from gpuspec.filter_packing import PANEL
from gpuspec.shaders import BlockLookup, BlockProduct, OnBlocks, Shape, TransposedBlockProduct
from gpuspec.weight_blocks import FORMATS, GROUP, LARGEST_INPUT, LEAST_PEAK, FormatName, holds_matrix
from simgpu.engine.block_bits import HALF_GROUP, codes_of, multipliers_of
from simgpu.engine.cuda.indexing import clamped
from simgpu.engine.cuda.values import CudaValue, band_length, require


def product(main_op: BlockProduct, x: CudaValue, *matrix: CudaValue, shape: Shape) -> CudaValue:
    rows, depth = shape[-1], x.tensor.shape[-1]
    parts = _checked(main_op, matrix, rows, depth)
    require(x.dtype == "float32")
    inputs = _rounded(x.tensor) if main_op.rounds_inputs else x.tensor
    bands = zip(*(part.split(band_length(PANEL * depth)) for part in parts), strict=True)
    products = [inputs @ _expand(main_op.format, main_op.span, *band)[:, :depth].T for band in bands]
    return CudaValue(torch.cat(products, -1)[..., :rows], "float32")


def transposed_product(
    main_op: TransposedBlockProduct, x: CudaValue, *matrix: CudaValue, shape: Shape
) -> CudaValue:
    rows, depth = x.tensor.shape[-1], shape[-1]
    parts = _checked(main_op, matrix, rows, depth)
    require(x.dtype == "float32")
    panels = band_length(PANEL * depth)
    total = x.tensor.new_zeros((*x.tensor.shape[:-1], depth))
    bands = zip(x.tensor.split(panels * PANEL, -1), *(part.split(panels) for part in parts), strict=True)
    for inputs, *band in bands:
        total += inputs @ _expand(main_op.format, main_op.span, *band)[: inputs.shape[-1], :depth]
    return CudaValue(total, "float32")


def look_up(
    main_op: BlockLookup, codes: CudaValue, indices: CudaValue, *settings: CudaValue, shape: Shape
) -> tuple[CudaValue, Tensor]:
    """Returns the rows that the indices name, and a tensor that is true if an index was clamped."""
    depth = shape[-1]
    parts = _checked(main_op, (codes, *settings), main_op.rows, depth)
    rows, bad_index = clamped(indices, main_op.rows)
    bands = [
        _expand(main_op.format, main_op.span, *(_as_panels(part, band) for part in parts))[:, :depth]
        for band in rows.flatten().split(band_length(PANEL * depth))
    ]
    return CudaValue(torch.cat(bands).reshape(*rows.shape, depth), "float32"), bad_index


def _checked(main_op: OnBlocks, matrix: Sequence[CudaValue], rows: int, depth: int) -> list[Tensor]:
    operands = [(part.dtype, tuple(part.tensor.shape)) for part in matrix]
    require(holds_matrix(operands, main_op.format, rows, depth, main_op.span))
    return [part.tensor for part in matrix]


def _as_panels(part: Tensor, rows: Tensor) -> Tensor:
    """Returns these rows of one of a matrix's tensors, each as a panel of its own."""
    panels = part.index_select(0, rows // PANEL)
    lanes = (rows % PANEL).reshape(len(rows), *[1] * (part.ndim - 1))
    return panels.gather(3, lanes.expand_as(panels[:, :, :, :1]))


def _rounded(x: Tensor) -> Tensor:
    """Returns the values that stand for `x` once each group along its last axis is rounded to bytes."""
    depth = x.shape[-1]
    groups = functional.pad(x, (0, -depth % GROUP)).unflatten(-1, (-(-depth // GROUP), GROUP))
    peaks = groups.abs().amax(-1, keepdim=True)
    largest = torch.full_like(peaks, LARGEST_INPUT)  # With a plain number, a division would round twice.
    levels = (groups * (largest / peaks).masked_fill(peaks < LEAST_PEAK, 0)).round()
    return (levels * (peaks / largest)).flatten(-2)[..., :depth]


def _expand(
    name: FormatName, span: int, codes: Tensor, scales: Tensor, zeros: Tensor | None = None
) -> Tensor:
    """Returns the float32 rows that some panels stand for, with the padding of both axes."""
    runs = torch.arange(codes.shape[1], device=codes.device) // span

    def by_block(setting: Tensor) -> Tensor:
        return setting.index_select(1, runs).movedim(3, 1).flatten(0, 1)[..., None].float()

    data = codes.movedim(3, 1).flatten(3).flatten(0, 1)  # [rows, blocks, bytes]
    factors = by_block(scales)
    halves = (FORMATS[name].weights // HALF_GROUP, HALF_GROUP)
    weights: Tensor = codes_of(name, data, _fields).unflatten(-1, halves).float()
    if name in ("q4k", "q5k"):
        scale_multipliers, minimum_multipliers = multipliers_of(data, torch.cat)
        weights *= factors[:, :, :1] * scale_multipliers
        weights -= factors[:, :, 1:] * minimum_multipliers
    else:
        weights -= FORMATS[name].zero if zeros is None else by_block(zeros)
        weights *= factors * data[..., 192:, None].view(torch.int8) if name == "q6k" else factors
    return weights.flatten(1)


def _fields(data: Tensor, bits: int, length: int) -> Tensor:
    """Cuts each `length` bytes into fields of `bits`, and lists all the lowest fields first."""
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=data.device)[:, None]
    pieces = data.unflatten(-1, (data.shape[-1] // length, 1, length))
    return ((pieces >> shifts) & ((1 << bits) - 1)).flatten(2)
