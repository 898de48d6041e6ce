"""Defines what a name in an ONNX graph stands for while the host flattens it: a tensor or a sequence."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from gpustack.compiler.ir import Tensor
from gpustack.compiler.topological_order import dependencies_first
from gpustack.skeleton import Attribute, SkeletonError, Structural


@dataclass(eq=False, slots=True)
class Edge:
    """A tensor of the flat graph. It has a node only if the GPU computes it."""

    name: str
    tensor: Tensor
    node: FlatNode | None = None
    position: int = 0  # among its node's outputs
    folded: FlatNode | None = None  # the node that a known tensor was folded from

    def view_key(self) -> Hashable:
        """Returns a key that is the same for all edges that are the same view of a buffer."""
        return self.tensor.buffer, self.tensor.offset, self.tensor.shape, self.tensor.strides


class CheckOrigin(NamedTuple):
    """What to tell the user if one of a node's checks of sizes fails in a run."""

    where: str  # the model's node
    reason: str = ""  # replaces the sizes that were found
    bound: str | None = None  # the name of the bound, if that is the upper limit


@dataclass(eq=False, slots=True)
class FlatNode:
    """One operator that the GPU computes."""

    op: str
    opset: int
    inputs: Sequence[Edge | Structural | None]
    attributes: dict[str, Attribute]
    outputs: int
    number: int = 0  # counts the nodes as they are added
    branch: int = 0  # see `branching`
    checks: CheckOrigin | None = None  # If it checks sizes, it is kept even if nothing uses its results.

    def edges(self) -> list[Edge]:
        return [source for source in self.inputs if isinstance(source, Edge)]


class TensorSequence(NamedTuple):
    """An ONNX sequence. Only the host knows of it: the skeleton has just its tensors."""

    dtype: str
    edges: tuple[Edge, ...]


class Unknown:
    """The result of a node that failed, when the walk goes on past it to find other obstacles."""


class UncheckableNode(SkeletonError):
    """A node cannot be checked until an obstacle before it is gone."""


# None is an input that is left out, or an optional with no value.
GraphValue = Edge | TensorSequence | Unknown | None


def require_tensor(value: GraphValue) -> Edge:
    if isinstance(value, Edge):
        return value
    raise _mismatch(value, "a tensor")


def require_sequence(value: GraphValue) -> TensorSequence:
    if isinstance(value, TensorSequence):
        return value
    raise _mismatch(value, "a sequence")


def _mismatch(value: GraphValue, wanted: str) -> SkeletonError:
    if isinstance(value, Unknown):
        return UncheckableNode()
    found = "nothing" if value is None else "a tensor" if isinstance(value, Edge) else "a sequence"
    return SkeletonError(f"it is given {found} where it needs {wanted}")


def nodes_behind(edges: Iterable[Edge], kept: Iterable[FlatNode] = ()) -> list[FlatNode]:
    """Returns the nodes that compute these tensors, and those in `kept`, each after all that it needs."""

    def producers(tensors: Iterable[Edge]) -> list[FlatNode]:
        return [edge.node for edge in tensors if edge.node]

    roots = [*producers(edges), *(node for node in kept if node.checks)]
    return list(dependencies_first(roots, lambda node: producers(node.edges())))
