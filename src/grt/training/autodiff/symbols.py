"""Defines `Symbol`, a tensor whose arithmetic adds ONNX operators to a flattened model.

It lets the gradient rules, the losses and the optimisers be written as formulas: `x * y + 1` computes
nothing, but adds a Mul and an Add to the graph. It is unrelated to the tunnel's symbols.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from numpy.typing import ArrayLike

from gpuspec.shaders import Shape
from gpustack.skeleton import Attribute
from grt.model.flatten.builder import FlatGraphBuilder
from grt.model.flatten.values import Edge

OPSET = 18  # that of the operators which training writes; a Symbol's builder must be made with it


class Symbol:
    """A tensor in a graph being built. As operands, numbers take its type, and lists are integers."""

    def __init__(self, builder: FlatGraphBuilder, edge: Edge) -> None:
        self.builder, self.edge = builder, edge
        self.shape: Shape = edge.tensor.shape
        self.dtype: str = edge.tensor.dtype
        self.rank, self.count = len(self.shape), math.prod(self.shape)

    def op(self, op: str, *others: Symbol | float | Sequence[int], **attributes: Attribute) -> Symbol:
        """Applies an operator to this tensor and `others`. The builder lifts numbers and lists."""
        operands = [other.edge if isinstance(other, Symbol) else other for other in others]
        return Symbol(self.builder, self.builder(op, self.edge, *operands, **attributes))

    def constant(self, value: ArrayLike) -> Symbol:
        """Returns a float32 constant in the same graph."""
        return Symbol(self.builder, self.builder.literal(value, "float32"))

    def indices(self, value: ArrayLike) -> Symbol:
        """Returns an int64 constant in the same graph."""
        return Symbol(self.builder, self.builder.literal(value))

    def known_number(self) -> float | None:
        """Returns the value of a constant that is one number, or else None."""
        if not self.edge.tensor.known or self.count != 1:
            return None
        return float(self.builder.folder.evaluate_now(self.edge.tensor, repr(self.edge.name)).item())

    def zeros(self, shape: Shape) -> Symbol:
        """Returns zeros that a job writes. As a constant, they would be stored and sent as a weight."""
        first = self.select(dict.fromkeys(range(self.rank), range(1))).reshape().expand(shape)
        return (first < first).where(first)

    def cast(self, dtype: str) -> Symbol:
        return self if dtype == self.dtype else Symbol(self.builder, self.builder.cast(self.edge, dtype))

    def __add__(self, other: Symbol | float) -> Symbol:
        return self.op("Add", other)

    def __sub__(self, other: Symbol | float) -> Symbol:
        return self.op("Sub", other)

    def __rsub__(self, other: float) -> Symbol:
        return Symbol(self.builder, self.builder("Sub", other, self.edge))

    def __mul__(self, other: Symbol | float) -> Symbol:
        return self if other == 1 else self.op("Mul", other)

    def __truediv__(self, other: Symbol | float) -> Symbol:
        return self.op("Div", other)

    def __matmul__(self, other: Symbol) -> Symbol:
        return self.op("MatMul", other)

    def __neg__(self) -> Symbol:
        return self.op("Neg")

    def __lt__(self, other: Symbol | float) -> Symbol:
        return self.op("Less", other)

    def __gt__(self, other: Symbol | float) -> Symbol:
        operand = other.edge if isinstance(other, Symbol) else other
        return Symbol(self.builder, self.builder("Less", operand, self.edge))

    def where(self, if_true: Symbol | float, if_false: Symbol | float = 0) -> Symbol:
        """Chooses between two values, element by element, with this boolean tensor as the condition."""
        return self.op("Where", if_true, if_false)

    def reshape(self, *shape: int) -> Symbol:
        return self if shape == self.shape else Symbol(self.builder, self.builder.reshape(self.edge, *shape))

    def transpose(self, *order: int) -> Symbol:
        return self.op("Transpose", perm=order)

    def swap(self, first: int, second: int) -> Symbol:
        order = list(range(self.rank))
        order[first], order[second] = order[second], order[first]
        return self.transpose(*order)

    def expand(self, shape: Shape) -> Symbol:
        return self if shape == self.shape else self.op("Expand", shape)

    def select(self, ranges: Mapping[int, range]) -> Symbol:
        """Slices each axis in `ranges` to its range, whose step must be positive."""
        if all(part == range(self.shape[axis]) for axis, part in ranges.items()):
            return self
        starts = [part.start for part in ranges.values()]
        stops = [part.stop for part in ranges.values()]
        steps = [part.step for part in ranges.values()]
        return self.op("Slice", starts, stops, list(ranges), steps)

    def pad_to(self, before: Sequence[int], lengths: Sequence[int], filler: float = 0) -> Symbol:
        """Pads or crops the last axes to `lengths`. `before` pads their starts, or crops them if negative."""
        leading = self.rank - len(lengths)
        after = [new - old - gap for new, old, gap in zip(lengths, self.shape[leading:], before, strict=True)]
        no_pads = [0] * leading
        pads = [*no_pads, *before, *no_pads, *after]
        return self.op("Pad", pads, filler) if any(pads) else self

    def sum(self, axes: Sequence[int]) -> Symbol:
        """Sums over these axes, and keeps them with size 1."""
        if 0 in axes and len(axes) > 1:  # each example first, which the GPU's cores can share
            return self.sum([axis for axis in axes if axis]).sum([0])
        return self.op("ReduceSum", axes) if axes else self

    def summed_to(self, shape: Shape) -> Symbol:
        """Sums over the axes along which `shape` was broadcast to this tensor's."""
        lined_up = (1,) * (self.rank - len(shape)) + shape
        axes = [axis for axis in range(self.rank) if lined_up[axis] != self.shape[axis]]
        return self.sum(axes).reshape(*shape)


def concat(parts: Sequence[Symbol], axis: int = 0) -> Symbol:
    return parts[0].op("Concat", *parts[1:], axis=axis) if len(parts) > 1 else parts[0]
