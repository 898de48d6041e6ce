"""The table of operators that the host carries out itself, so that they never reach a skeleton."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from gpustack.compiler.call import Call
from gpustack.skeleton import SkeletonError, UnsupportedOperator
from grt.model.flatten.builder import FlatGraphBuilder
from grt.model.flatten.values import Edge, Held, edge_of
from grt.model.load.nodes import Body, Operation


class HostCall(NamedTuple):
    """One node, as its handler sees it."""

    operation: Operation
    inputs: Sequence[Held]
    attributes: Call  # whichever is not taken is refused
    builder: FlatGraphBuilder
    run: Callable[[Body, Sequence[Held]], list[Held]]  # one of its graphs, within the node's scope
    expect: Callable[[int], None]  # refuses now if that many more nodes would pass the limit

    def input(self, position: int) -> Held:
        return self.inputs[position] if position < len(self.inputs) else None

    def optional(self, position: int) -> Edge | None:
        return None if self.input(position) is None else edge_of(self.input(position))

    def body(self, name: str, inputs: int) -> Body:
        if name not in self.operation.graphs:
            raise UnsupportedOperator(f"attribute {name} is missing")
        body = self.operation.graphs[name].body
        if len(body.inputs) != inputs:
            raise SkeletonError(f"its {name} takes {len(body.inputs)} inputs, and is given {inputs}")
        return body


Handler = Callable[[HostCall], Sequence[Held]]


class HostOperator(NamedTuple):
    handler: Handler
    most_inputs: int | None


HOST_OPERATORS: dict[str, HostOperator] = {}


def on_host(name: str, most_inputs: int | None = None) -> Callable[[Handler], Handler]:
    def register(handler: Handler) -> Handler:
        HOST_OPERATORS[name] = HostOperator(handler, most_inputs)
        return handler

    return register
