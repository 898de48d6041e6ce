"""What a name in a graph stands for, once the shapes are fixed."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from gpustack.compiler.ir import Tensor, dependencies_first
from gpustack.skeleton import Attribute, SkeletonError, Structural


@dataclass(eq=False, slots=True)
class Edge:
    """A tensor of the graph. It has a step only if the GPU computes it."""

    name: str
    tensor: Tensor
    node: FlatNode | None = None
    position: int = 0  # among its step's outputs


@dataclass(eq=False, slots=True)
class FlatNode:
    op: str
    opset: int
    inputs: Sequence[Edge | Structural | None]
    attributes: dict[str, Attribute]
    outputs: int

    def edges(self) -> list[Edge]:
        return [source for source in self.inputs if isinstance(source, Edge)]


class TensorSequence(NamedTuple):
    """A sequence. Only the host knows of it: the skeleton has just its tensors."""

    dtype: str
    edges: tuple[Edge, ...]


class Unknown:
    """The result of a node that failed, when the walk goes on past it to find other obstacles."""


class UncheckableNode(SkeletonError):
    """A node cannot be checked until an obstacle before it is gone."""


GraphValue = (
    Edge | TensorSequence | Unknown | None
)  # None is an input that is left out, or an optional with no value


def require_tensor(held: GraphValue) -> Edge:
    if isinstance(held, Edge):
        return held
    raise _mismatch(held, "a tensor")


def require_sequence(held: GraphValue) -> TensorSequence:
    if isinstance(held, TensorSequence):
        return held
    raise _mismatch(held, "a sequence")


def _mismatch(held: GraphValue, wanted: str) -> SkeletonError:
    if isinstance(held, Unknown):
        return UncheckableNode()
    found = "nothing" if held is None else "a tensor" if isinstance(held, Edge) else "a sequence"
    return SkeletonError(f"it is given {found} where it needs {wanted}")


def nodes_behind(edges: Iterable[Edge]) -> list[FlatNode]:
    """Those that compute these tensors, each after its inputs."""

    def steps(of: Iterable[Edge]) -> list[FlatNode]:
        return [edge.node for edge in of if edge.node]

    return list(dependencies_first(steps(edges), lambda step: steps(step.edges())))
