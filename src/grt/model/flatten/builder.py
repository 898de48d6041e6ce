"""Builds the flat graph: a list of ONNX operators on tensors of fixed shapes, for the GPU to compute.

`GraphWalker` adds a model's own nodes. The host operators and automatic differentiation add others.

The compiler's own lowering gives every tensor's shape, and tells whether it is *known*, that is, independent
of the model's inputs. A known tensor is folded into a weight: lazily, unless it decides a shape or a branch.
A *structural* input is one whose value, such as a Reshape's shape, goes into the skeleton.
"""

from collections.abc import Iterator, Mapping, Sequence, Set
from contextlib import contextmanager

import numpy as np
from numpy.typing import ArrayLike
from onnx import helper

from gpustack.compiler.ir import placeholder
from gpustack.compiler.lowering import Lowerer
from gpustack.compiler.operators import OPERATORS
from gpustack.skeleton import (
    MAX_LIST,
    MAX_NODES,
    OPSETS,
    Attribute,
    FixedInput,
    SkeletonError,
    SkeletonTooLarge,
    Structural,
    UnsupportedOperator,
)
from grt.model.flatten.constant_folding import ConstantFolder
from grt.model.flatten.values import Edge, FlatNode, GraphValue, UncheckableNode, nodes_behind, require_tensor
from grt.model.load import initializers
from grt.model.load.initializers import Constant
from grt.tensors.arrays import Array, listing

Operand = Edge | float | Sequence[int] | None  # None is an optional input that is left out

_REARRANGING_OPSET = 13  # of the nodes that `slice` and `concat` add
_MASK_OPERATORS = ("NonZero", "Compress")
_MASK_ADVICE = ", or write x[mask] with Where (torch.where), which keeps the shape"


class DependsOnData(SkeletonError):
    """An error for a value that must be known, but depends on the data in `inputs`."""

    def __init__(self, message: str, inputs: tuple[str, ...]) -> None:
        super().__init__(message)
        self.inputs = inputs


class FlatGraphBuilder:
    """A flat graph under construction. Calling it applies an operator, as in `g("Mul", x, 0.5)`.

    Such a call uses `opset`. It lifts a list to an int64 constant, and a number to a scalar constant with
    the type of the first tensor among the operands, or float32 if there is none.
    """

    def __init__(self, opset: int = OPSETS[-1]) -> None:
        self.folder = ConstantFolder()
        self.lowerer = Lowerer(OPSETS[-1])
        self.inputs: list[Edge] = []  # those that are not pinned
        self.pins: dict[str, Array] = {}
        self._opset = opset
        self._expanded_output: str | None = None
        self._constants: dict[Constant, Edge] = {}
        self._gpu_nodes = 0

    def input(self, name: str, fixed: FixedInput) -> Edge:
        """Adds an input of the model. One that is pinned becomes a constant."""
        if fixed.pinned is None:
            self.inputs.append(Edge(name, placeholder(fixed.dtype, fixed.shape, known=False)))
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
        typed = operands[1:] if op == "Where" else operands  # a condition says nothing of the values' type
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
        structural = OPERATORS[op].structural
        deciding = [value for position, value in enumerate(inputs) if position in structural]
        given = [value for value in deciding if isinstance(value, Edge)]
        self._require_known(given, "a shape or a mode", _MASK_ADVICE if op in _MASK_OPERATORS else "")
        edges = [None if value is None else require_tensor(value) for value in inputs]
        sources = [
            self._structural(edge) if edge and position in structural else edge
            for position, edge in enumerate(edges)
        ]
        node = FlatNode(op, opset, sources, dict(attributes), len(outputs))
        arguments = [source.tensor if isinstance(source, Edge) else source for source in sources]
        results = self.lowerer.lower(op, arguments, attributes, len(outputs), opset)
        if not all(tensor.known for tensor in results):
            self._gpu_nodes += 1
        check_gpu_node_count(self._gpu_nodes)
        return [
            Edge(name, tensor, None if tensor.known else node, position)
            for position, (name, tensor) in enumerate(zip(outputs, results, strict=True))
        ]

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
        return self.literal(operand, "int64" if isinstance(operand, Sequence) else dtype)

    def _rearrange(self, op: str, inputs: Sequence[Edge], **attributes: Attribute) -> Edge:
        return self.add_node(op, _REARRANGING_OPSET, inputs, attributes, [inputs[0].name])[0]

    def _require_known(self, edges: Sequence[Edge], decides: str, advice: str = "") -> None:
        """Refuses tensors that depend on the model's inputs, and names the inputs to pin."""
        unknown = [edge for edge in edges if not edge.tensor.known]
        if not unknown:
            return
        reached = {*unknown, *(source for node in nodes_behind(unknown) for source in node.edges())}
        causes = tuple(edge.name for edge in self.inputs if edge in reached)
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

    def _structural(self, edge: Edge) -> Structural:
        """Computes a known tensor now, in the form in which a skeleton holds it."""
        tensor = edge.tensor
        if tensor.count > MAX_LIST:
            raise SkeletonError(f"{edge.name!r} has {tensor.count:,} items, and the limit is {MAX_LIST:,}")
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


def check_gpu_node_count(count: int) -> None:
    """Refuses a model that leaves more nodes for the GPU than a skeleton can hold."""
    if count > MAX_NODES:
        raise SkeletonTooLarge(
            f"the model has over {MAX_NODES:,} nodes that depend on its inputs, which is the limit; "
            "split it into smaller models"
        )
