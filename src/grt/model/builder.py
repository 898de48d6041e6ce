"""Applies operators to tensors of fixed shapes, and notes those that are left for the GPU to compute.

The compiler's own lowering gives every tensor's shape, and tells whether it depends on the inputs. What
does not is folded: lazily, unless it decides a shape or a branch.
"""

from collections.abc import Mapping, Sequence, Set

import numpy as np

from gpustack.compiler.ir import placeholder
from gpustack.compiler.lowering import Lowerer
from gpustack.compiler.operators import OPERATORS
from gpustack.skeleton import MAX_LIST, OPSETS, Attribute, Binding, SkeletonError, Structural, Unsupported
from grt.model import constants
from grt.model.constants import Constant
from grt.model.folding import Folder
from grt.model.values import Edge, Step, Unknowable, steps_behind
from grt.tensors import Array, listing

_OWN_OPSET = 13  # of the nodes that stand in for sequences and loops


class DependsOnData(SkeletonError):
    def __init__(self, message: str, inputs: tuple[str, ...]) -> None:
        super().__init__(message)
        self.inputs = inputs


class Builder:
    def __init__(self) -> None:
        self.folder = Folder()
        self.lowerer = Lowerer(OPSETS[-1])
        self.inputs: list[Edge] = []
        self.pins: dict[str, Array] = {}
        self._constants: dict[Constant, Edge] = {}

    def input(self, name: str, binding: Binding) -> Edge:
        if binding.pinned is None:
            self.inputs.append(Edge(name, placeholder(binding.dtype, binding.shape, known=False)))
            return self.inputs[-1]
        dtype = np.dtype(binding.dtype).newbyteorder("<")
        self.pins[name] = np.frombuffer(binding.pinned, dtype).reshape(binding.shape)
        return self.constant(name, constants.from_array(self.pins[name]))

    def constant(self, name: str, constant: Constant) -> Edge:
        """One weight, however often the function or the loop that stores it runs."""
        if constant not in self._constants:
            self._constants[constant] = Edge(name, self.folder.add(constant))
        return self._constants[constant]

    def literal(self, value: int | Sequence[int], dtype: str = "int64") -> Edge:
        return Edge(str(value), self.folder.add(constants.from_array(np.array(value, dtype))))

    def apply(
        self,
        op: str,
        opset: int,
        inputs: Sequence[Edge | None],
        attributes: Mapping[str, Attribute],
        outputs: Sequence[str],
    ) -> list[Edge]:
        structural = OPERATORS[op].structural
        sources = [
            self.structural(edge) if edge and position in structural else edge
            for position, edge in enumerate(inputs)
        ]
        step = Step(op, opset, sources, dict(attributes), len(outputs))
        arguments = [source.tensor if isinstance(source, Edge) else source for source in sources]
        results = self.lowerer.lower(op, arguments, attributes, len(outputs), opset)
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

    def structural(self, edge: Edge, decides: str = "a shape or a mode") -> Structural:
        tensor = edge.tensor
        if not tensor.known:
            reached = {edge, *(source for step in steps_behind([edge]) for source in step.edges())}
            causes = tuple(each.name for each in self.inputs if each in reached)
            if not causes:
                raise Unknowable()
            raise DependsOnData(
                f"{edge.name!r} decides {decides}, but depends on the data in input {listing(causes)}; "
                "fix that with --pin NAME=VALUE",
                causes,
            )
        if tensor.count > MAX_LIST:
            raise SkeletonError(f"{edge.name!r} has {tensor.count:,} items, and the limit is {MAX_LIST:,}")
        array = self.folder.evaluate_now(tensor, repr(edge.name))
        return Structural(tensor.dtype, tensor.shape, tuple(array.reshape(-1).tolist()))

    def integers(self, edge: Edge, types: Set[str], decides: str) -> list[int]:
        if edge.tensor.dtype not in types:
            raise Unsupported(f"{edge.name!r} is {edge.tensor.dtype}, not {' or '.join(sorted(types))}")
        return [int(item) for item in self.structural(edge, decides).items]

    def integer(self, edge: Edge, types: Set[str], decides: str) -> int:
        if edge.tensor.count != 1:
            raise SkeletonError(f"{edge.name!r} must be one value, and has shape {list(edge.tensor.shape)}")
        return self.integers(edge, types, decides)[0]
