"""Adds operators to a flat graph, in the notation in which rewrites and gradients are written.

`GraphWalker` adds a model's own nodes. The host operators and automatic differentiation add others.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import cast

from gpuspec.size_table import FIRST_SIZE, MAX_CELLS
from gpuspec.sizes import Cell, upper, varies
from gpustack.compiler.dtypes import ONNX_CODES
from gpustack.compiler.lowering import DEFINE_SIZE
from gpustack.compiler.operators import OPERATORS
from gpustack.compiler.table import OWN_OPERATORS
from gpustack.skeleton import (
    FIRST_SPLIT,
    OPSETS,
    Attribute,
    SkeletonError,
    SkeletonTooLarge,
    Structural,
)
from grt.model.flatten.bounds import DEFAULT_BOUNDS, Bounds
from grt.model.flatten.flat_graph import FlatGraph
from grt.model.flatten.items import Interval
from grt.model.flatten.values import (
    Edge,
    FlatNode,
    GraphValue,
    require_tensor,
)

Operand = Edge | float | Sequence[int] | None  # None is an optional input that is left out

_REARRANGING_OPSET = 13  # of the nodes that `slice` and `concat` add
_MASK_OPERATORS = ("NonZero", "Compress")
_MASK_ADVICE = ", or write x[mask] with Where (torch.where), which keeps the shape"


class FlatGraphBuilder(FlatGraph):
    """A flat graph under construction. Calling it applies an operator, as in `g("Mul", x, 0.5)`.

    Such a call uses `opset`. It lifts a list to an int64 constant, and a number to a scalar constant with
    the type of the first tensor among the operands, or float32 if there is none.

    Only in its subclass `SizeFollowingBuilder` may data decide a size or a branch.
    """

    follows_data = False
    keeps_narrow = False  # whether weights stay as narrow as they are stored; see `NarrowBuilder`

    def __init__(self, opset: int = OPSETS[-1], bounds: Bounds | None = None) -> None:
        super().__init__(opset)
        self.bounds = bounds or Bounds()
        self._expanded_output: str | None = None
        self._random_streams = 0
        self.split_version = FIRST_SPLIT  # the earliest whose rules give the nodes so far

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
            self._structural_input(op, edge, position, edges, attributes)
            if edge and position in structural
            else edge
            for position, edge in enumerate(edges)
        ]
        return self._add(op, opset, sources, attributes, outputs)

    def repeat(self, node: FlatNode, first: Edge) -> Edge:
        """Adds a copy of a node with another first input, and returns its first result."""
        sources = [first, *node.inputs[1:]]
        return self._add(node.op, node.opset, sources, node.attributes, [node.op] * node.outputs)[0]

    def output_of(self, node: FlatNode, position: int) -> Edge:
        """Returns an output of a node that has been added, for a caller that has not kept it."""
        copies = self._add(node.op, node.opset, node.inputs, node.attributes, [node.op] * node.outputs)
        edge = copies[position]
        edge.node = edge.node and node  # The copy only tells the shape, and is never computed.
        return edge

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

    def new_random_stream(self) -> int:
        """Returns a number that no other draw of random numbers in this model has."""
        self._random_streams += 1
        return self._random_streams

    def cast(self, edge: Edge, dtype: str) -> Edge:
        if edge.tensor.dtype == dtype:
            return edge
        return self("Cast", edge, to=ONNX_CODES[dtype])

    def reshape(self, edge: Edge, *shape: int) -> Edge:
        return self("Reshape", edge, shape, allowzero=1)

    def count_to(self, stop: int) -> Edge:
        """Returns the int64 numbers from 0 up to a size, which is left out."""
        return self("Range", self.literal(0), stop, 1)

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

    def _rearrange(self, op: str, inputs: Sequence[Edge], **attributes: Attribute) -> Edge:
        return self.add_node(op, _REARRANGING_OPSET, inputs, attributes, [inputs[0].name])[0]

    def _can_vary(self, edge: Edge, takes_sizes: bool) -> bool:
        """Returns whether a structural input can do without being known."""
        return False

    def _structural_input(
        self,
        op: str,
        edge: Edge,
        position: int,
        inputs: Sequence[Edge | None],
        attributes: Mapping[str, Attribute],
    ) -> Structural:
        """Returns the value of `edge`, which is at `position` among the node's `inputs`."""
        return self._structural(edge)
