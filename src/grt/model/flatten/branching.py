"""Builds the parts of a flat graph that run only if a condition on data holds, for If and Loop.

A recording is a straight line, so it holds every branch. A *branch* is a cell of the size table that is 1 if
it is taken. Jobs that only one branch needs do nothing in the other runs.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from gpuspec.sizes import last_cell
from gpustack.skeleton import SkeletonError
from grt.model.flatten.builder import FlatGraphBuilder
from grt.model.flatten.items import is_fixed
from grt.model.flatten.values import Edge, GraphValue, TensorSequence, Unknown, require_tensor


class Fork(NamedTuple):
    """The sizes, each 0 or 1, of the branches in which a condition holds and in which it does not."""

    taken: int
    other: int


class CannotMerge(SkeletonError):
    """The results of two branches differ in more than their sizes."""


def decide(g: FlatGraphBuilder, condition: Edge, decides: str) -> bool | None:
    """Returns the value of a boolean if it is the same in every run. `decides` says what it is needed for."""
    if condition.tensor.known or not g.follows_data:
        return bool(g.known_integer(condition, {"bool"}, decides))
    if condition.tensor.dtype != "bool":
        raise SkeletonError(f"{condition.name!r} is {condition.tensor.dtype}, not bool")
    (item,) = g.items(g.reshape(condition))
    return bool(item) if is_fixed(item) else None


def fork(g: FlatGraphBuilder, condition: Edge) -> Fork:
    taken, other = (g.define_size(edge, 0, 1) for edge in (condition, g("Not", condition)))
    return Fork(taken, other)


@contextmanager
def inside(g: FlatGraphBuilder, branch: int) -> Iterator[None]:
    """Puts the nodes that are added in this block into a branch of a `Fork`."""
    outer = g.branch
    g.branch = last_cell(branch)
    try:
        yield
    finally:
        g.branch = outer


def merge(g: FlatGraphBuilder, branches: Fork, taken: GraphValue, other: GraphValue) -> GraphValue:
    """Returns the value that is `taken` in the first branch, and `other` in the second."""
    if taken is other:
        return taken
    if isinstance(taken, Unknown) or isinstance(other, Unknown):
        return Unknown()
    require_alike(taken, other)
    if isinstance(taken, TensorSequence) and isinstance(other, TensorSequence):
        pairs = zip(taken.edges, other.edges, strict=True)
        return TensorSequence(taken.dtype, tuple(g("Merge", branches, *pair) for pair in pairs))
    merged = g("Merge", branches, require_tensor(taken), require_tensor(other))
    merged.name = require_tensor(taken).name
    return merged


def require_alike(first: GraphValue, second: GraphValue) -> None:
    """Raises CannotMerge unless two values have the same kind, type and rank."""
    if not (isinstance(first, Unknown) or isinstance(second, Unknown)) and _kind(first) != _kind(second):
        raise CannotMerge(f"it gives {_kind(first)} in one case, and {_kind(second)} in the other")


def _kind(value: GraphValue) -> str:
    if isinstance(value, Edge):
        return f"a {value.tensor.dtype} tensor of rank {value.tensor.rank}"
    if isinstance(value, TensorSequence):
        return (
            f"a sequence of {len(value.edges)} tensors of ranks {[edge.tensor.rank for edge in value.edges]}"
        )
    return "nothing"
