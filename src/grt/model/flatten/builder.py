"""Applies operators to tensors of fixed shapes, and notes those that are left for the GPU to compute.

The compiler's own lowering gives every tensor's shape, and tells whether it depends on the inputs. What
does not is folded: lazily, unless it decides a shape or a branch.
"""

from collections.abc import Mapping, Sequence, Set

import numpy as np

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
from grt.model.flatten.values import Edge, FlatNode, Held, Unknowable, edge_of, steps_behind
from grt.model.load import initializers
from grt.model.load.initializers import Constant
from grt.tensors.arrays import Array, listing

_OWN_OPSET = 13  # of the nodes that stand in for sequences and loops
_BY_MASK = ("NonZero", "Compress")
_INSTEAD_OF_MASKS = ", or write x[mask] with Where (torch.where), which keeps the shape"


class DependsOnData(SkeletonError):
    def __init__(self, message: str, inputs: tuple[str, ...]) -> None:
        super().__init__(message)
        self.inputs = inputs


class FlatGraphBuilder:
    def __init__(self) -> None:
        self.folder = ConstantFolder()
        self.lowerer = Lowerer(OPSETS[-1])
        self.inputs: list[Edge] = []
        self.pins: dict[str, Array] = {}
        self._constants: dict[Constant, Edge] = {}
        self._steps = 0

    def input(self, name: str, binding: FixedInput) -> Edge:
        if binding.pinned is None:
            self.inputs.append(Edge(name, placeholder(binding.dtype, binding.shape, known=False)))
            return self.inputs[-1]
        dtype = np.dtype(binding.dtype).newbyteorder("<")
        self.pins[name] = np.frombuffer(binding.pinned, dtype).reshape(binding.shape)
        return self.constant(name, initializers.from_array(self.pins[name]))

    def constant(self, name: str, constant: Constant) -> Edge:
        """One weight, however often the function or the loop that stores it runs."""
        if constant not in self._constants:
            self._constants[constant] = Edge(name, self.folder.add(constant))
        return self._constants[constant]

    def literal(self, value: float | Sequence[int], dtype: str = "int64") -> Edge:
        with np.errstate(over="ignore"):  # a float that is too large for its type is an infinity
            return Edge(str(value), self.folder.add(initializers.from_array(np.array(value, dtype))))

    def apply(
        self,
        op: str,
        opset: int,
        inputs: Sequence[Held],
        attributes: Mapping[str, Attribute],
        outputs: Sequence[str],
    ) -> list[Edge]:
        structural = OPERATORS[op].structural
        deciding = [held for position, held in enumerate(inputs) if position in structural]
        given = [held for held in deciding if isinstance(held, Edge)]
        self._require_known(given, "a shape or a mode", _INSTEAD_OF_MASKS if op in _BY_MASK else "")
        edges = [None if held is None else edge_of(held) for held in inputs]
        sources = [
            self._structural(edge) if edge and position in structural else edge
            for position, edge in enumerate(edges)
        ]
        step = FlatNode(op, opset, sources, dict(attributes), len(outputs))
        arguments = [source.tensor if isinstance(source, Edge) else source for source in sources]
        results = self.lowerer.lower(op, arguments, attributes, len(outputs), opset)
        self._steps += not all(tensor.known for tensor in results)
        check_step_count(self._steps)
        return [
            Edge(name, tensor, None if tensor.known else step, position)
            for position, (name, tensor) in enumerate(zip(outputs, results, strict=True))
        ]

    def cut(self, edge: Edge, axis: int, start: int, stop: int, keep_axis: bool = True) -> Edge:
        bounds = [self.literal([each]) for each in (start, stop, axis)]
        part = self._rearrange("Slice", [edge, *bounds])
        return part if keep_axis else self._rearrange("Squeeze", [part, bounds[-1]])

    def join(self, edges: Sequence[Edge], axis: int, new_axis: bool) -> Edge:
        if new_axis:
            axes = self.literal([axis])
            edges = [self._rearrange("Unsqueeze", [edge, axes]) for edge in edges]
        return self._rearrange("Concat", edges, axis=axis)

    def _rearrange(self, op: str, inputs: Sequence[Edge], **attributes: Attribute) -> Edge:
        return self.apply(op, _OWN_OPSET, inputs, attributes, [inputs[0].name])[0]

    def _require_known(self, edges: Sequence[Edge], decides: str, other_way: str = "") -> None:
        unknown = [edge for edge in edges if not edge.tensor.known]
        if not unknown:
            return
        reached = {*unknown, *(source for step in steps_behind(unknown) for source in step.edges())}
        causes = tuple(each.name for each in self.inputs if each in reached)
        if not causes:
            raise Unknowable()
        names = listing(edge.name for edge in unknown)
        verbs = f"decide {decides}, but depend" if unknown[1:] else f"decides {decides}, but depends"
        raise DependsOnData(
            f"{names} {verbs} on the data in input {listing(causes)}; "
            "fix that with --pin NAME=VALUE (the recorder then sees the value, so never pin a secret)"
            f"{other_way}",
            causes,
        )

    def _structural(self, edge: Edge) -> Structural:
        tensor = edge.tensor
        if tensor.count > MAX_LIST:
            raise SkeletonError(f"{edge.name!r} has {tensor.count:,} items, and the limit is {MAX_LIST:,}")
        array = self.folder.evaluate_now(tensor, repr(edge.name))
        return Structural(tensor.dtype, tensor.shape, tuple(array.reshape(-1).tolist()))

    def integers(self, edge: Edge, types: Set[str], decides: str) -> list[int]:
        if edge.tensor.dtype not in types:
            raise UnsupportedOperator(
                f"{edge.name!r} is {edge.tensor.dtype}, not {' or '.join(sorted(types))}"
            )
        self._require_known([edge], decides)
        return [int(item) for item in self._structural(edge).items]

    def integer(self, edge: Edge, types: Set[str], decides: str) -> int:
        if edge.tensor.count != 1:
            raise SkeletonError(f"{edge.name!r} must be one value, and has shape {list(edge.tensor.shape)}")
        return self.integers(edge, types, decides)[0]


def check_step_count(steps: int) -> None:
    if steps > MAX_NODES:
        raise SkeletonTooLarge(
            f"the model has over {MAX_NODES:,} nodes that depend on its inputs, which is the limit; "
            "split it into smaller models"
        )
