"""Splits a model into the skeleton that the cloud compiles and the weights that only the TEE gets."""

from collections.abc import Iterator, Mapping, Sequence

from gpustack import skeleton
from gpustack.compiler import compile_skeleton
from gpustack.compiler.memory_plan import aligned
from gpustack.skeleton import FixedInput, Node, Skeleton, SkeletonError, TensorSlot
from grt.errors import InputError
from grt.model.flatten.batch_norm_folding import fold_batch_norms
from grt.model.flatten.builder import FlatGraphBuilder
from grt.model.flatten.values import Edge, FlatNode, GraphValue, nodes_behind
from grt.model.flatten.walk import GraphWalker
from grt.model.load.graph import OnnxGraph
from grt.model.load.io import ValueInfo
from grt.tensors.arrays import Array, listing

UNSTAGED_KEY = "grt.unstaged_outputs"  # in a model's metadata, with one name on each line


class Split:
    """`inputs`, `outputs` and `weights()` are in the order that the compiled program has them."""

    def __init__(
        self,
        builder: FlatGraphBuilder,
        opset: int,
        bindings: tuple[FixedInput, ...],
        results: Sequence[tuple[str, Edge]],
        entries: Sequence[Sequence[str]] = (),
    ) -> None:
        outputs = [edge for _, edge in results]
        fold_batch_norms(outputs, builder.lowerer)

        self._folder = builder.folder
        self.pins: Mapping[str, Array] = builder.pins
        self.inputs = tuple(_port(edge.name, edge) for edge in builder.inputs)
        self.outputs = tuple(_port(name, edge) for name, edge in results)

        steps = nodes_behind(outputs)
        used = [edge for step in steps for edge in step.edges()] + outputs
        inputs = set(builder.inputs)
        self._weights = list(dict.fromkeys(edge for edge in used if not edge.node and edge not in inputs))

        nodes, numbers = _number(opset, builder.inputs + self._weights, steps, outputs)
        input_spec = skeleton.encode_input_spec(bindings)
        plan = Skeleton(
            input_spec,
            opset,
            _slots(builder.inputs),
            _slots(self._weights),
            nodes,
            numbers,
            _positions(entries, self.outputs),
        )
        self.skeleton = skeleton.encode(plan)
        _check_memory(plan, _slots(outputs), builder.lowerer.stored_bytes)
        self._folder.check_cost(edge.tensor for edge in self._weights)
        self._folder.check_indices((edge.tensor, repr(edge.name)) for edge in self._weights)

    def weights(self) -> Iterator[Array]:
        """Read or computed one at a time, little-endian and in C order. Treat them as read-only."""
        for edge in self._weights:
            yield self._folder.evaluate(edge.tensor, repr(edge.name))


def split_graph(
    graph: OnnxGraph, bindings: tuple[FixedInput, ...], entries: Sequence[Sequence[str]] = ()
) -> Split:
    opset, builder = graph.opset(), FlatGraphBuilder()
    given = [_input(builder, port, each) for port, each in zip(graph.inputs, bindings, strict=True)]
    results = zip(graph.outputs, GraphWalker(graph, builder).run(given), strict=True)
    omitted = _unstaged_outputs(graph, entries)
    outputs = [(port.name, _output(port, value)) for port, value in results if port.name not in omitted]
    return Split(builder, opset, bindings, outputs, entries)


def _unstaged_outputs(graph: OnnxGraph, entries: Sequence[Sequence[str]]) -> set[str]:
    """Returns the outputs that no entry computes, among those that the model's metadata says can go."""
    if not entries:
        return set()
    return set(graph.metadata.custom_metadata_map.get(UNSTAGED_KEY, "").splitlines()).difference(*entries)


def _input(builder: FlatGraphBuilder, port: ValueInfo, binding: FixedInput) -> Edge:
    try:
        return builder.input(port.name, binding)
    except SkeletonError as error:
        raise InputError(f"input {port.name!r}: {error}") from None


def _output(declared: ValueInfo, computed: GraphValue) -> Edge:
    if not isinstance(computed, Edge):
        raise InputError(f"output {declared.name!r} is not a plain tensor; export the model with one")
    if declared.dtype not in (computed.tensor.dtype, "undefined"):
        raise InputError(
            f"the model declares output {declared.name!r} as {declared.dtype}, "
            f"but computes it as {computed.tensor.dtype}"
        )
    return computed


def _port(name: str, edge: Edge) -> ValueInfo:
    return ValueInfo(name, edge.tensor.dtype, edge.tensor.shape)


def _positions(entries: Sequence[Sequence[str]], outputs: Sequence[ValueInfo]) -> tuple[tuple[int, ...], ...]:
    positions = {port.name: number for number, port in enumerate(outputs)}
    if unknown := [name for entry in entries for name in entry if name not in positions]:
        raise InputError(f"the model has no output {unknown[0]!r}; it has {listing(positions)}")
    return tuple(tuple(positions[name] for name in entry) for entry in entries) if len(entries) > 1 else ()


def _slots(edges: Sequence[Edge]) -> tuple[TensorSlot, ...]:
    return tuple(TensorSlot(edge.tensor.dtype, edge.tensor.shape) for edge in edges)


def _number(
    opset: int, given: list[Edge], steps: list[FlatNode], outputs: list[Edge]
) -> tuple[tuple[Node, ...], tuple[int, ...]]:
    """Replaces every tensor by its number."""
    leaves = {edge: number for number, edge in enumerate(given)}
    first_output: dict[FlatNode, int] = {}

    def number(edge: Edge) -> int:
        return first_output[edge.node] + edge.position if edge.node else leaves[edge]

    nodes, defined = [], len(leaves)
    for step in steps:
        inputs = tuple(number(source) if isinstance(source, Edge) else source for source in step.inputs)
        nodes.append(
            Node(step.op, inputs, step.outputs, step.attributes, None if step.opset == opset else step.opset)
        )
        first_output[step] = defined
        defined += step.outputs
    return tuple(nodes), tuple(map(number, outputs))


def _check_memory(plan: Skeleton, outputs: tuple[TensorSlot, ...], stored_bytes: int) -> None:
    """Refuses here what the cloud would. Only a model that may be near the limit is planned to find out."""
    slots = plan.inputs + plan.weights + outputs
    fixed = sum(aligned(skeleton.tensor_size(slot.dtype, slot.shape)) for slot in slots)
    if fixed + stored_bytes > skeleton.MAX_MEMORY // 2:
        compile_skeleton(plan, gpu_id=0, cores=1)
