"""Defines `Symbol`, a tensor whose arithmetic adds ONNX operators to a flattened model."""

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
    """A tensor in a graph that is being built. As operands, numbers become float32 and lists integers."""

    def __init__(self, builder: FlatGraphBuilder, edge: Edge) -> None:
        self.builder, self.edge = builder, edge
        self.shape: Shape = edge.tensor.shape
        self.rank, self.count = len(self.shape), math.prod(self.shape)

    def op(self, op: str, *others: Symbol | float | Sequence[int], **attributes: Attribute) -> Symbol:
        """Applies an operator to this tensor and `others`. The builder lifts numbers and lists."""
        operands = [other.edge if isinstance(other, Symbol) else other for other in others]
        return Symbol(self.builder, self.builder(op, self.edge, *operands, **attributes))

    def constant(self, value: ArrayLike) -> Symbol:
        """Returns a float32 constant in the same graph."""
        return Symbol(self.builder, self.builder.literal(value, "float32"))

    def __add__(self, other: Symbol | float) -> Symbol:
        return self.op("Add", other)

    def __sub__(self, other: Symbol | float) -> Symbol:
        return self.op("Sub", other)

    def __rsub__(self, other: float) -> Symbol:
        return self.constant(other) - self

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
        return (other if isinstance(other, Symbol) else self.constant(other)) < self

    def choose(self, yes: Symbol | float, no: Symbol | float = 0) -> Symbol:
        return self.op("Where", yes, no)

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
        starts, stops, steps = zip(*((it.start, it.stop, it.step) for it in ranges.values()), strict=True)
        return self.op("Slice", starts, stops, list(ranges), steps)

    def framed(self, before: Sequence[int], lengths: Sequence[int], filler: float = 0) -> Symbol:
        """Pads or crops the last axes to these lengths. A negative `before` crops the start."""
        kept = self.rank - len(lengths)
        after = [new - old - gap for new, old, gap in zip(lengths, self.shape[kept:], before, strict=True)]
        pads = [*[0] * kept, *before, *[0] * kept, *after]
        return self.op("Pad", pads, filler) if any(pads) else self

    def sum(self, axes: Sequence[int]) -> Symbol:
        """Sums over these axes, and keeps them with size 1."""
        if 0 in axes and len(axes) > 1:  # each example first, which the GPU's cores can share
            return self.sum([axis for axis in axes if axis]).sum([0])
        return self.op("ReduceSum", axes) if axes else self

    def summed_to(self, shape: Shape) -> Symbol:
        """Sums over the axes along which `shape` was broadcast to this tensor's."""
        lined_up = (1,) * (self.rank - len(shape)) + shape
        return self.sum([axis for axis in range(self.rank) if lined_up[axis] != self.shape[axis]]).reshape(
            *shape
        )


def joined(parts: Sequence[Symbol], axis: int = 0) -> Symbol:
    return parts[0].op("Concat", *parts[1:], axis=axis) if parts[1:] else parts[0]
