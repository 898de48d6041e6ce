"""Defines what a gradient rule receives and returns.

The rules themselves are in `gradients` and `convolution_gradients`.
"""

from collections.abc import Callable, Sequence

from gpustack.compiler.call import Call
from grt.model.flatten.builder import FlatGraphBuilder
from grt.model.flatten.values import Edge, FlatNode
from grt.training.autodiff.symbols import Symbol


class ForwardNode:
    """One node of the forward pass, which the compiler has accepted.

    `x` is its first input, and `y` its result. `call` gives its attributes, each of which can be taken once.
    """

    def __init__(self, builder: FlatGraphBuilder, node: FlatNode, result: Edge) -> None:
        self.op, self.opset = node.op, node.opset
        self.inputs = [
            Symbol(builder, source) if isinstance(source, Edge) else None for source in node.inputs
        ]
        self.x = self.input(0)
        self.y = Symbol(builder, result)
        arguments = [source.tensor if isinstance(source, Edge) else source for source in node.inputs]
        self.call = Call(node.opset, arguments, node.attributes)

    def input(self, position: int) -> Symbol:
        if (symbol := self.optional(position)) is None:
            raise ValueError(f"{self.op} has no input {position}")
        return symbol

    def optional(self, position: int) -> Symbol | None:
        """Returns an input, or None if it is left out or structural."""
        return self.inputs[position] if position < len(self.inputs) else None


# A rule takes the gradient of a node's result, and returns the gradients of its first inputs.
Rule = Callable[[ForwardNode, Symbol], Sequence[Symbol]]
