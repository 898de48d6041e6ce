"""Plans the main ops on weights that are quantised in blocks, for `blocks.c` and `transposed_blocks.c`."""

from collections.abc import Sequence
from ctypes import c_void_p

from gpuspec.shaders import BlockLookup, BlockProduct, OnBlocks, Shape, TransposedBlockProduct
from gpuspec.sizes import varies
from gpuspec.weight_blocks import FORMATS, holds_matrix
from simgpu.engine.cpu.abi import CKind, CStructure, MainOpPlan, int64_fields
from simgpu.engine.cpu.address_spans import MAX_COUNT, AddressSpan, require, uniform_step

_MAX_DEPTH = 1 << 20  # Scratch grows with it.


class CBlocks(CStructure):
    """A quantised matrix."""

    _fields_ = (
        *((name, c_void_p) for name in ("codes", "scales", "zeros")),
        *int64_fields("format half_scales rows depth blocks span runs"),
    )


class CBlockProduct(CStructure):
    """A product of dense rows with a quantised matrix."""

    _fields_ = (("matrix", CBlocks), ("x", c_void_p), *int64_fields("x_row_step rounds_inputs"))


class CBlockLookup(CStructure):
    """A gathering of a quantised matrix's rows."""

    _fields_ = (("matrix", CBlocks), ("indices", c_void_p), ("flag", c_void_p), *int64_fields("index_step"))


def describe_product(
    main_op: BlockProduct | TransposedBlockProduct, operands: Sequence[AddressSpan], shape: Shape
) -> MainOpPlan:
    require(operands and shape)
    x, *matrix = operands
    require(x.dtype == "float32" and x.shape and x.shape[:-1] == shape[:-1])
    require(x.is_dense_along(-1))
    row_step = uniform_step(x.shape[:-1], x.strides[:-1], 0)
    if isinstance(main_op, TransposedBlockProduct):
        product = CBlockProduct(
            _describe_matrix(main_op, matrix, x.shape[-1], shape[-1]), x.address, row_step
        )
        return MainOpPlan(CKind.TRANSPOSED_BLOCK_PRODUCT, product, len(shape) - 1)
    blocks = _describe_matrix(main_op, matrix, shape[-1], x.shape[-1])
    product = CBlockProduct(blocks, x.address, row_step, main_op.rounds_inputs)
    return MainOpPlan(CKind.BLOCK_PRODUCT, product, len(shape) - 1)


def describe_lookup(main_op: BlockLookup, operands: Sequence[AddressSpan], shape: Shape) -> MainOpPlan:
    codes, indices, flag, *settings = operands
    require(shape and indices.dtype == "int64" and indices.shape == shape[:-1])
    require((flag.dtype, flag.shape) == ("uint32", ()))
    blocks = _describe_matrix(main_op, [codes, *settings], main_op.rows, shape[-1])
    lookup = CBlockLookup(
        blocks, indices.address, flag.address, uniform_step(indices.shape, indices.strides, 0)
    )
    return MainOpPlan(CKind.BLOCK_LOOKUP, lookup, len(shape) - 1)


def _describe_matrix(main_op: OnBlocks, parts: Sequence[AddressSpan], rows: int, depth: int) -> CBlocks:
    require(not varies(rows, depth) and depth <= _MAX_DEPTH and main_op.span <= MAX_COUNT)
    described = [(part.dtype, part.shape) for part in parts]
    require(holds_matrix(described, main_op.format, rows, depth, main_op.span))
    require(all(part.is_contiguous for part in parts))
    codes, scales, *zeros = parts
    return CBlocks(
        codes.address,
        scales.address,
        zeros[0].address if zeros else None,
        format=list(FORMATS).index(main_op.format),
        half_scales=scales.dtype == "float16",
        rows=rows,
        depth=depth,
        blocks=codes.shape[1],
        span=main_op.span,
        runs=scales.shape[1],
    )
