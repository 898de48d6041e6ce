"""Flattens If, and builds for loops too the parts of a flat graph that run only if a condition holds.

A recording is a straight line, so it holds every branch. A *branch* is a cell of the size table that is 1 if
it is taken. Jobs that only one branch needs do nothing in the other runs.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from gpuspec.size_formulas import Evaluator
from gpuspec.sizes import VaryingSize, last_cell
from gpustack.compiler.dtypes import BOOLEANS
from gpustack.skeleton import SkeletonError
from grt.model.flatten.builder import FlatGraphBuilder
from grt.model.flatten.host_call import HostCall, HostOperator, UnfitShapes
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
        return bool(g.known_integer(condition, BOOLEANS, decides))
    if condition.tensor.dtype != "bool":
        raise SkeletonError(f"{condition.name!r} is {condition.tensor.dtype}, not bool")
    (item,) = g.items(g.reshape(condition))
    return bool(item) if is_fixed(item) else None


def split_on(g: FlatGraphBuilder, condition: Edge) -> Fork:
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


def branch(node: HostCall) -> Sequence[GraphValue]:
    """Flattens an If: only the branch that is taken, if that is the same in every run, and else both."""
    g, condition = node.builder, require_tensor(node.input(0))
    bodies = "then_branch", "else_branch"
    taken = decide(g, condition, "the branch")
    if taken is not None:
        return node.run(node.body(bodies[not taken], 0), ())
    fork = split_on(g, condition)
    results: dict[int, list[GraphValue]] = {}
    refusal = None
    for cell, body in zip(fork, bodies, strict=True):
        try:
            with inside(g, cell):
                results[cell] = node.run(node.body(body, 0), ())
        except UnfitShapes as error:  # Exporters guard with an If what works only for some shapes.
            if refusal:
                raise refusal from None
            refusal = error
    if refusal:
        return _insist_on(
            g, *results.popitem(), f"it takes a branch that fails for these shapes, at {refusal}"
        )
    pairs = list(zip(*results.values(), strict=False))
    try:
        for pair in pairs:
            require_alike(*pair)
    except CannotMerge as error:
        (item,) = g.items(g.reshape(condition))
        if not isinstance(item, VaryingSize):
            g.known_integer(condition, BOOLEANS, f"the branch ({error})")
            raise
        # This is how PyTorch exports a squeeze of a size that may be 1. Large sizes are the usual case.
        usual = fork[not Evaluator({cell.number: cell.high for cell in g.lowerer.cells})(item)]
        return _insist_on(g, usual, results[usual], f"one recording cannot follow both branches: {error}")
    return [merge(g, fork, *pair) for pair in pairs]


def _insist_on(g: FlatGraphBuilder, taken: int, results: list[GraphValue], reason: str) -> list[GraphValue]:
    """Returns one branch's results, and has any run fail that takes the other."""
    g.require(taken, 1, 1, reason)
    return results


OPERATORS = {"If": HostOperator(branch, max_inputs=1)}
