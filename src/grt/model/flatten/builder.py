"""Builds the flat graph: a list of ONNX operators, with no functions or loops, for the GPU to compute.

`GraphWalker` adds a model's own nodes. The host operators and automatic differentiation add others.

The compiler's own lowering gives every tensor's shape, and tells whether it is *known*, that is, independent
of the model's inputs. A known tensor is folded into a weight: lazily, unless it decides a shape or a branch.
A *structural* input is one whose value, such as a Reshape's shape, goes into the skeleton.

A size may vary, as `gpuspec.sizes` describes. `item_tracing` then finds the formulas of structural inputs,
and `data_sizes` gives a cell to each item that depends on data.
"""

import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence, Set
from contextlib import contextmanager
from typing import NamedTuple, cast

import numpy as np
from numpy.typing import ArrayLike
from onnx import helper

from gpuspec.size_table import FIRST_SIZE, MAX_CELLS
from gpuspec.sizes import Cell, bounds, upper, varies
from gpustack.compiler.assumptions import ALWAYS
from gpustack.compiler.dtypes import INDICES
from gpustack.compiler.ir import Buffer, dependencies_first
from gpustack.compiler.lowering import DEFINE_SIZE, Lowerer
from gpustack.compiler.operators import OPERATORS
from gpustack.compiler.table import OWN_OPERATORS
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
from grt.model.flatten.bounds import DEFAULT_BOUNDS, Bounds
from grt.model.flatten.constant_folding import ConstantFolder
from grt.model.flatten.data_sizes import sizes_for
from grt.model.flatten.item_tracing import MAX_TRACED, ItemTracer
from grt.model.flatten.items import Interval, Item, is_fixed
from grt.model.flatten.values import (
    CheckOrigin,
    Edge,
    FlatNode,
    GraphValue,
    UncheckableNode,
    nodes_behind,
    require_tensor,
)
from grt.model.load import initializers
from grt.model.load.initializers import Constant
from grt.tensors.arrays import Array, listing

Operand = Edge | float | Sequence[int] | None  # None is an optional input that is left out

_REARRANGING_OPSET = 13  # of the nodes that `slice` and `concat` add
_LOOK_UPS = ("Gather", "GatherElements", "GatherND", "ScatterElements", "ScatterND")
_MASK_OPERATORS = ("NonZero", "Compress")
_MASK_ADVICE = ", or write x[mask] with Where (torch.where), which keeps the shape"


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


class FlatGraphBuilder:
    """A flat graph under construction. Calling it applies an operator, as in `g("Mul", x, 0.5)`.

    Such a call uses `opset`. It lifts a list to an int64 constant, and a number to a scalar constant with
    the type of the first tensor among the operands, or float32 if there is none.

    Without `bounds`, nothing that depends on data may decide a size or a branch.
    """

    def __init__(self, opset: int = OPSETS[-1], bounds: Bounds | None = None) -> None:
        self.bounds = bounds or Bounds()
        self.follows_data = bounds is not None
        self.branch = ALWAYS  # of the nodes that are added; see `branching`
        self.origin = Origin(None, "", lambda: "the model")
        self.checking: list[FlatNode] = []  # the nodes that check sizes
        self.folder = ConstantFolder()
        self.lowerer = Lowerer(OPSETS[-1])
        self.inputs: list[Edge] = []  # those that are not pinned
        self.pins: dict[str, Array] = {}
        self._opset = opset
        self._expanded_output: str | None = None
        self._constants: dict[Constant, Edge] = {}
        self._gpu_nodes = 0
        self._random_streams = 0
        self._tracer = ItemTracer(self.folder)
        self._from_sizes: set[Buffer] = set()  # small buffers that are computed from sizes that vary

    def input(self, name: str, fixed: FixedInput) -> Edge:
        """Adds an input of the model. One that is pinned becomes a constant."""
        if fixed.pinned is None:
            self.inputs.append(Edge(name, self.lowerer.input(TensorSlot(fixed.dtype, fixed.shape))))
            return self.inputs[-1]
        dtype = np.dtype(fixed.dtype).newbyteorder("<")
        self.pins[name] = np.frombuffer(fixed.pinned, dtype).reshape(fixed.shape)
        return self.constant(name, initializers.from_array(self.pins[name]))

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

    def __call__(self, op: str, /, *operands: Operand, **attributes: Attribute) -> Edge:
        return self.apply(op, operands, attributes)[0]

    def apply(
        self,
        op: str,
        operands: Sequence[Operand],
        attributes: Mapping[str, Attribute],
        outputs: int = 1,
        opset: int | None = None,
    ) -> list[Edge]:
        """Applies an operator as a call does, but can return several outputs or use another opset."""
        typed = operands[1:] if op == "Where" else operands  # A condition says nothing of the values' type.
        dtype = next((edge.tensor.dtype for edge in typed if isinstance(edge, Edge)), "float32")
        inputs = [self._lift(operand, dtype) for operand in operands]
        name = op if self._expanded_output is None else self._expanded_output
        try:
            return self.add_node(op, opset or self._opset, inputs, attributes, [name] * outputs)
        except SkeletonError as error:
            if self._expanded_output is not None:
                error.args = (f"grt runs it through {op}, where {error}",)
            raise

    @contextmanager
    def expanding(self, output: str, opset: int) -> Iterator[None]:
        """Makes the calls in this block stand for the model's node that computes `output`.

        They use `opset`, their results are named `output`, and their errors say which operator grt chose.
        """
        before = self._expanded_output, self._opset
        self._expanded_output = output
        self._opset = opset
        try:
            yield
        finally:
            self._expanded_output, self._opset = before

    def add_node(
        self,
        op: str,
        opset: int,
        inputs: Sequence[GraphValue],
        attributes: Mapping[str, Attribute],
        outputs: Sequence[str],
    ) -> list[Edge]:
        """Adds a node exactly as it is given, and returns its results under the names in `outputs`."""
        _, structural, may_vary = OPERATORS.get(op) or OWN_OPERATORS[op]
        needed = [
            value
            for position, value in enumerate(inputs)
            if position in structural
            and isinstance(value, Edge)
            and not self._can_vary(value, position in may_vary)
        ]
        self._require_known(needed, "a shape or a mode", _MASK_ADVICE if op in _MASK_OPERATORS else "")
        edges = [None if value is None else require_tensor(value) for value in inputs]
        sources = [
            self._structural_input(op, edge, edges[0], attributes)
            if edge and position in structural
            else edge
            for position, edge in enumerate(edges)
        ]
        return self._add(op, opset, sources, attributes, outputs)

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

    def size_from(
        self, edge: Edge, low: int, high: int | None, default_bound: int = DEFAULT_BOUNDS[0], reason: str = ""
    ) -> int:
        """Returns the size that a tensor's only item gives. If that depends on data, a new cell holds it.

        The run then fails unless it lies from `low` to `high`. If `high` is None and no limit follows from
        how the item is computed, the current node's bound is the limit.
        """
        (item,) = self.items(edge)
        if not isinstance(item, Interval):
            if high is not None:
                self.require(cast(int, item), low, upper(high), reason)
            return cast(int, item)
        most = self.bound(default_bound, item.high) if high is None else upper(high)
        bound = self.origin.name if high is None and most < item.high else None
        least = int(min(max(low, item.low), most))
        item.size = self.define_size(edge, least, max(least, int(min(most, item.high))), 0, reason, bound)
        item.branch = self.branch
        return item.size

    def bound(self, default: int, inferred: float = math.inf) -> int:
        """Returns the bound of the model's current node, as `Bounds.of` does."""
        return self.bounds.of(self.origin.node, self.origin.name, default, inferred)

    def define_size(
        self, edge: Edge, low: int, high: int, pool: int = 0, reason: str = "", bound: str | None = None
    ) -> int:
        """Has a job write a tensor's only item to a new cell with this range, and returns its size."""
        if not self.follows_data:
            self._require_known([edge], "a shape")
        if self.lowerer.next_cell == MAX_CELLS:
            raise SkeletonTooLarge(f"the model has over {MAX_CELLS - FIRST_SIZE:,} sizes that depend on data")
        value = self.reshape(self.cast(edge, "int64"))
        size = self.lowerer.define_size(
            Cell(self.lowerer.next_cell, low, high, pool), value.tensor, 0, self.branch
        )
        node = self._new_node(DEFINE_SIZE, self._opset, [value], {}, 1)
        self._mark_checking(node, reason, bound)
        return size

    def require(self, size: int, low: int, high: int, reason: str = "") -> None:
        """Has each run fail, with `reason` if that is given, unless `size` lies from `low` to `high`."""
        least, most = bounds(size)
        if most < low or high < least:
            raise SkeletonError(reason or f"a size is {size}, and must be from {low} to {high}")
        if least < low or high < most:
            limits = Structural("int64", (3,), (size, low, high))
            self._add("Require", self._opset, [limits], {}, [""], reason)

    def new_random_stream(self) -> int:
        """Returns a number that no other draw of random numbers in this model has."""
        self._random_streams += 1
        return self._random_streams

    def cast(self, edge: Edge, dtype: str) -> Edge:
        if edge.tensor.dtype == dtype:
            return edge
        return self("Cast", edge, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def reshape(self, edge: Edge, *shape: int) -> Edge:
        return self("Reshape", edge, shape, allowzero=1)

    def slice(self, edge: Edge, axis: int, start: int, stop: int, keep_axis: bool = True) -> Edge:
        """Returns the items from `start` to `stop` on `axis`. Without `keep_axis` there must be just one."""
        bounds = [self.literal([number]) for number in (start, stop, axis)]
        part = self._rearrange("Slice", [edge, *bounds])
        return part if keep_axis else self._rearrange("Squeeze", [part, bounds[-1]])

    def concat(self, edges: Sequence[Edge], axis: int, new_axis: bool) -> Edge:
        """Concatenates tensors along `axis`, or with `new_axis` stacks them there."""
        if new_axis:
            axes = self.literal([axis])
            edges = [self._rearrange("Unsqueeze", [edge, axes]) for edge in edges]
        return self._rearrange("Concat", edges, axis=axis)

    def _lift(self, operand: Operand, dtype: str) -> Edge | None:
        if operand is None or isinstance(operand, Edge):
            return operand
        listed = isinstance(operand, Sequence)
        items = tuple(operand) if isinstance(operand, Sequence) else (operand,)
        if not varies(*items):
            return self.literal(operand, "int64" if listed else dtype)
        given = Structural("int64", (len(items),) if listed else (), items)
        (sizes,) = self._add("Sizes", self._opset, [given], {}, ["a size"])
        return sizes if listed else self.cast(sizes, dtype)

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
            return [Edge(name, tensor) for name, tensor in zip(outputs, results, strict=True)]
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

    def _can_vary(self, edge: Edge, takes_sizes: bool) -> bool:
        """Returns whether a structural input can do without being known."""
        if edge.tensor.known or not self.follows_data:
            return False
        if not takes_sizes and not varies(*edge.tensor.shape):
            return edge.tensor.count <= MAX_TRACED and all(map(is_fixed, self.items(edge)))
        return takes_sizes and edge.tensor.dtype in INDICES and not varies(*edge.tensor.shape)

    def _structural_input(
        self, op: str, edge: Edge, data: Edge | None, attributes: Mapping[str, Attribute]
    ) -> Structural:
        if edge.tensor.known:
            return self._structural(edge)
        traced = self.items(edge)
        if any(isinstance(item, Interval) for item in traced):
            with self.expanding(edge.name, OPSETS[-1]):
                data = None if data is edge else data
                traced = list(sizes_for(self, op, edge, traced, data, not attributes.get("allowzero")))
        return Structural(edge.tensor.dtype, edge.tensor.shape, tuple(cast(list[float], traced)))

    def _rearrange(self, op: str, inputs: Sequence[Edge], **attributes: Attribute) -> Edge:
        return self.add_node(op, _REARRANGING_OPSET, inputs, attributes, [inputs[0].name])[0]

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
