"""Defines what a gradient rule receives and returns.

The rules themselves are in `gradients` and `convolution_gradients`.
"""

from collections.abc import Callable, Sequence

from gpustack.compiler.call import Call
from grt.model.flatten.builder import FlatGraphBuilder
from grt.model.flatten.values import Edge, FlatNode
from grt.training.autodiff.symbols import Symbol


class ForwardNode:
    """One operator of the forward pass, which the compiler has accepted."""

    def __init__(self, builder: FlatGraphBuilder, step: FlatNode, result: Edge) -> None:
        self.op, self.opset = step.op, step.opset
        self.inputs = [Symbol(builder, each) if isinstance(each, Edge) else None for each in step.inputs]
        self.x, self.y = self.input(0), Symbol(builder, result)
        arguments = [each.tensor if isinstance(each, Edge) else each for each in step.inputs]
        self.call = Call(step.opset, arguments, step.attributes)  # gives each attribute once

    def input(self, position: int) -> Symbol:
        if (symbol := self.optional(position)) is None:
            raise ValueError(f"{self.op} has no input {position}")
        return symbol

    def optional(self, position: int) -> Symbol | None:
        return self.inputs[position] if position < len(self.inputs) else None


# A rule takes the gradient of a node's result, and returns the gradients of its first inputs.
Rule = Callable[[ForwardNode, Symbol], Sequence[Symbol]]
