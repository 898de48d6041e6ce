"""Walks a graph with fixed input shapes, and finds what is left for the GPU to compute.

The compiler's own lowering gives every tensor's shape, and tells whether it depends on the inputs. What
does not is folded: lazily, unless it fills a structural input.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from gpustack.compiler.ir import Tensor, constant, dependencies_first, placeholder, stored
from gpustack.compiler.lowering import Lowerer
from gpustack.compiler.operators import OPERATORS
from gpustack.compiler.views import reshape
from gpustack.skeleton import MAX_LIST, Attribute, Binding, SkeletonError, Structural
from grt.errors import InputError
from grt.model import constants
from grt.model.folding import Folder
from grt.model.graph import Graph, Operation
from grt.tensors import Array, listing


class NeedsPins(InputError):
    """A shape or a branch depends on the data in these inputs."""

    def __init__(self, message: str, inputs: tuple[str, ...] = ()) -> None:
        super().__init__(message)
        self.inputs = inputs


@dataclass(eq=False, slots=True)
class Edge:
    """A tensor of the graph. It has a step only if the GPU computes it."""

    name: str
    tensor: Tensor
    step: Step | None = None
    position: int = 0  # among its step's outputs


@dataclass(eq=False, slots=True)
class Step:
    op: str
    inputs: Sequence[Edge | Structural | None]
    attributes: dict[str, Attribute]
    outputs: int

    def edges(self) -> list[Edge]:
        return [source for source in self.inputs if isinstance(source, Edge)]


def needed_operations(graph: Graph) -> list[Operation]:
    """Those that the outputs depend on, each after its inputs. Refuses any that is not supported."""
    makers = {name: number for number, each in enumerate(graph.operations) for name in each.outputs if name}

    def makers_of(names: Sequence[str]) -> list[int]:
        return [makers[name] for name in names if name in makers]

    last = makers_of([port.name for port in graph.outputs])
    order = dependencies_first(last, lambda number: makers_of(graph.operations[number].inputs))
    needed = [graph.operations[number] for number in order]
    for operation in needed:
        if operation.op not in OPERATORS and operation.op != "Constant":
            others = sorted({each.op for each in needed} - {operation.op, "Constant", *OPERATORS})
            raise InputError(
                f"{operation.title}: operator {operation.op} is not supported"
                + (f", nor is {listing(others)}" if others else "; export the model without it")
            )
        if operation.obstacle:
            raise InputError(f"{operation.title}: {operation.obstacle}")
    return needed


class Trace:
    def __init__(self, graph: Graph, operations: Sequence[Operation], bindings: Sequence[Binding]) -> None:
        self._graph = graph
        self._edges: dict[str, Edge] = {}
        self._uses = Counter(name for operation in operations for name in operation.inputs)
        self._uses.update(port.name for port in graph.outputs)
        self.folder = Folder()
        self.lowerer = Lowerer(graph.opset)
        self.inputs: list[Edge] = []
        self.pins: dict[str, Array] = {}

        for port, binding in zip(graph.inputs, bindings, strict=True):
            try:
                self._bind(port.name, binding)
            except SkeletonError as error:
                raise InputError(f"input {port.name!r}: {error}") from None
        for operation in operations:
            try:
                self._visit(operation)
            except SkeletonError as error:
                raise InputError(f"{operation.title}: {error}") from None
            except NeedsPins as error:
                raise NeedsPins(f"{operation.title}: {error}", error.inputs) from None
        self.outputs = [self._edge(port.name) for port in graph.outputs]

    def _bind(self, name: str, binding: Binding) -> None:
        edge = self._edges[name] = Edge(name, placeholder(binding.dtype, binding.shape, known=False))
        if binding.pinned is None:
            self.inputs.append(edge)
        else:
            dtype = np.dtype(binding.dtype).newbyteorder("<")
            self.pins[name] = np.frombuffer(binding.pinned, dtype).reshape(binding.shape)
            edge.tensor = self.folder.add(constants.from_array(self.pins[name]))

    def _edge(self, name: str) -> Edge:
        if name not in self._edges:
            if name not in self._graph.constants:
                raise SkeletonError(f"tensor {name!r} is never computed, or is computed from itself")
            self._edges[name] = Edge(name, self.folder.add(self._graph.constants[name]))
        return self._edges[name]

    def _visit(self, operation: Operation) -> None:
        structural = OPERATORS[operation.op].structural
        inputs = [
            None if not name else self._structural(name) if position in structural else self._edge(name)
            for position, name in enumerate(operation.inputs)
        ]
        step = Step(operation.op, inputs, operation.attributes, len(operation.outputs))
        arguments = [source.tensor if isinstance(source, Edge) else source for source in inputs]
        results = self.lowerer.lower(step.op, arguments, step.attributes, step.outputs)
        if step.op == "BatchNormalization":
            step = self._folded_into_conv(step) or step
        for position, (name, tensor) in enumerate(zip(operation.outputs, results, strict=True)):
            self._edges[name] = Edge(name, tensor, None if tensor.known else step, position)

    def _structural(self, name: str) -> Structural:
        edge = self._edge(name)
        tensor = edge.tensor
        if not tensor.known:
            reached = set(dependencies_first([edge], lambda each: each.step.edges() if each.step else ()))
            causes = [each.name for each in self.inputs if each in reached]
            raise NeedsPins(
                f"{name!r} decides a shape or a mode, but depends on the data in input {listing(causes)}; "
                "fix that with --pin NAME=VALUE",
                tuple(causes),
            )
        if tensor.count > MAX_LIST:
            raise SkeletonError(f"{name!r} has {tensor.count:,} items, and the limit is {MAX_LIST:,}")
        array = self.folder.evaluate(tensor, repr(name))
        edge.tensor = self.folder.add(constants.from_array(array))  # so that it is computed only once
        return Structural(tensor.dtype, tensor.shape, tuple(array.reshape(-1).tolist()))

    def _folded_into_conv(self, norm: Step) -> Step | None:
        """The convolution that has a normalisation's result, if nothing else reads the one before it."""
        convolved, *statistics = norm.edges()
        conv = convolved.step
        if conv is None or conv.op != "Conv" or self._uses[convolved.name] > 1:
            return None
        images, filters, *bias = conv.edges()
        if not all(edge.tensor.known for edge in (filters, *bias, *statistics)) or not filters.tensor.count:
            return None
        scale, shift, mean, variance = (edge.tensor for edge in statistics)
        zeros = stored(constant(filters.tensor.dtype, 0, scale.shape))
        new_filters = self._normalised(filters.tensor, (scale, zeros, zeros, variance), norm.attributes)
        old_bias = bias[0].tensor if bias else zeros
        new_bias = self._normalised(old_bias, (scale, shift, mean, variance), norm.attributes)
        inputs = [images, Edge(filters.name, new_filters), Edge(statistics[1].name, new_bias)]
        return Step("Conv", inputs, conv.attributes, 1)

    def _normalised(
        self, weights: Tensor, statistics: Sequence[Tensor], attributes: Mapping[str, Attribute]
    ) -> Tensor:
        """Normalises weights, whose first axis is the convolution's output channel, as a batch of one."""
        batch = reshape(weights, (1, weights.shape[0], weights.count // weights.shape[0]))
        (result,) = self.lowerer.lower("BatchNormalization", (batch, *statistics), attributes, 1)
        return reshape(result, weights.shape)
