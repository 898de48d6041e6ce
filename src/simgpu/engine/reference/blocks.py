"""The numpy engine's main ops on weights that are quantised in blocks, as `gpuspec.weight_blocks` lays out.

A matrix is expanded a band of panels at a time, so that it is never whole in single precision.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from gpuspec.filter_packing import PANEL
from gpuspec.shaders import BlockLookup, BlockProduct, OnBlocks, Shape, TransposedBlockProduct
from gpuspec.weight_blocks import FORMATS, GROUP, LARGEST_INPUT, LEAST_PEAK, FormatName, holds_matrix
from simgpu.engine.block_bits import HALF_GROUP, codes_of, multipliers_of
from simgpu.engine.reference.elementwise import Array
from simgpu.engine.reference.indexing import clamped

_BAND = 1 << 20  # weights


def product(main_op: BlockProduct, x: Array, *matrix: Array, shape: Shape) -> Array:
    rows, depth = shape[-1], x.shape[-1]
    bands = _bands(main_op, x, matrix, rows, depth)
    x = rounded(x) if main_op.rounds_inputs else x
    return np.concatenate([x @ band.T for band in bands], -1)[..., :rows]


def transposed_product(main_op: TransposedBlockProduct, x: Array, *matrix: Array, shape: Shape) -> Array:
    rows, depth = x.shape[-1], shape[-1]
    bands = _bands(main_op, x, matrix, rows, depth)
    total = np.zeros((*x.shape[:-1], depth), np.float32)
    for band in bands:
        part, x = x[..., : len(band)], x[..., len(band) :]
        total += part @ band[: part.shape[-1]]
    return total


def _bands(main_op: OnBlocks, x: Array, matrix: Sequence[Array], rows: int, depth: int) -> Iterator[Array]:
    """Checks a product's operands, and returns the matrix's bands. The last has the rows that pad it."""
    _check(main_op, matrix, rows, depth)
    if x.dtype != np.float32:
        raise TypeError("a product with quantised weights takes float32")
    step = max(1, _BAND // (PANEL * depth))
    return (
        expand(main_op.format, main_op.span, *(part[start : start + step] for part in matrix))[:, :depth]
        for start in range(0, len(matrix[0]), step)
    )


def look_up(
    main_op: BlockLookup, codes: Array, indices: Array, flag: Array, *settings: Array, shape: Shape
) -> Array:
    _check(main_op, (codes, *settings), main_op.rows, shape[-1])
    panels, lanes = np.divmod(clamped(indices, main_op.rows, flag).ravel(), PANEL)
    # Each chosen row becomes a panel of its own.
    chosen = [
        codes[panels, :, :, lanes][..., None, :],
        *(part[panels, :, :, lanes, None] for part in settings),
    ]
    return expand(main_op.format, main_op.span, *chosen)[:, : shape[-1]].reshape(*indices.shape, shape[-1])


def rounded(x: Array) -> Array:
    """Returns the values that stand for `x` once each group along its last axis is rounded to bytes."""
    depth = x.shape[-1]
    padded = np.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -depth % GROUP)])
    groups = padded.reshape(*x.shape[:-1], padded.shape[-1] // GROUP, GROUP)
    peaks = np.abs(groups).max(-1, keepdims=True)
    levels = np.rint(groups * np.where(peaks < LEAST_PEAK, 0, LARGEST_INPUT / peaks))
    return np.asarray((levels * (peaks / LARGEST_INPUT)).reshape(padded.shape)[..., :depth])


def expand(name: FormatName, span: int, codes: Array, scales: Array, zeros: Array | None = None) -> Array:
    """Returns the float32 rows that some panels stand for, with the padding of both axes."""
    panels, blocks, words, lanes, word = codes.shape
    rows = panels * lanes

    def by_block(setting: Array) -> Array:
        runs = setting[:, np.arange(blocks) // span].transpose(0, 3, 1, 2)
        return runs.reshape(rows, blocks, setting.shape[2], 1).astype(np.float32)

    data = codes.transpose(0, 3, 1, 2, 4).reshape(rows, blocks, words * word)
    factors = by_block(scales)
    scale, minimum = factors[:, :, :1], np.zeros((), np.float32)
    if name in ("q4k", "q5k"):
        scale_multipliers, minimum_multipliers = multipliers_of(data, np.concatenate)
        scale, minimum = scale * scale_multipliers, factors[:, :, 1:] * minimum_multipliers
    elif name == "q6k":
        scale = scale * data[..., 192:, None].astype(np.int8)
    form = FORMATS[name]
    halves = codes_of(name, data, _fields).reshape(rows, blocks, form.weights // HALF_GROUP, HALF_GROUP)
    steps = halves.astype(np.float32) - (form.zero if zeros is None else by_block(zeros))
    return np.asarray((steps * scale - minimum).reshape(rows, blocks * form.weights))


def _check(main_op: OnBlocks, matrix: Sequence[Array], rows: int, depth: int) -> None:
    operands = [(part.dtype.name, part.shape) for part in matrix]
    if not holds_matrix(operands, main_op.format, rows, depth, main_op.span):
        raise ValueError("the operands are not a quantised matrix of this shape")


def _fields(data: Array, bits: int, length: int) -> Array:
    """Cuts each `length` bytes into fields of `bits`, and lists all the lowest fields first."""
    rows, blocks, size = data.shape
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    fields = (data.reshape(rows, blocks, size // length, 1, length) >> shifts) & ((1 << bits) - 1)
    return np.asarray(fields.reshape(rows, blocks, size * len(shifts)))
