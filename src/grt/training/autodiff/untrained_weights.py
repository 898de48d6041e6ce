"""Tells a layer's weights from the other constants of a forward pass, for `backward`.

Weights that are neither trained nor frozen would stay as they are without the user knowing. Masks, scale
factors and the tables of a position encoding are meant to stay.
"""

from collections.abc import Callable

from gpustack.compiler.topological_order import dependencies_first
from grt.model.flatten.values import Edge, FlatNode
from grt.training.parameters import WEIGHTS_AT
from grt.training.transformer_layers import NORMS, RECURRENT, WAVES

# The operators whose float constants are weights. Those of other operators that have a rule are not.
LAYERS = frozenset((*WEIGHTS_AT, *NORMS, *RECURRENT, "Einsum", "Gather"))


def possible_weights(node: FlatNode) -> list[Edge]:
    """Returns a node's inputs, less a recurrent layer's initial states, which exporters store as zeros."""
    inputs = [*node.inputs[:5], *node.inputs[7:]] if node.op in RECURRENT else node.inputs
    return [edge for edge in inputs if isinstance(edge, Edge)]


def holds_unfrozen_weights(edge: Edge, is_frozen: Callable[[str], bool]) -> bool:
    """Returns whether a tensor is a float constant made from stored weights that are not frozen.

    The zeros that an exporter broadcasts from one number, for a layer with no bias, are no weights.
    """

    def may_hold_weights(edge: Edge) -> bool:  # unlike a factor, a mask, a size or an index
        return (
            edge.tensor.count > 1 and edge.tensor.dtype not in ("bool", "int64") and not is_frozen(edge.name)
        )

    def sources(edge: Edge) -> list[Edge]:
        if not edge.folded or edge.folded.op in WAVES:
            return []
        operands = edge.folded.edges()[: 1 if edge.folded.op == "CastLike" else None]  # the other is a type
        return list(filter(may_hold_weights, operands))

    if not edge.tensor.known or "float" not in edge.tensor.dtype or not may_hold_weights(edge):
        return False
    return any(not source.folded for source in dependencies_first([edge], sources))
