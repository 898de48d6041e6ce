"""Holds the flat graph: a list of ONNX operators, with no functions or loops, for the GPU to compute.

The compiler's own lowering gives every tensor's shape, and tells whether it is *known*, that is, independent
of the model's inputs. A known tensor is folded into a weight: lazily, unless it decides a shape or a branch.
A *structural* input is one whose value, such as a Reshape's shape, goes into the skeleton.

A size may vary, as `gpuspec.sizes` describes. `item_tracing` then finds the formulas of structural inputs.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence, Set
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from gpuspec.sizes import bounds, varies
from gpustack.compiler.assumptions import ALWAYS
from gpustack.compiler.ir import Buffer
from gpustack.compiler.lowering import Lowerer
from gpustack.compiler.topological_order import dependencies_first
from gpustack.skeleton import (
    MAX_LIST,
    MAX_NODES,
    OPSETS,
    Attribute,
    FixedInput,
    NeedsFixedSize,
    SkeletonError,
    SkeletonTooLarge,
    Structural,
    TensorSlot,
    UnsupportedOperator,
)
from grt.errors import InputError
from grt.model.flatten.constant_folding import ConstantFolder
from grt.model.flatten.item_tracing import MAX_TRACED, ItemTracer
from grt.model.flatten.items import Interval, Item, is_fixed
from grt.model.flatten.values import (
    CheckOrigin,
    Edge,
    FlatNode,
    UncheckableNode,
    nodes_behind,
)
from grt.model.load import initializers
from grt.model.load.initializers import Constant
from grt.model.load.input_shapes import read_pin
from grt.tensors.arrays import Array, listing

_LOOK_UPS = ("Gather", "GatherElements", "GatherND", "ScatterElements", "ScatterND")


class Origin(NamedTuple):
    """The node of the model that is being flattened."""

    node: Hashable
    name: str  # of its first output
    where: Callable[[], str]  # describes it, with the nodes that it is inside


class DependsOnData(SkeletonError):
    """An error for a value that must be known, but depends on the data in `inputs`."""

    def __init__(self, message: str, inputs: tuple[str, ...]) -> None:
        super().__init__(message)
        self.inputs = inputs


class FlatGraph:
    """The nodes and constants so far, and what is known of their tensors. `FlatGraphBuilder` adds to it."""

    def __init__(self, opset: int) -> None:
        self.folder = ConstantFolder()
        self.lowerer = Lowerer(OPSETS[-1], folds=True)
        self.inputs: list[Edge] = []  # those that are not pinned
        self.pins: dict[str, Array] = {}
        self.branch = ALWAYS  # of the nodes that are added; see `branching`
        self.origin = Origin(None, "", lambda: "the model")
        self.checking: list[FlatNode] = []  # the nodes that check sizes
        self._opset = opset
        self._constants: dict[Constant, Edge] = {}
        self._shared: dict[Hashable, list[Edge]] = {}
        self._gpu_nodes = 0
        self._tracer = ItemTracer(self.folder)
        self._from_sizes: set[Buffer] = set()  # small buffers that are computed from sizes that vary

    def input(self, name: str, fixed: FixedInput) -> Edge:
        """Adds an input of the model. One that is pinned becomes a constant."""
        if (pin := read_pin(fixed)) is None:
            self.inputs.append(Edge(name, self.lowerer.input(TensorSlot(fixed.dtype, fixed.shape))))
            return self.inputs[-1]
        self.pins[name] = pin
        return self.constant(name, initializers.from_array(pin))

    def constant(self, name: str, constant: Constant) -> Edge:
        """Adds a tensor that the model stores. It is one weight, however often its function or loop runs."""
        if constant not in self._constants:
            self._constants[constant] = Edge(name, self.folder.add(constant))
        return self._constants[constant]

    def literal(self, value: ArrayLike, dtype: str = "int64") -> Edge:
        """Adds a constant that grt itself supplies."""
        with np.errstate(over="ignore"):  # a float that is too large for its type is an infinity
            array = np.array(value, dtype)
        name = "a constant" if isinstance(value, np.ndarray) else str(value)
        return Edge(name, self.folder.add(initializers.from_array(array)))

    def shared(self, key: Hashable, make: Callable[[], list[Edge]]) -> list[Edge]:
        """Returns tensors that several nodes need, such as a weight in another layout. They are made once."""
        if key not in self._shared:
            self._shared[key] = make()
        return self._shared[key]

    def items(self, edge: Edge) -> list[Item]:
        """Returns what is known of each item of a small tensor. One that a cell holds is that cell's size."""
        if varies(*edge.tensor.shape):
            raise NeedsFixedSize(f"{edge.name!r} must have a fixed shape, not {list(edge.tensor.shape)}")
        _check_length(edge)
        valid = self.lowerer.assumptions.branches(self.branch)
        return [
            item.size
            if isinstance(item, Interval) and item.size is not None and item.branch in valid
            else item
            for item in self._tracer.items(edge.tensor)
        ]

    def require(self, size: int, low: int, high: int, reason: str = "") -> None:
        """Has each run fail, with `reason` if that is given, unless `size` lies from `low` to `high`."""
        least, most = bounds(size)
        if most < low or high < least:
            raise SkeletonError(reason or f"a size is {size}, and must be from {low} to {high}")
        if least < low or high < most:
            limits = Structural("int64", (3,), (size, low, high))
            self._add("Require", self._opset, [limits], {}, [""], reason)

    def _add(
        self,
        op: str,
        opset: int,
        sources: Sequence[Edge | Structural | None],
        attributes: Mapping[str, Attribute],
        outputs: Sequence[str],
        reason: str = "",
    ) -> list[Edge]:
        arguments = [source.tensor if isinstance(source, Edge) else source for source in sources]
        checks = self.lowerer.assumptions.checks
        checks_before = len(checks)
        results = self.lowerer.lower(op, arguments, attributes, len(outputs), opset, 0, self.branch)
        adds_checks = len(checks) > checks_before
        if all(tensor.known for tensor in results) and not adds_checks:
            if self.branch and op in _LOOK_UPS:  # A bad index must fail only the runs that take the branch.
                try:
                    self.folder.check_indices(
                        (tensor, repr(name)) for tensor, name in zip(results, outputs, strict=True)
                    )
                except InputError as error:
                    raise SkeletonError(str(error)) from None
            folded = FlatNode(op, opset, sources, dict(attributes), len(outputs))
            named = enumerate(zip(outputs, results, strict=True))
            return [Edge(name, tensor, None, position, folded) for position, (name, tensor) in named]
        node = self._new_node(op, opset, sources, attributes, len(outputs))
        if adds_checks:
            self._mark_checking(node, reason)
        edges = [
            Edge(name, tensor, None if tensor.known else node, position)
            for position, (name, tensor) in enumerate(zip(outputs, results, strict=True))
        ]
        if op in ("Shape", "Size", "Sizes") or any(
            edge.tensor.buffer in self._from_sizes for edge in node.edges()
        ):
            return list(map(self._fold_if_fixed, edges))
        return edges

    def _new_node(
        self,
        op: str,
        opset: int,
        sources: Sequence[Edge | Structural | None],
        attributes: Mapping[str, Attribute],
        outputs: int,
    ) -> FlatNode:
        self._gpu_nodes += 1
        check_gpu_node_count(self._gpu_nodes)
        return FlatNode(op, opset, sources, dict(attributes), outputs, self._gpu_nodes, self.branch)

    def _mark_checking(self, node: FlatNode, reason: str, bound: str | None = None) -> None:
        node.checks = CheckOrigin(self.origin.where(), reason, bound)
        self.checking.append(node)

    def _fold_if_fixed(self, edge: Edge) -> Edge:
        """Returns a constant in place of a tensor that is computed from sizes, but only from fixed ones."""
        tensor = edge.tensor
        if tensor.known or varies(*tensor.shape) or tensor.count > MAX_TRACED:
            return edge
        traced = self.items(edge)
        if not all(map(is_fixed, traced)):
            self._from_sizes.add(tensor.buffer)
            return edge
        folded = self.literal(np.array(traced, tensor.dtype).reshape(tensor.shape), tensor.dtype)
        folded.name = edge.name
        return folded

    def _require_known(self, edges: Sequence[Edge], decides: str, advice: str = "") -> None:
        """Refuses tensors that depend on the model's inputs, and names the inputs to pin."""
        unknown = [edge for edge in edges if not edge.tensor.known]
        if not unknown:
            return
        if not any(map(self._depends_on_data, unknown)):
            names = listing(edge.name for edge in unknown)
            raise NeedsFixedSize(f"{names} must be the same in every run, but follows a size that varies")
        reached = {*unknown, *(source for node in nodes_behind(unknown) for source in node.edges())}
        causes = tuple(edge.name for edge in self.inputs if edge in reached)
        if not causes and self.lowerer.cells:
            raise NeedsFixedSize(f"{unknown[0].name!r} must be the same in every run, but it varies")
        if not causes:
            raise UncheckableNode()
        names = listing(edge.name for edge in unknown)
        verbs = f"decide {decides}, but depend" if len(unknown) > 1 else f"decides {decides}, but depends"
        raise DependsOnData(
            f"{names} {verbs} on the data in input {listing(causes)}; "
            "fix that with --pin NAME=VALUE (the recorder then sees the value, so never pin a secret)"
            f"{advice}",
            causes,
        )

    def _depends_on_data(self, edge: Edge) -> bool:
        """Returns whether a tensor could still be unknown if every input had a fixed shape."""
        if self.lowerer.written_cells:
            return True

        def read_for_data(edge: Edge) -> list[Edge]:
            return edge.node.edges() if edge.node and edge.node.op not in ("Shape", "Size") else []

        return not self.lowerer.cells or not set(self.inputs).isdisjoint(
            dependencies_first([edge], read_for_data)
        )

    def _structural(self, edge: Edge) -> Structural:
        """Computes a known tensor now, in the form in which a skeleton holds it."""
        tensor = edge.tensor
        _check_length(edge)
        array = self.folder.evaluate_now(tensor, repr(edge.name))
        return Structural(tensor.dtype, tensor.shape, tuple(array.reshape(-1).tolist()))

    def known_integers(self, edge: Edge, types: Set[str], decides: str) -> list[int]:
        """Computes a known tensor's items. `decides` says in errors what they are needed for."""
        if edge.tensor.dtype not in types:
            raise UnsupportedOperator(
                f"{edge.name!r} is {edge.tensor.dtype}, not {' or '.join(sorted(types))}"
            )
        self._require_known([edge], decides)
        return [int(item) for item in self._structural(edge).items]

    def known_integer(self, edge: Edge, types: Set[str], decides: str) -> int:
        """Computes the only item of a known tensor."""
        if edge.tensor.count != 1:
            raise SkeletonError(f"{edge.name!r} must be one value, and has shape {list(edge.tensor.shape)}")
        return self.known_integers(edge, types, decides)[0]


def _check_length(edge: Edge) -> None:
    if edge.tensor.count > MAX_LIST:
        raise SkeletonError(f"{edge.name!r} has {edge.tensor.count:,} items, and the limit is {MAX_LIST:,}")


def check_gpu_node_count(count: int) -> None:
    """Refuses a model that leaves more nodes for the GPU than a skeleton can hold."""
    if count > MAX_NODES:
        raise SkeletonTooLarge(
            f"the model has over {MAX_NODES:,} nodes that depend on its inputs, which is the limit; "
            "split it into smaller models"
        )
