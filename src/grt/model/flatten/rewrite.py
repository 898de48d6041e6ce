"""Makes a host operator of a rule that rewrites a node as operators that the GPU has.

A rule is given the graph's builder, `g`, and the node. It returns the node's output, or a sequence of its
outputs with None for any that it does not implement.
"""

from collections.abc import Callable, Sequence

from gpustack.skeleton import UnsupportedOperator
from grt.model.flatten.builder import FlatGraphBuilder
from grt.model.flatten.host_call import HostCall, HostOperator
from grt.model.flatten.values import Edge

Rule = Callable[[FlatGraphBuilder, HostCall], Edge | Sequence[Edge | None]]

_OPSET = 23


def rewrite(rule: Rule, max_inputs: int | None = None) -> HostOperator:
    """Returns the host operator that applies `rule`, and refuses a node that wants an output it lacks."""

    def handler(node: HostCall) -> Sequence[Edge | None]:
        names = node.operation.outputs
        with node.builder.expanding(names[0], _OPSET):
            returned = rule(node.builder, node)
        results = [returned] if isinstance(returned, Edge) else returned
        for position, (name, result) in enumerate(zip(names, results, strict=False)):
            if name and result is None:
                raise UnsupportedOperator(f"output {position} is not supported")
        return results

    return HostOperator(handler, max_inputs)


def add_optional(g: FlatGraphBuilder, x: Edge, bias: Edge | None) -> Edge:
    return x if bias is None else g("Add", x, bias)


def scaled(g: FlatGraphBuilder, x: Edge, factor: float) -> Edge:
    return x if factor == 1 else g("Mul", x, factor)
