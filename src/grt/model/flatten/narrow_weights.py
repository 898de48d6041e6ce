"""Rewrites the nodes that read large weights of 8 bits, so that the GPU reads those bytes themselves.

These rules and those of `widening`, which takes whatever is left, make up the second version of the split.
Recordings depend on them: a change needs a new version.
"""

import math
from collections.abc import Hashable, Mapping, Sequence
from typing import cast

from gpuspec.weight_blocks import WORD
from gpustack.skeleton import NARROW_SPLIT, SMALL_WEIGHT, Attribute
from grt.model.flatten.block_weights import BlockMatrix, packed_bytes
from grt.model.flatten.bounds import Bounds
from grt.model.flatten.data_sizes import SizeFollowingBuilder
from grt.model.flatten.dequantised import Dequantised, dequantised, in_blocks, pads_little
from grt.model.flatten.rewrite import add_optional, scaled
from grt.model.flatten.values import Edge, FlatNode, GraphValue

_OPSET = 23
_WEIGHT_POSITIONS = {"MatMulInteger": 1, "QLinearMatMul": 3, "ConvInteger": 1, "QLinearConv": 3}
_EXACT_DEPTH = 2**31 // 255**2  # An int32 holds the sum of this many products of bytes.
_FEW_CHANNELS = 8  # The compiler convolves fewer as floats, in a layout of its own.


class NarrowBuilder(SizeFollowingBuilder):
    """A builder that keeps weights as narrow as they are stored."""

    keeps_narrow = True

    def __init__(self, bounds: Bounds) -> None:
        super().__init__(bounds=bounds)
        self._matrices: dict[Hashable, BlockMatrix | None] = {}

    def add_node(
        self,
        op: str,
        opset: int,
        inputs: Sequence[GraphValue],
        attributes: Mapping[str, Attribute],
        outputs: Sequence[str],
    ) -> list[Edge]:
        # Adding the node as it is checks it. If it is then replaced, nothing uses it.
        results = super().add_node(op, opset, inputs, attributes, outputs)
        node = results[0].node if results else None
        if not node or op not in ("MatMul", "Gemm", "Conv", "Gather", *_WEIGHT_POSITIONS):
            return results
        edges = cast(list[Edge], list(node.inputs))
        with self.expanding(outputs[0], _OPSET):
            if op in _WEIGHT_POSITIONS:
                position = _WEIGHT_POSITIONS[op]
                if arranged := self._arranged(edges[position], op, attributes):
                    node.inputs = [*edges[:position], arranged, *edges[position + 1 :]]
                    self.split_version = NARROW_SPLIT
                return results
            if node.checks and op != "Conv":
                return results
            first, second, bias = edges[0], edges[1], next(iter(edges[2:]), None)
            if op == "Gather":
                replaced = self._look_up(first, second, cast(int, attributes.get("axis", 0)))
            elif op == "Conv":
                replaced = self._convolution(node, first, second, bias)
            else:
                replaced = self._product(first, second, bias, attributes)
            if not replaced:
                return results
            self.split_version = NARROW_SPLIT
            return [self.cast(replaced, results[0].tensor.dtype)]

    def _arranged(self, weight: Edge, op: str, attributes: Mapping[str, Attribute]) -> Edge | None:
        """Returns the same matrix or filters as a view of a weight in the layout that the GPU multiplies by.

        Returns None if the weight is best left as it is.
        """
        shape, is_conv = weight.tensor.shape, "Conv" in op
        if not _is_large_weight(weight) or (shape[1] < _FEW_CHANNELS if is_conv else len(shape) != 2):
            return None
        last = len(shape) - 1
        matrix = self("Transpose", weight, perm=(*range(2, last + 1), 1, 0)) if is_conv else weight
        depth, columns = math.prod(matrix.tensor.shape[:-1]), matrix.tensor.shape[-1]
        packs = attributes.get("group", 1) == 1 and pads_little(columns, depth, WORD)

        def make() -> list[Edge]:
            views = []
            if packs:
                packed = packed_bytes(self, self("Transpose", self.reshape(matrix, depth, columns)))
                views.append(self("Unpack", packed, depth=depth, columns=columns))
            if is_conv:
                views += [self.reshape(view, *matrix.tensor.shape) for view in views]
                views.append(self("Transpose", (matrix, *views)[-1], perm=(last, last - 1, *range(last - 1))))
            for view in views:  # They are known, but folding them would undo the layout.
                view.node = view.folded
            return views[-1:]

        return next(iter(self.shared((weight.view_key(), is_conv, packs), make)), None)

    def _in_blocks(self, matrix: Dequantised) -> BlockMatrix | None:
        if (key := matrix.key()) not in self._matrices:
            self._matrices[key] = in_blocks(self, matrix)
        return self._matrices[key]

    def _product(self, x: Edge, w: Edge, bias: Edge | None, settings: Mapping[str, Attribute]) -> Edge | None:
        """Returns a MatMul or a Gemm with a dequantised matrix, as a product of integers or of blocks."""
        weights = dequantised(w) if _is_large_weight(w) and w.tensor.rank == 2 else None
        if not weights or settings.get("transA") or x.tensor.known:
            return None
        if settings.get("transB"):
            weights = weights.transposed()
        inputs = _uniformly_dequantised(x, w.tensor.shape[bool(settings.get("transB"))])
        if inputs and weights.is_uniform_across(1):
            codes = weights.oriented(self, weights.codes)
            sums = self("MatMulInteger", inputs.codes, codes, inputs.zero, weights.zero)
            y = self._rescaled(sums, inputs, weights, ())
        elif matrix := self._in_blocks(weights.transposed()):
            y = matrix.product(self, self.cast(x, "float32"), rounds_inputs=False)
        else:
            return None
        alpha, beta = (cast(float, settings.get(name, 1.0)) for name in ("alpha", "beta"))
        addend = scaled(self, self.cast(bias, "float32"), beta) if bias and beta else None
        return add_optional(self, scaled(self, y, alpha), addend)

    def _convolution(self, conv: FlatNode, x: Edge, w: Edge, bias: Edge | None) -> Edge | None:
        """Returns a Conv of dequantised images and filters as a convolution of integers."""
        filters = dequantised(w) if _is_large_weight(w) else None
        images = _uniformly_dequantised(x, math.prod(w.tensor.shape[1:])) if filters else None
        if not (filters and images and filters.is_uniform_across(0)):
            return None
        spatial = (1,) * (w.tensor.rank - 2)
        sums = self("ConvInteger", images.codes, filters.codes, images.zero, filters.zero, **conv.attributes)
        if conv.checks and sums.node:  # It checks the same sizes.
            sums.node.checks, conv.checks = conv.checks, None
            self.checking.append(sums.node)
        addend = bias and self.reshape(self.cast(bias, "float32"), -1, *spatial)
        return add_optional(self, self._rescaled(sums, images, filters, spatial), addend)

    def _rescaled(self, sums: Edge, left: Dequantised, right: Dequantised, after: tuple[int, ...]) -> Edge:
        """Returns the real values of sums of integers. The axes `after` follow that of `right`'s scales."""
        first, second = (self.cast(self.reshape(each.scale, -1, *after), "float32") for each in (left, right))
        return self("Mul", self.cast(sums, "float32"), self("Mul", first, second))

    def _look_up(self, data: Edge, indices: Edge, axis: int) -> Edge | None:
        """Returns rows of a dequantised table, and dequantises only those."""
        table = dequantised(data) if _is_large_weight(data) and data.tensor.rank == 2 else None
        if not table or axis % 2:
            return None
        if matrix := self._in_blocks(table):
            return matrix.look_up(self, indices)
        codes = self("Gather", table.oriented(self, table.codes), indices)
        settings = [setting for setting in (table.scale, table.zero) if setting]
        if table.axis is None or table.axis != table.swapped:  # The scales are one, or change along a row.
            if table.block:
                settings = [self("Gather", table.oriented(self, setting), indices) for setting in settings]
            return self("DequantizeLinear", codes, *settings, axis=-1, block_size=table.block)
        if table.block:
            return None
        scale, *zero = (self("Gather", self.reshape(setting, -1, 1), indices) for setting in settings)
        steps = self.cast(codes, "float32")
        steps = self("Sub", steps, self.cast(zero[0], "float32")) if zero else steps
        return self("Mul", steps, self.cast(scale, "float32"))


def _is_large_weight(edge: Edge) -> bool:
    return edge.tensor.known and edge.tensor.count > SMALL_WEIGHT


def _uniformly_dequantised(x: Edge, depth: int) -> Dequantised | None:
    """Returns the bytes behind `x`, if they share one scale and a sum of `depth` products cannot overflow."""
    found = dequantised(x)
    return found if found and found.axis is None and not found.swapped and depth <= _EXACT_DEPTH else None
