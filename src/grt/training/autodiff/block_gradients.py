"""Carries gradients back through a matrix that is quantised in blocks, and stays so."""

from grt.training.autodiff.forward_node import ForwardNode, Gradients
from grt.training.autodiff.symbols import Symbol


class BlockProductForm:
    """A product with a frozen, quantised matrix.

    Inference may round the inputs to bytes. Training does not, since a rounding has no gradient.
    """

    def __init__(self, node: ForwardNode) -> None:
        self._matrix = [part for part in node.inputs[1:] if part]
        self._depth = node.x.shape[-1]
        self._settings = {name: it for name, it in node.call.rest().items() if name != "rounds_inputs"}
        self.outputs = [node.x.op(node.op, *self._matrix, **self._settings)]

    def gradients(self, of_outputs: Gradients) -> list[Symbol | None]:
        (g,) = of_outputs
        settings = {name: it for name, it in self._settings.items() if name != "rows"}
        return [g and g.op("TransposedBlockProduct", *self._matrix, depth=self._depth, **settings)]
