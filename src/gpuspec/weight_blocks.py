"""Defines the layouts in which the GPU reads a matrix [N, K] of weights that are quantised in blocks.

A row is cut into *blocks*, and a block into *groups* of 32 weights. Each weight is an unsigned *code* c, and
stands for (c - zero) * scale - minimum. As in `gpuspec.filter_packing`, rows are gathered into panels of
`PANEL`, and the last panel is padded. A panel interleaves its rows a *word* of four bytes at a time, so that
one vector holds four neighbouring codes of each row. Three tensors hold a matrix:

    codes   uint8               [panels, blocks, words, PANEL, 4]
    scales  float16 or float32  [panels, runs, factors, PANEL]
    zeros   uint8               [panels, runs, 1, PANEL], if each run has its own zero

A *run* is the `span` blocks that share their factors; the last run may be short. Below, a block's words are
given as bytes, w[i] is its weight i, and j counts its groups. The formats whose names end in k have the bits
of ggml's Q4_K, Q5_K and Q6_K, and take no zeros.

    q2   8 bytes: byte i holds w[i], w[8 + i], w[16 + i] and w[24 + i], from its low bits up.
    q4   16 bytes: byte i holds w[i] in its low half, and w[16 + i] in its high half.
    q5   4 bytes, of which bit b of byte i is bit 4 of w[4 * b + i]; then the lower bits, as in q4.
    q8   32 bytes: byte i is w[i].
    q4k  12 bytes with a multiplier of 6 bits for each group's scale and minimum, which are those times the
         run's two factors; then 128 bytes: half j % 2 of byte 32 * (j // 2) + i is w[32 * j + i].
    q5k  As q4k, with 32 bytes after the multipliers: bit j of byte i is bit 4 of w[32 * j + i].
    q6k  128 bytes: half j // 2 % 2 of byte 64 * (j // 4) + 32 * (j % 2) + i is the low part of w[32 * j + i].
         Then 64 bytes: pair j % 4 of the bits of byte 32 * (j // 4) + i is its high part. Then a signed byte
         for each 16 weights, whose scale is that times the run's factor.

Recordings and sealed models depend on these layouts.
"""

from typing import Literal, NamedTuple

from gpuspec.filter_packing import PANEL

GROUP = 32
WORD = 4  # bytes
LARGEST_INPUT = 127  # A rounded input is an integer up to this, times its group's step.
LEAST_PEAK = 1e-30  # A group of inputs that are all smaller rounds to zeros.

FormatName = Literal["q2", "q4", "q5", "q8", "q4k", "q5k", "q6k"]


class BlockFormat(NamedTuple):
    weights: int  # in a block
    words: int  # in a block
    factors: int  # for each run
    zero: int  # unless the matrix has its own zeros


FORMATS: dict[FormatName, BlockFormat] = {
    "q2": BlockFormat(32, 2, 1, 2),
    "q4": BlockFormat(32, 4, 1, 8),
    "q5": BlockFormat(32, 5, 1, 16),
    "q8": BlockFormat(32, 8, 1, 128),
    "q4k": BlockFormat(256, 35, 2, 0),
    "q5k": BlockFormat(256, 43, 2, 0),
    "q6k": BlockFormat(256, 52, 1, 32),
}

Operands = list[tuple[str, tuple[int, ...]]]  # the type and the shape of each


def block_shapes(name: FormatName, rows: int, depth: int, span: int) -> list[tuple[int, ...]]:
    """Returns the shapes of the codes, the scales and, if the format allows them, the zeros of a matrix."""
    if span < 1:
        raise ValueError(f"a run must have at least one block, not {span}")
    form = FORMATS[name]
    panels, blocks = -(-rows // PANEL), -(-depth // form.weights)
    scales = (panels, -(-blocks // span), form.factors, PANEL)
    return [(panels, blocks, form.words, PANEL, WORD), scales, *[scales] * (form.weights == GROUP)]


def packed_bytes_shape(depth: int, columns: int) -> tuple[int, ...]:
    """Returns the shape of a matrix of bytes, once it is packed for an `IntegerProduct`."""
    return -(-columns // PANEL), -(-depth // WORD), PANEL, WORD


def holds_matrix(operands: Operands, name: FormatName, rows: int, depth: int, span: int) -> bool:
    """Returns whether these are the codes, the scales and any zeros of a matrix [rows, depth]."""
    if min(rows, depth, span) < 1 or len(operands) < 2:
        return False
    types, shapes = zip(*operands, strict=True)
    return (
        list(shapes) == block_shapes(name, rows, depth, span)[: len(operands)]
        and types[1] in ("float16", "float32")
        and {types[0], *types[2:]} == {"uint8"}
    )
