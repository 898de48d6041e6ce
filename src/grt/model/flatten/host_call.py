"""Defines what the handler of a host operator is given.

A host operator, such as If or SequenceAt, is one that the host resolves itself while it flattens a model, so
that it never reaches a skeleton. `host_ops` lists them.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from gpustack.compiler.call import Call
from gpustack.skeleton import SkeletonError, UnsupportedOperator
from grt.errors import InputError
from grt.model.flatten.builder import FlatGraphBuilder
from grt.model.flatten.values import Edge, GraphValue, require_tensor
from grt.model.load.nodes import Body, Operation


class UnfitShapes(InputError):
    """A node is supported, but cannot take the shapes that it is given."""


class HostCall(NamedTuple):
    """One node of the model, as its handler sees it."""

    operation: Operation
    inputs: Sequence[GraphValue]
    attributes: Call  # any that the handler does not take is refused afterwards
    builder: FlatGraphBuilder
    run: Callable[[Body, Sequence[GraphValue]], list[GraphValue]]  # walks a subgraph in the node's scope
    expect: Callable[[int], None]  # refuses now if that many more nodes would pass the limit

    def input(self, position: int) -> GraphValue:
        """Returns an input of any kind, or None if it is left out."""
        return self.inputs[position] if position < len(self.inputs) else None

    def optional(self, position: int) -> Edge | None:
        """Returns an input that is a tensor, or None if it is left out."""
        return None if self.input(position) is None else require_tensor(self.input(position))

    def tensor(self, position: int, rank: int | None = None) -> Edge:
        """Returns an input that must be a tensor, and must have `rank` axes if that is given."""
        edge = self.optional(position)
        if edge is None:
            raise SkeletonError(f"input {position} is missing")
        if rank not in (None, edge.tensor.rank):
            raise UnsupportedOperator(
                f"input {position} must have {rank} axes, not shape {list(edge.tensor.shape)}"
            )
        return edge

    def require_defaults(self, **defaults: int) -> None:
        """Takes attributes that are implemented only for their default value, and refuses any other."""
        for name, default in defaults.items():
            given = self.attributes.integer(name, default)
            if given != default:
                raise UnsupportedOperator(
                    f"{name}={given} is not supported; use the model as it was exported"
                )

    def body(self, name: str, inputs: int) -> Body:
        """Returns the subgraph in attribute `name`, which must take that many inputs."""
        if name not in self.operation.graphs:
            raise UnsupportedOperator(f"attribute {name} is missing")
        body = self.operation.graphs[name].body
        if len(body.inputs) != inputs:
            raise SkeletonError(f"its {name} takes {len(body.inputs)} inputs, and is given {inputs}")
        return body


class HostOperator(NamedTuple):
    """A row of the table of host operators. The handler returns the node's outputs."""

    handler: Callable[[HostCall], Sequence[GraphValue]]
    max_inputs: int | None = None
