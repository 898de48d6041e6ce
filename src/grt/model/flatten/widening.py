"""Leaves to the GPU the widening of large narrow weights, which folding would do on the host.

While a graph is flattened, such a tensor is known like any other, so it can still decide a shape. Afterwards
the nodes that it was folded from are put back, and the compiler runs those in each inference. The choice
depends only on types and shapes, and never on a weight's values.
"""

from collections.abc import Sequence
from typing import NamedTuple

from gpuspec.shaders import ITEM_SIZES
from gpustack.compiler.dtypes import ONNX_CODES
from gpustack.compiler.topological_order import dependencies_first
from gpustack.skeleton import SMALL_WEIGHT
from grt.model.flatten.values import Edge, FlatNode, nodes_behind

_NARROW = frozenset({"int8", "uint8", "int16", "uint16", "float16", "bfloat16"})
_CONVERSIONS = frozenset({"Cast", "CastLike", "DequantizeLinear"})
# These cost about as much as reading their result. What any other operator makes of a weight is folded.
_CHEAP = _CONVERSIONS | {
    *("Add", "Div", "Floor", "Mul", "Sub"),
    *("Concat", "Flatten", "Identity", "Reshape", "Slice", "Split", "Squeeze", "Transpose", "Unsqueeze"),
}
_MAX_PARTS = 8  # A smaller part of a widened weight is folded, since the GPU would widen the whole.


class _NarrowWeight(NamedTuple):
    """The narrow weight behind a known tensor."""

    elements: int
    item_size: int


def restore_widening(outputs: Sequence[Edge], checking: Sequence[FlatNode]) -> bool:
    """Gives nodes back to the widened weights behind `outputs`, and returns whether there were any."""
    used = [*outputs, *(edge for node in nodes_behind(outputs, checking) for edge in node.edges())]
    widened: dict[Edge, _NarrowWeight] = {}
    for edge in dependencies_first(used, _folded_from):
        if edge.folded and (stored := _stored_behind(edge, edge.folded, widened)):
            widened[edge] = stored

    def wider_than_stored(edges: Sequence[Edge]) -> list[Edge]:
        return [edge for edge in edges if edge in widened and _wider(edge, widened[edge])]

    def needs(edge: Edge) -> list[Edge]:
        return wider_than_stored(_folded_from(edge))

    restored = list(dependencies_first(wider_than_stored(used), needs))
    for edge in restored:
        edge.node = node = edge.folded
        # CastLike's second input, which may not be a weight, gives only the type.
        if node and node.op == "CastLike":
            node.op, node.inputs = "Cast", node.inputs[:1]
            node.attributes["to"] = ONNX_CODES[edge.tensor.dtype]
    return bool(restored)


def _folded_from(edge: Edge) -> list[Edge]:
    node = edge.folded
    return node.edges()[: 1 if node.op == "CastLike" else None] if node else []


def _stored_behind(edge: Edge, node: FlatNode, widened: dict[Edge, _NarrowWeight]) -> _NarrowWeight | None:
    tensor, sources = edge.tensor, _folded_from(edge)
    if tensor.count <= SMALL_WEIGHT or not sources:
        return None
    if node.op in _CHEAP and (earlier := [widened[source] for source in sources if source in widened]):
        largest = max(earlier)
        return largest if tensor.count * _MAX_PARTS >= largest.elements else None
    source = sources[0].tensor
    if node.op in _CONVERSIONS and source.dtype in _NARROW and "float" in tensor.dtype:
        return _NarrowWeight(source.count, ITEM_SIZES[source.dtype])
    return None


def _wider(edge: Edge, stored: _NarrowWeight) -> bool:
    return ITEM_SIZES[edge.tensor.dtype] > stored.item_size
