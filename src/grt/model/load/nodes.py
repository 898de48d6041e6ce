"""Reads the nodes of an ONNX graph, subgraph or function into plain Python objects, for `flatten.walk`.

Each node becomes an `Operation`, and each list of nodes a `Body`. A node with an unsupported attribute is
only marked with an `obstacle` here, since the model may never need that node.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np
import onnx
from onnx import AttributeProto

from gpustack.compiler.topological_order import dependencies_first
from gpustack.skeleton import (
    MAX_NODES,
    OPSETS,
    Attribute,
    SkeletonError,
    SkeletonTooLarge,
    UnsupportedOperator,
)
from grt.model.load import initializers
from grt.model.load.initializers import Constant
from grt.model.load.io import ValueInfo, read_value_info, text

# This counts nodes with functions expanded and loops unrolled. It is above a skeleton's limit because most
# exported nodes only compute shapes, and fold away.
MAX_GRAPH_NODES = 4 * MAX_NODES
OLDEST_OPSET = 7  # older ones broadcast by other rules
_CONSTANT_TYPES = {
    ("value_float", AttributeProto.FLOAT): "float32",
    ("value_floats", AttributeProto.FLOATS): "float32",
    ("value_int", AttributeProto.INT): "int64",
    ("value_ints", AttributeProto.INTS): "int64",
}


@dataclass(eq=False, slots=True)
class Operation:
    """One node of the model. An input or output that is left out has an empty name."""

    title: str  # how messages name it
    op: str  # the operator's name, prefixed by its domain unless that is ONNX's own
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    proto: onnx.NodeProto
    reader: NodeReader
    attributes: dict[str, Attribute] = field(default_factory=dict)
    graphs: dict[str, Subgraph] = field(default_factory=dict)
    literal: Constant | None = None  # an extra last input, which the model stores as an attribute
    obstacle: str | None = None  # why the node cannot run, whatever the shapes

    def reads(self) -> list[str]:
        """Returns the names of its inputs, and of the outer tensors that its subgraphs use."""
        return [*self.inputs, *(name for graph in self.graphs.values() for name in graph.captures)]


@dataclass(eq=False)
class Body:
    """The contents of a graph, a subgraph or a function. Tensors are known by their names."""

    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    constants: dict[str, Constant]  # initializers and Constant nodes alike
    operations: list[Operation]
    annotations: Sequence[onnx.ValueInfoProto]
    _needed: dict[tuple[str, ...], list[Operation]] = field(default_factory=dict)

    @cached_property
    def makers(self) -> dict[str, Operation]:
        """Maps each computed tensor's name to the operation that computes it."""
        return {name: operation for operation in self.operations for name in operation.outputs if name}

    @cached_property
    def declared(self) -> dict[str, ValueInfo]:
        """Returns the types and shapes that the exporter noted. They may be stale, so no result uses them."""
        return {info.name: info for info in map(read_value_info, self.annotations)}

    def needed(self, outputs: tuple[str, ...]) -> list[Operation]:
        """Returns the operations that these tensors depend on, each after its inputs."""
        if outputs not in self._needed:
            order = dependencies_first(
                self._makers_of(outputs), lambda operation: self._makers_of(operation.reads())
            )
            self._needed[outputs] = list(order)
        return self._needed[outputs]

    def _makers_of(self, names: Iterable[str]) -> list[Operation]:
        return [self.makers[name] for name in names if name in self.makers]


class Subgraph:
    """A branch or a loop's body. It is read only if it runs, so one that never does may hold anything."""

    def __init__(self, proto: onnx.GraphProto, reader: NodeReader) -> None:
        self._proto, self._reader = proto, reader
        self.captures = _captures(proto)

    @cached_property
    def body(self) -> Body:
        return self._reader.graph(self._proto)


class NodeReader:
    """Reads nodes that share their opsets. `path` is the model's file, if it has one."""

    def __init__(self, opsets: Mapping[str, int], path: Path | None, standard: bool = False) -> None:
        self.opsets, self.path = opsets, path
        self.standard = standard  # whether the nodes are ONNX's definition of an operator, not the user's

    @property
    def opset(self) -> int:
        """Returns the opset for ONNX's own operators. Nodes of opsets 7 and 8 are upgraded to opset 9."""
        if "" not in self.opsets:
            raise UnsupportedOperator("the model imports no ONNX opset; export it again")
        if not OLDEST_OPSET <= self.opsets[""] <= OPSETS[-1]:
            raise UnsupportedOperator(
                f"opset {self.opsets['']} is not supported; "
                f"export the model with an opset from {OLDEST_OPSET} to {OPSETS[-1]}"
            )
        return max(self.opsets[""], OPSETS[0])

    def graph(
        self,
        graph: onnx.GraphProto,
        scanned: Iterable[tuple[onnx.TensorProto, memoryview | None]] = (),
    ) -> Body:
        """Reads a graph. `scanned` are the initializers that were taken out of it, each with its raw data."""
        dense = [*scanned, *((tensor, None) for tensor in graph.initializer)]
        stored = [
            (text(tensor.name), initializers.from_proto(tensor.name, tensor, raw, self.path))
            for tensor, raw in dense
        ]
        stored += [
            (text(sparse.values.name), initializers.from_sparse(sparse.values.name, sparse, self.path))
            for sparse in graph.sparse_initializer
        ]
        initialized = {name for name, _ in stored}
        inputs = [text(value.name) for value in graph.input if text(value.name) not in initialized]
        outputs = [value.name for value in graph.output]
        return self._body(inputs, outputs, stored, graph.node, [*graph.value_info, *graph.output])

    def function(self, function: onnx.FunctionProto) -> Body:
        return self._body(function.input, function.output, [], function.node, function.value_info)

    def _body(
        self,
        inputs: Sequence[str],
        outputs: Sequence[str],
        stored: list[tuple[str, Constant]],
        nodes: Sequence[onnx.NodeProto],
        annotations: Sequence[onnx.ValueInfoProto],
    ) -> Body:
        check_node_count(len(nodes))
        operations = []
        for number, node in enumerate(nodes):
            if constant := self._constant(node):
                stored.append((text(node.output[0]), constant))
            else:
                operations.append(self._operation(number, node))
        names = tuple(map(text, inputs))
        computed = (name for operation in operations for name in operation.outputs if name)
        _check_unique([*names, *(name for name, _ in stored), *computed])
        return Body(names, tuple(map(text, outputs)), dict(stored), operations, annotations)

    def _constant(self, node: onnx.NodeProto) -> Constant | None:
        """Returns a Constant node's tensor, or None for any other node or an unsupported kind of constant."""
        if node.op_type != "Constant" or domain_of(node.domain):
            return None
        if (len(node.input), len(node.output), len(node.attribute)) != (0, 1, 1):
            return None
        attribute = node.attribute[0]
        if (attribute.name, attribute.type) == ("value", AttributeProto.TENSOR):
            return initializers.from_proto(node.output[0], attribute.t, None, self.path)
        if (attribute.name, attribute.type) == ("sparse_value", AttributeProto.SPARSE_TENSOR):
            return initializers.from_sparse(node.output[0], attribute.sparse_tensor, self.path)
        if dtype := _CONSTANT_TYPES.get((attribute.name, attribute.type)):
            return initializers.from_array(np.array(_attribute(attribute), dtype))
        return None

    def _operation(self, number: int, node: onnx.NodeProto) -> Operation:
        domain = domain_of(node.domain)
        op = f"{domain}.{text(node.op_type)}" if domain else text(node.op_type)
        op = op if op.isprintable() else repr(op)
        title = f"node {text(node.name)!r} ({op})" if node.name else f"node {number} ({op})"
        operation = Operation(title, op, _names(node.input), _names(node.output), node, self)
        for attribute in sorted(node.attribute, key=lambda attribute: text(attribute.name)):
            self._add_attribute(operation, attribute)
        if op == "Constant":
            operation.obstacle = "only a tensor of numbers is supported"
        if self.opsets.get("", OPSETS[0]) < OPSETS[0]:
            _upgrade(operation)
        return operation

    def _add_attribute(self, operation: Operation, attribute: AttributeProto) -> None:
        name, value = text(attribute.name), _attribute(attribute)
        if attribute.ref_attr_name:
            operation.obstacle = (
                f"attribute {name!r} refers to a function's attribute, but is not in a function"
            )
        elif value is not None:
            operation.attributes[name] = value
        elif attribute.type == AttributeProto.GRAPH:
            operation.graphs[name] = Subgraph(attribute.g, self)
        elif (operation.op, name, attribute.type) == ("ConstantOfShape", "value", AttributeProto.TENSOR):
            # It may be learned, so it must stay out of the skeleton like any weight.
            operation.literal = initializers.from_proto(operation.title, attribute.t, None, self.path)
        elif (operation.op, name) != ("Optional", "type"):  # the type of an absent value decides nothing
            operation.obstacle = f"attribute {name!r} is of a kind that is not supported"


def check_node_count(count: int) -> None:
    """Refuses a model that has too many nodes to flatten."""
    if count > MAX_GRAPH_NODES:
        raise SkeletonTooLarge(
            f"the model has over {MAX_GRAPH_NODES:,} nodes, the limit with its functions expanded and its "
            "loops unrolled; split it into smaller models"
        )


def domain_of(field: str | bytes) -> str:
    """Returns a domain's name. ONNX's own domain has two spellings, and both give the empty string."""
    return "" if field == "ai.onnx" else text(field)


def read_opsets(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    """Returns the version of each imported domain. If one is imported twice, its highest version counts."""
    ascending = sorted(imports, key=lambda opset: opset.version)
    return {domain_of(opset.domain): opset.version for opset in ascending}


def all_nodes(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """Yields these nodes, and those of their subgraphs at any depth."""
    for node in nodes:
        yield node
        for graph in _graphs(node):
            yield from all_nodes(graph.node)


def _graphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.type == AttributeProto.GRAPH]


def _captures(graph: onnx.GraphProto) -> list[str]:
    """Returns the names that a graph takes from the graphs around it."""
    own = [value.name for value in graph.input] + [tensor.name for tensor in graph.initializer]
    own += [sparse.values.name for sparse in graph.sparse_initializer]
    read = [value.name for value in graph.output]
    for node in graph.node:
        own += node.output
        read += [*node.input, *(name for inner in _graphs(node) for name in _captures(inner))]
    defined = {"", *map(text, own)}
    return [name for name in dict.fromkeys(map(text, read)) if name not in defined]


def _upgrade(operation: Operation) -> None:
    """Rewrites a node of opset 7 or 8 for opset 9, which changed the meaning of only these operators."""
    attributes = operation.attributes
    if operation.op == "BatchNormalization" and attributes.pop("spatial", 1) != 1:
        operation.obstacle = "spatial=0 is not supported; export the model with opset 9 or later"
    elif operation.op == "Upsample" and "scales" in attributes:
        scales = attributes.pop("scales")
        if isinstance(scales, tuple) and all(isinstance(scale, float) for scale in scales):
            operation.literal = initializers.from_array(np.array(scales, "float32"))
    elif operation.op == "Scan":
        operation.obstacle = "a Scan over batches is not supported; export the model with opset 9 or later"


def _check_unique(names: list[str]) -> None:
    seen = set()
    for name in names:
        if name in seen:
            raise SkeletonError(f"tensor {name!r} is defined twice; export the model again")
        seen.add(name)


def _names(listed: Iterable[str]) -> tuple[str, ...]:
    """Returns a node's input or output names, without the omitted ones at the end."""
    names = list(map(text, listed))
    while names and not names[-1]:
        names.pop()
    return tuple(names)


def _attribute(attribute: AttributeProto) -> Attribute | None:
    """Returns the value of a number, a string or a list of them, or None for any other kind."""
    match attribute.type:
        case AttributeProto.INT:
            return int(attribute.i)
        case AttributeProto.FLOAT:
            return float(attribute.f)
        case AttributeProto.STRING:
            return text(attribute.s)
        case AttributeProto.INTS:
            return tuple(attribute.ints)
        case AttributeProto.FLOATS:
            return tuple(attribute.floats)
        case AttributeProto.STRINGS:
            return tuple(map(text, attribute.strings))
    return None
