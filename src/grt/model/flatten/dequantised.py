"""Finds the integers behind a tensor that DequantizeLinear has made, and gives them to the block kernels."""

from collections.abc import Hashable
from typing import NamedTuple, cast

from gpuspec.filter_packing import PANEL
from gpuspec.weight_blocks import GROUP
from gpustack.compiler.operators.integer_products import BYTES
from grt.model.flatten.block_weights import BlockMatrix, from_codes
from grt.model.flatten.builder import FlatGraphBuilder
from grt.model.flatten.values import Edge

_MAX_GROWTH = 1.125  # of a matrix's bytes, when it is padded to whole panels
_TOP_BIT = 0x80


class Dequantised(NamedTuple):
    """The inputs of a DequantizeLinear on bytes. With `swapped`, the tensor is its result's transpose."""

    codes: Edge
    scale: Edge
    zero: Edge | None
    axis: int | None  # of `codes`, along which the scale and the zero point change, if they do
    block: int
    swapped: bool = False

    def transposed(self) -> "Dequantised":
        return self._replace(swapped=not self.swapped)

    def oriented(self, g: FlatGraphBuilder, edge: Edge) -> Edge:
        """Returns the codes, or a scale or a zero point for each block, in the tensor's order of axes."""
        return g("Transpose", edge) if self.swapped else edge

    def is_uniform_across(self, axis: int) -> bool:
        """Returns whether there is one scale, or one for each position on this axis of the tensor."""
        return self.axis is None or (not self.block and self.axis == axis ^ self.swapped)

    def key(self) -> Hashable:
        return self.codes.view_key(), self.scale.view_key(), self.zero and self.zero.view_key(), *self[3:]


def dequantised(edge: Edge) -> Dequantised | None:
    """Returns what a tensor was dequantised from, if that was bytes. A matrix may have been transposed."""
    swapped = False
    node = edge.node or edge.folded
    while node and node.op in ("Identity", "Transpose"):
        if node.op == "Transpose":
            if edge.tensor.rank != 2:
                return None
            swapped ^= node.attributes.get("perm", (1, 0)) not in ((0, 1), (-2, -1), (0, -1), (-2, 1))
        (source,) = node.edges()
        node = source.node or source.folded
    if not node or node.op != "DequantizeLinear" or edge.tensor.dtype not in ("float16", "float32"):
        return None
    codes, scale, *rest = node.edges()
    zero = rest[0] if rest else None
    if codes.tensor.dtype not in BYTES or scale.tensor.dtype != edge.tensor.dtype:
        return None
    if scale.tensor.count == 1:
        return (
            Dequantised(codes, scale, zero, None, 0, swapped) if not zero or zero.tensor.count == 1 else None
        )
    if zero and zero.tensor.shape != scale.tensor.shape:
        return None
    axis, block = cast(int, node.attributes.get("axis", 1)), cast(int, node.attributes.get("block_size", 0))
    return Dequantised(codes, scale, zero, axis % codes.tensor.rank, block, swapped)


def pads_little(rows: int, depth: int, unit: int) -> bool:
    """Returns whether a matrix hardly grows when its rows are padded to panels, and its depth to `unit`s."""
    return (rows + -rows % PANEL) * (depth + -depth % unit) <= _MAX_GROWTH * rows * depth


def in_blocks(g: FlatGraphBuilder, matrix: Dequantised) -> BlockMatrix | None:
    """Returns a known matrix [rows, depth] in the format q8, or None if it does not fit that."""
    rows, depth = matrix.codes.tensor.shape[:: -1 if matrix.swapped else 1]
    has_runs = matrix.block > 0 and matrix.block % GROUP == 0 and matrix.axis == 1 ^ matrix.swapped
    if not (has_runs or matrix.is_uniform_across(0)) or not pads_little(rows, depth, GROUP):
        return None

    def by_row(setting: Edge) -> Edge:
        return matrix.oriented(g, setting) if has_runs else g("Expand", g.reshape(setting, -1, 1), [rows, 1])

    is_signed = matrix.codes.tensor.dtype == "int8"

    def unsigned(edge: Edge) -> Edge:
        return g("BitwiseXor", g.cast(edge, "uint8"), _TOP_BIT) if is_signed else edge

    scales = by_row(matrix.scale)
    if matrix.zero:
        zeros: Edge | None = unsigned(by_row(matrix.zero))
    else:  # The format's own zero is that of signed bytes.
        zeros = None if is_signed else g("Expand", g.literal(0, "uint8"), scales.tensor.shape)
    block = matrix.block if has_runs else depth + -depth % GROUP
    return from_codes(g, 8, depth, block, unsigned(matrix.oriented(g, matrix.codes)), scales, zeros)
