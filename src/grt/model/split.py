"""Splits a model into the skeleton that the cloud compiles and the weights that only the TEE gets."""

from collections.abc import Iterator, Mapping, Sequence

from gpustack import skeleton
from gpustack.compiler import compile_skeleton
from gpustack.compiler.ir import dependencies_first
from gpustack.compiler.memory import aligned
from gpustack.skeleton import Binding, Node, Skeleton, Slot
from grt.errors import InputError
from grt.model.graph import Graph, Operation
from grt.model.ports import Port
from grt.model.trace import Edge, Step, Trace
from grt.tensors import Array


class Split:
    """`inputs`, `outputs` and `weights()` are in the order that the compiled program has them."""

    def __init__(self, graph: Graph, operations: Sequence[Operation], bindings: tuple[Binding, ...]) -> None:
        trace = Trace(graph, operations, bindings)
        self._folder = trace.folder
        self.pins: Mapping[str, Array] = trace.pins
        self.inputs = tuple(map(_port, trace.inputs))
        self.outputs = tuple(map(_port, trace.outputs))
        for declared, computed in zip(graph.outputs, self.outputs, strict=True):
            if declared.dtype not in (computed.dtype, "undefined"):
                raise InputError(
                    f"the model declares output {declared.name!r} as {declared.dtype}, "
                    f"but computes it as {computed.dtype}"
                )

        steps = list(dependencies_first(_steps(trace.outputs), lambda step: _steps(step.edges())))
        used = [edge for step in steps for edge in step.edges()] + trace.outputs
        inputs = set(trace.inputs)
        self._weights = list(dict.fromkeys(edge for edge in used if not edge.step and edge not in inputs))

        plan = _number(skeleton.encode_signature(bindings), graph.opset, trace, self._weights, steps)
        self.skeleton = skeleton.encode(plan)
        _check_memory(plan, trace)

    def weights(self) -> Iterator[Array]:
        """Read or computed one at a time, little-endian and in C order. Treat them as read-only."""
        for edge in self._weights:
            yield self._folder.evaluate(edge.tensor, repr(edge.name))


def _port(edge: Edge) -> Port:
    return Port(edge.name, edge.tensor.dtype, edge.tensor.shape)


def _steps(edges: Sequence[Edge]) -> list[Step]:
    return [edge.step for edge in edges if edge.step]


def _slots(edges: Sequence[Edge]) -> tuple[Slot, ...]:
    return tuple(Slot(edge.tensor.dtype, edge.tensor.shape) for edge in edges)


def _number(signature: bytes, opset: int, trace: Trace, weights: list[Edge], steps: list[Step]) -> Skeleton:
    """Replaces every tensor by its number."""
    leaves = {edge: number for number, edge in enumerate(trace.inputs + weights)}
    first_output: dict[Step, int] = {}

    def number(edge: Edge) -> int:
        return first_output[edge.step] + edge.position if edge.step else leaves[edge]

    nodes, defined = [], len(leaves)
    for step in steps:
        inputs = tuple(number(source) if isinstance(source, Edge) else source for source in step.inputs)
        nodes.append(Node(step.op, inputs, step.outputs, step.attributes))
        first_output[step] = defined
        defined += step.outputs
    outputs = tuple(map(number, trace.outputs))
    return Skeleton(signature, opset, _slots(trace.inputs), _slots(weights), tuple(nodes), outputs)


def _check_memory(plan: Skeleton, trace: Trace) -> None:
    """Refuses here what the cloud would. Only a model that may be near the limit is planned to find out."""
    slots = plan.inputs + plan.weights + _slots(trace.outputs)
    fixed = sum(aligned(skeleton.tensor_size(slot.dtype, slot.shape)) for slot in slots)
    if fixed + trace.lowerer.stored_bytes > skeleton.MAX_MEMORY // 2:
        compile_skeleton(plan, gpu_id=0, cores=1)
