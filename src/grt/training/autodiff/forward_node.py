"""Defines what a gradient rule receives and returns.

The rules themselves are in the modules that `backward` lists.
"""

from collections.abc import Callable, Container, Mapping, Sequence

from gpustack.compiler.call import Call
from grt.model.flatten.builder import FlatGraphBuilder
from grt.model.flatten.values import Edge, FlatNode
from grt.training.autodiff.symbols import Symbol


class ForwardNode:
    """One node of the forward pass, which the compiler has accepted.

    `x` is its first input, and `y` its first result. `call` gives its attributes, each of which can be taken
    once. `results` has its outputs that are in use, by position, and `name` is that of the first of them.
    """

    def __init__(
        self,
        builder: FlatGraphBuilder,
        node: FlatNode,
        results: Edge | Mapping[int, Edge],
        needs_gradient: Container[Edge] = (),
    ) -> None:
        self.op, self.opset, self.attributes = node.op, node.opset, node.attributes
        self.inputs = [
            Symbol(builder, source) if isinstance(source, Edge) else None for source in node.inputs
        ]
        self._builder, self._node, self._needs_gradient = builder, node, needs_gradient
        self._results = {results.position: results} if isinstance(results, Edge) else dict(results)
        self.name = self._results[min(self._results)].name
        arguments = [source.tensor if isinstance(source, Edge) else source for source in node.inputs]
        self.call = Call(node.opset, arguments, node.attributes, node.outputs)

    @property
    def x(self) -> Symbol:
        return self.input(0)

    @property
    def y(self) -> Symbol:
        return self.output(0)

    def input(self, position: int) -> Symbol:
        if (symbol := self.optional(position)) is None:
            raise ValueError(f"{self.op} has no input {position}")
        return symbol

    def optional(self, position: int) -> Symbol | None:
        """Returns an input, or None if it is left out or structural."""
        return self.inputs[position] if position < len(self.inputs) else None

    def needs_gradient(self, position: int) -> bool:
        """Returns whether an input is a float tensor that depends on one which is trained."""
        symbol = self.optional(position)
        return symbol is not None and symbol.edge in self._needs_gradient

    def output(self, position: int) -> Symbol:
        """Returns one of the node's outputs, even if the model does not use it."""
        if position not in self._results:
            self._results[position] = self._builder.output_of(self._node, position)
        return Symbol(self._builder, self._results[position])

    def applied_to(self, x: Symbol) -> Symbol:
        """Returns the first result of the same operator, with `x` in place of the first input."""
        return Symbol(self._builder, self._builder.repeat(self._node, x.edge))


# The gradients of a node's first inputs. None means that no gradient flows to that input. An input past the
# end of the list cannot be trained.
Gradients = Sequence[Symbol | None]

# A rule takes the gradient of a node's first result.
Rule = Callable[[ForwardNode, Symbol], Gradients]

# A joint rule takes the gradient of each of a node's results, which is None where the loss does not use it.
JointRule = Callable[[ForwardNode, Gradients], Gradients]
