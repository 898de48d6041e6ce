"""Splits a model into the skeleton that the recorder compiles and the weights that only the TEE gets."""

import abc
import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import NamedTuple

from gpuspec.size_table import FailedCheck
from gpuspec.sizes import varies
from gpustack import skeleton
from gpustack.compiler import compile_skeleton
from gpustack.compiler.memory_plan import aligned
from gpustack.compiler.size_jobs import require_fixed_interface
from gpustack.skeleton import FixedInput, InputSpec, Node, Skeleton, SkeletonError, TensorSlot
from grt.errors import BoundExceeded, InputError, SizeRefused
from grt.model.flatten.batch_norm_folding import fold_batch_norms
from grt.model.flatten.bounds import Bounds
from grt.model.flatten.builder import FlatGraphBuilder
from grt.model.flatten.data_sizes import SizeFollowingBuilder
from grt.model.flatten.narrow_weights import NarrowBuilder
from grt.model.flatten.values import CheckOrigin, Edge, FlatNode, GraphValue, nodes_behind
from grt.model.flatten.walk import GraphWalker
from grt.model.flatten.widening import restore_widening
from grt.model.load.graph import OnnxGraph
from grt.model.load.io import ValueInfo
from grt.tensors.arrays import Array, require_known

UNSTAGED_KEY = "grt.unstaged_outputs"  # in a model's metadata, with one name on each line


class SealedChunks(NamedTuple):
    """Weights that only the TEE of one device can open."""

    seal_id: bytes
    read: Callable[[], Iterator[bytes]]  # yields the chunks in order


class Split(abc.ABC):
    """A model as a skeleton and weights, for one input spec.

    `inputs`, `outputs` and `weights()` are in the order in which the compiled program has them. A size in
    their shapes may vary, and then prints as its range. `bounds` gives the model's bounds by name.
    """

    skeleton: bytes
    input_spec: bytes
    inputs: tuple[ValueInfo, ...]
    outputs: tuple[ValueInfo, ...]
    pins: Mapping[str, Array]
    bounds: Mapping[str, int]
    check_origins: Mapping[int, CheckOrigin]  # by the number of the check of sizes
    weight_bytes: int
    sealed: SealedChunks | None = None  # If the weights are sealed, these take the place of `weights()`.

    @cached_property
    def has_ranges(self) -> bool:
        """Whether the size of any input varies."""
        return any(varies(*info.shape or ()) for info in self.inputs)

    @property
    def bound_checks(self) -> tuple[int, ...]:
        """The numbers of the checks of sizes that enforce the bounds."""
        return tuple(number for number, origin in self.check_origins.items() if origin.bound is not None)

    @abc.abstractmethod
    def weights(self) -> Iterator[Array]:
        """Reads or computes the weights one at a time, little-endian and in C order. Do not change them."""

    def explain(self, failed: FailedCheck) -> SizeRefused:
        """Returns the error for a check of sizes that has failed in a run."""
        where, reason, bound = self.check_origins.get(failed.number, ("the model", "", None))
        if bound is not None and failed.value > failed.high:
            remedy = "seal the weights" if self.sealed else "record"
            return BoundExceeded(
                f"{where}: these inputs need a size of {failed.value:,} or more, and the bound is "
                f"{failed.high:,}; {remedy} with a larger --bound {shlex.quote(bound)}=N "
                "(in Python, bounds=)",
                bound,
                failed.value,
            )
        if failed.low == failed.high:
            demand = f"must be {failed.low:,}"
        elif failed.value > failed.high:
            demand = f"must be at most {failed.high:,}"
        else:
            demand = f"must be at least {failed.low:,}"
        if failed.low == failed.high and 1 in (failed.low, failed.value):
            demand += " (only a fixed size of 1 broadcasts)"
        else:
            demand += "; check that no input is longer or shorter than the model allows"
        reason = reason or f"a size is {failed.value:,}, and {demand}"
        return SizeRefused(f"the model cannot take these inputs: {where}: {reason}")


class GraphSplit(Split):
    """The split of a flat graph, whose weights the host holds."""

    def __init__(
        self,
        builder: FlatGraphBuilder,
        opset: int,
        inputs: tuple[FixedInput, ...],
        results: Sequence[tuple[str, Edge]],
        entries: Sequence[Sequence[str]] = (),
        check_indices: bool = True,
    ) -> None:
        outputs = [edge for _, edge in results]
        if builder.keeps_narrow and restore_widening(outputs, builder.checking):
            builder.split_version = skeleton.NARROW_SPLIT
        fold_batch_norms(outputs, builder.checking, builder.lowerer)

        self._folder = builder.folder
        self.pins = builder.pins
        self.bounds = builder.bounds.by_name()
        self.inputs = tuple(_describe(edge.name, edge) for edge in builder.inputs)
        self.outputs = tuple(_describe(name, edge) for name, edge in results)

        cells = builder.lowerer.cells
        if len(entries) > 1:
            require_fixed_interface([edge.tensor for edge in (*builder.inputs, *outputs)])
        nodes = nodes_behind(outputs, builder.checking)
        if cells:  # A node may rest on any cell that was defined before it, and on any check.
            nodes.sort(key=lambda node: node.number)
        self.check_origins = {number: node.checks for number, node in enumerate(nodes, 1) if node.checks}
        used = [edge for node in nodes for edge in node.edges()] + outputs
        given = set(builder.inputs)
        self._weights = list(dict.fromkeys(edge for edge in used if not edge.node and edge not in given))

        numbered, output_numbers = _number(opset, builder.inputs + self._weights, nodes, outputs)
        branches = tuple(node.branch for node in nodes)
        self.input_spec = skeleton.encode_input_spec(
            InputSpec(inputs, builder.bounds.in_order()), builder.split_version
        )
        plan = Skeleton(
            self.input_spec,
            opset,
            _slots(builder.inputs),
            _slots(self._weights),
            numbered,
            output_numbers,
            _positions(entries, self.outputs),
            skeleton.ranges_of(cells),
            branches if any(branches) else (),
        )
        self.skeleton = skeleton.encode(plan)
        self.weight_bytes = sum(skeleton.tensor_size(slot.dtype, slot.shape) for slot in plan.weights)
        _check_memory(plan, _slots(outputs), builder.lowerer.stored_bytes)
        self._folder.check_cost(edge.tensor for edge in self._weights)
        if check_indices:
            self._folder.check_indices((edge.tensor, repr(edge.name)) for edge in self._weights)

    def weights(self) -> Iterator[Array]:
        return (read() for read in self.weight_readers())

    def weight_readers(self) -> list[Callable[[], Array]]:
        """Returns a function for each weight, which reads or computes it."""
        return [partial(self._folder.evaluate, edge.tensor, repr(edge.name)) for edge in self._weights]


def split_graph(
    graph: OnnxGraph,
    inputs: tuple[FixedInput, ...],
    bounds: Bounds,
    entries: Sequence[Sequence[str]] = (),
    version: int = skeleton.NARROW_SPLIT,
) -> Split:
    """Flattens a graph for these inputs. `entries` list the outputs of each entry point.

    The split follows the rules of `version`. If the first version's give the same, it names that one.
    """
    builder = (SizeFollowingBuilder if version == skeleton.FIRST_SPLIT else NarrowBuilder)(bounds=bounds)
    opset = graph.opset()
    given = [_input(builder, info, fixed) for info, fixed in zip(graph.inputs, inputs, strict=True)]
    results = zip(graph.outputs, GraphWalker(graph, builder).run(given), strict=True)
    omitted = _unstaged_outputs(graph, entries)
    outputs = [(info.name, _output(info, value)) for info, value in results if info.name not in omitted]
    return GraphSplit(builder, opset, inputs, outputs, entries)


def _unstaged_outputs(graph: OnnxGraph, entries: Sequence[Sequence[str]]) -> set[str]:
    """Returns the outputs that no entry computes, among those that the model's metadata says can go."""
    if not entries:
        return set()
    return set(graph.metadata.custom_metadata_map.get(UNSTAGED_KEY, "").splitlines()).difference(*entries)


def _input(builder: FlatGraphBuilder, declared: ValueInfo, fixed: FixedInput) -> Edge:
    try:
        return builder.input(declared.name, fixed)
    except SkeletonError as error:
        raise InputError(f"input {declared.name!r}: {error}") from None


def _output(declared: ValueInfo, computed: GraphValue) -> Edge:
    if not isinstance(computed, Edge):
        raise InputError(f"output {declared.name!r} is not a plain tensor; export the model with one")
    if declared.dtype not in (computed.tensor.dtype, "undefined"):
        raise InputError(
            f"the model declares output {declared.name!r} as {declared.dtype}, "
            f"but computes it as {computed.tensor.dtype}"
        )
    return computed


def _describe(name: str, edge: Edge) -> ValueInfo:
    return ValueInfo(name, edge.tensor.dtype, edge.tensor.shape)


def _positions(entries: Sequence[Sequence[str]], outputs: Sequence[ValueInfo]) -> tuple[tuple[int, ...], ...]:
    """Returns the positions of each entry point's outputs, or nothing if there is only one entry point."""
    positions = {info.name: number for number, info in enumerate(outputs)}
    require_known("output", (name for entry in entries for name in entry), positions)
    return tuple(tuple(positions[name] for name in entry) for entry in entries) if len(entries) > 1 else ()


def _slots(edges: Sequence[Edge]) -> tuple[TensorSlot, ...]:
    return tuple(TensorSlot(edge.tensor.dtype, edge.tensor.shape) for edge in edges)


def _number(
    opset: int, given: list[Edge], nodes: list[FlatNode], outputs: list[Edge]
) -> tuple[tuple[Node, ...], tuple[int, ...]]:
    """Returns the nodes and the outputs with every tensor replaced by its number."""
    leaves = {edge: number for number, edge in enumerate(given)}
    first_output: dict[FlatNode, int] = {}

    def number(edge: Edge) -> int:
        return first_output[edge.node] + edge.position if edge.node else leaves[edge]

    numbered = []
    defined = len(leaves)
    for node in nodes:
        inputs = tuple(number(source) if isinstance(source, Edge) else source for source in node.inputs)
        own_opset = None if node.opset == opset else node.opset
        numbered.append(Node(node.op, inputs, node.outputs, node.attributes, own_opset))
        first_output[node] = defined
        defined += node.outputs
    return tuple(numbered), tuple(map(number, outputs))


def _check_memory(plan: Skeleton, outputs: tuple[TensorSlot, ...], stored_bytes: int) -> None:
    """Refuses a model that the recorder would refuse. Only one that may be near the limit is compiled."""
    slots = plan.inputs + plan.weights + outputs
    fixed = sum(aligned(skeleton.tensor_size(slot.dtype, slot.shape)) for slot in slots)
    if fixed + stored_bytes > skeleton.memory_limit() // 2:
        compile_skeleton(plan, gpu_id=0, cores=1)
