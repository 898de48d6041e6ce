"""Gives the GPU weights that are quantised in blocks, in the layouts of `gpuspec.weight_blocks`.

Codes and scales only move: none changes its value or its width. That happens when a weight is read, a band of
rows at a time.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import numpy as np

from gpuspec.filter_packing import PANEL
from gpuspec.weight_blocks import FORMATS, GROUP, WORD, FormatName, block_shapes, packed_bytes_shape
from gpustack.skeleton import SkeletonError, UnsupportedOperator
from grt.model.flatten.builder import FlatGraphBuilder
from grt.model.flatten.values import Edge
from grt.model.load.initializers import Constant
from grt.tensors.arrays import Array, little_endian

FORMAT_BY_BITS: dict[int, FormatName] = {2: "q2", 4: "q4", 8: "q8"}

_BAND = 1 << 19  # bytes, so that a band stays in the cache

_Source = tuple[Edge, str, Callable[[Array], Array]]


class GgmlType(NamedTuple):
    """Where one of ggml's blocks has its bytes."""

    format: FormatName
    size: int
    codes: slice
    scales: slice


GGML_TYPES = {
    "Q4_0": GgmlType("q4", 18, slice(2, 18), slice(0, 2)),
    "Q5_0": GgmlType("q5", 22, slice(2, 22), slice(0, 2)),
    "Q8_0": GgmlType("q8", 34, slice(2, 34), slice(0, 2)),
    "Q4_K": GgmlType("q4k", 144, slice(4, 144), slice(0, 4)),
    "Q5_K": GgmlType("q5k", 176, slice(4, 176), slice(0, 4)),
    "Q6_K": GgmlType("q6k", 210, slice(0, 208), slice(208, 210)),
}


class BlockMatrix(NamedTuple):
    """A quantised matrix [rows, depth], as weights of the flat graph."""

    format: FormatName
    rows: int
    depth: int
    span: int
    parts: Sequence[Edge]

    def product(self, g: FlatGraphBuilder, x: Edge, rounds_inputs: bool) -> Edge:
        """Returns `x` times the matrix's transpose, in the type of `x`."""
        if x.tensor.shape[-1:] != (self.depth,):
            raise SkeletonError(
                f"shape {list(x.tensor.shape)} does not end in the weights' depth, {self.depth}"
            )
        settings = {
            "format": self.format,
            "rows": self.rows,
            "span": self.span,
            "rounds_inputs": int(rounds_inputs),
        }
        (y,) = g.apply("BlockProduct", [g.cast(x, "float32"), *self.parts], settings)
        return g.cast(y, x.tensor.dtype)

    def look_up(self, g: FlatGraphBuilder, indices: Edge) -> Edge:
        """Returns the rows that the indices name, as float32."""
        return g(
            "BlockLookup",
            indices,
            *self.parts,
            format=self.format,
            rows=self.rows,
            depth=self.depth,
            span=self.span,
        )


def from_ggml(g: FlatGraphBuilder, blocks: Edge, type_name: str) -> BlockMatrix:
    """Returns the matrix whose rows are the rows of bytes in `blocks`, in one of ggml's types."""
    if type_name not in GGML_TYPES:
        raise UnsupportedOperator(f"type={type_name!r:.20} is not supported, only {', '.join(GGML_TYPES)}")
    kind, tensor = GGML_TYPES[type_name], blocks.tensor
    if (
        not (tensor.known and tensor.count and (tensor.dtype, tensor.rank) == ("uint8", 2))
        or tensor.shape[1] % kind.size
    ):
        raise SkeletonError(
            f"{blocks.name!r} must be a stored matrix of bytes, with whole {type_name} blocks in each row"
        )
    rows, count = tensor.shape[0], tensor.shape[1] // kind.size

    def codes(band: Array) -> Array:
        data = np.ascontiguousarray(band.reshape(-1, count, kind.size)[..., kind.codes])
        if kind.format == "q8":  # ggml's are signed.
            data ^= 0x80
        elif kind.format == "q5":  # ggml's fifth bits are in the order of the weights.
            bits = np.unpackbits(data[..., :WORD], -1, bitorder="little").reshape(-1, count, 8, WORD)
            data[..., :WORD] = np.packbits(bits, 2, bitorder="little")[:, :, 0]
        return data

    def scales(band: Array) -> Array:
        return np.ascontiguousarray(band.reshape(-1, count, kind.size)[..., kind.scales])

    depth = count * FORMATS[kind.format].weights
    sources = [(blocks, "uint8", codes), (blocks, "float16", scales)]
    return _matrix(g, (blocks, type_name), kind.format, rows, depth, 1, sources)


def from_codes(
    g: FlatGraphBuilder, bits: int, depth: int, block: int, codes: Edge, scales: Edge, zeros: Edge | None
) -> BlockMatrix:
    """Returns the matrix that onnxruntime's MatMulNBits would make of these known tensors.

    All three have a row for each of the matrix's. Each `block` weights, a multiple of 32, share a float16 or
    float32 scale and a zero. Codes and zeros are unsigned, and fill their bytes from the low bits up.
    """
    rows, runs = scales.tensor.shape
    groups = -(-depth // GROUP)
    shifts = np.arange(0, 8, bits, dtype=np.uint8)

    def unpacked(band: Array, count: int) -> Array:
        fields = np.stack([band >> shift & (1 << bits) - 1 for shift in shifts], -1).reshape(len(band), -1)
        return np.pad(fields[:, :count], ((0, 0), (0, max(0, count - fields.shape[1]))))

    def repacked(band: Array) -> Array:
        fields = unpacked(band, groups * GROUP).reshape(len(band), groups, len(shifts), -1)
        return functools.reduce(np.bitwise_or, (fields[:, :, n] << shift for n, shift in enumerate(shifts)))

    sources: list[_Source] = [(codes, "uint8", repacked), (scales, scales.tensor.dtype, np.ascontiguousarray)]
    if zeros:
        sources.append((zeros, "uint8", functools.partial(unpacked, count=runs)))
    key = (bits, depth, block, *(edge.view_key() for edge, _, _ in sources))
    return _matrix(g, key, FORMAT_BY_BITS[bits], rows, depth, block // GROUP, sources)


def packed_bytes(g: FlatGraphBuilder, rows: Edge) -> Edge:
    """Returns the transpose of a known matrix of bytes, packed for an `IntegerProduct`."""
    tensor = rows.tensor
    columns, depth = tensor.shape
    panels, words, *word = shape = packed_bytes_shape(depth, columns)

    def padded(band: Array) -> Array:
        return np.pad(band, ((0, 0), (0, -depth % WORD)))

    def read() -> Array:
        return _in_panels(g, rows, tensor.dtype, (panels, 1, words, *word), padded).reshape(shape)

    return g.constant(rows.name, Constant(tensor.dtype, shape, read))


def _matrix(
    g: FlatGraphBuilder,
    key: Hashable,
    name: FormatName,
    rows: int,
    depth: int,
    span: int,
    sources: Sequence[_Source],
) -> BlockMatrix:
    """Adds a matrix's tensors, unless one with this `key` has been added.

    Each source has a row for each of the matrix's. It comes with the tensor's type, and with a function from
    some of its rows to their part of the tensor.
    """

    def make() -> list[Edge]:
        shapes = block_shapes(name, rows, depth, span)
        return [
            g.constant(
                edge.name,
                Constant(dtype, shape, functools.partial(_in_panels, g, edge, dtype, shape, convert)),
            )
            for (edge, dtype, convert), shape in zip(sources, shapes, strict=False)
        ]

    return BlockMatrix(name, rows, depth, span, g.shared(key, make))


def _in_panels(
    g: FlatGraphBuilder, source: Edge, dtype: str, shape: tuple[int, ...], convert: Callable[[Array], Array]
) -> Array:
    stored = g.folder.evaluate(source.tensor, repr(source.name))
    result = np.zeros(shape, little_endian(dtype))
    unit = np.dtype("<u4") if shape[4:] else result.dtype  # what a panel takes from one row at a time
    panels = result.reshape(len(result), -1).view(unit).reshape(len(result), -1, PANEL)
    step = max(1, _BAND // (PANEL * stored[0].nbytes))
    for first in range(0, len(panels), step):
        band = stored[first * PANEL : (first + step) * PANEL]
        if missing := -len(band) % PANEL:
            band = np.pad(band, ((0, missing), (0, 0)))
        units = convert(band).reshape(len(band), -1).view(unit)
        panels[first : first + step] = units.reshape(len(band) // PANEL, PANEL, -1).swapaxes(1, 2)
    return result
