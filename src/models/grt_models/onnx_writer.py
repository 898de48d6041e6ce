"""Writes ONNX models node by node, for the zoo and for the language models.

A weight's values are produced only when the model is written, so a large network goes to a file with no more
than one weight in memory. Tensors are known by their names.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import onnx
from numpy.typing import DTypeLike, NDArray
from onnx import helper

OPSET = 17
IR_VERSION = 8

Operand = str | int | float | Sequence[int] | NDArray[Any]  # a tensor's name, or a constant

_MODEL_GRAPH, _GRAPH_INITIALIZER, _TENSOR_RAW_DATA = 7, 5, 9  # field numbers in onnx.proto
_LENGTH_DELIMITED = 2  # protobuf's wire type for bytes and messages


class _LazyWeight(NamedTuple):
    name: str
    dtype: np.dtype[Any]
    shape: Sequence[int]
    blocks: Callable[[], Iterable[NDArray[Any]]]

    def header(self) -> onnx.TensorProto:
        """Returns the tensor without its data."""
        return onnx.TensorProto(name=self.name, dims=self.shape, data_type=_type_code(self.dtype))

    def data(self) -> Iterable[memoryview]:
        for block in self.blocks():
            yield np.ascontiguousarray(block, self.dtype).reshape(-1).view(np.uint8).data

    def read(self) -> NDArray[Any]:
        parts = list(self.data())
        return np.frombuffer(parts[0] if len(parts) == 1 else b"".join(parts), self.dtype).reshape(self.shape)


class LazyModel(NamedTuple):
    """A model whose weights have no data yet, and a function for each that reads it."""

    proto: onnx.ModelProto
    readers: Mapping[str, Callable[[], NDArray[Any]]]


class OnnxWriter:
    """An ONNX model under construction. Calling it applies an operator, as in `g("Mul", x, 0.5)`.

    Such a call makes constants of the operands that are not names: int64 of Python's integers, and float32
    of its floats. An operator outside ONNX's own domain is named as in "ai.grt.Attend".

    Finish with one call of `write`, `to_proto` or `to_lazy`.
    """

    def __init__(self, name: str, opset: int = OPSET) -> None:
        self.opset = opset
        self.nodes: list[onnx.NodeProto] = []
        self.outputs: list[onnx.ValueInfoProto] = []
        self.functions: list[onnx.FunctionProto] = []
        self.metadata: dict[str, str] = {}
        self._name = name
        self._inputs: dict[str, onnx.ValueInfoProto] = {}
        self._weights: dict[str, _LazyWeight] = {}
        self._numbers = itertools.count()

    def __call__(self, op: str, *operands: Operand, **attributes: Any) -> str:
        inputs = [operand if isinstance(operand, str) else self.constant(operand) for operand in operands]
        return self.add_node(op, inputs, self._new_name(), **attributes)

    def add_node(
        self, op: str, inputs: Sequence[str], output: str, name: str | None = None, **attributes: Any
    ) -> str:
        """Adds a node under the caller's own names, and returns `output`."""
        domain, _, op = op.rpartition(".")
        self.nodes.append(helper.make_node(op, inputs, [output], name, domain=domain or None, **attributes))
        return output

    def input(self, name: str, dtype: DTypeLike, *shape: int | str) -> str:
        """Declares an input, unless it is declared already, and returns its name."""
        self._inputs.setdefault(name, tensor_info(name, dtype, shape))
        return name

    def output(self, name: str, tensor: str) -> str:
        """Declares an output that copies `tensor`, with no type or shape, and returns its name."""
        self.outputs.append(onnx.ValueInfoProto(name=name))
        return self.add_node("Identity", [tensor], name)

    def weight(
        self, name: str, shape: Sequence[int], blocks: Iterable[NDArray[Any]], dtype: DTypeLike = np.float32
    ) -> str:
        """Adds a weight, unless one has that name already, and returns the name.

        `blocks` yields its values in C order. It is read only when the model is written, and weights are
        read in the order in which they were added.
        """
        return self._add_weight(name, dtype, shape, lambda: blocks)

    def stored(
        self, name: str, shape: Sequence[int], dtype: DTypeLike, read: Callable[[], NDArray[Any]]
    ) -> str:
        """Adds a weight as `weight` does, but one that can be read in any order, and again."""

        def blocks() -> Iterator[NDArray[Any]]:
            yield read()

        return self._add_weight(name, dtype, shape, blocks)

    def constant(self, value: Operand, name: str | None = None) -> str:
        """Adds a weight whose values are at hand, and returns its name."""
        array = np.asarray(value, np.float32 if isinstance(value, float) else None)
        return self.weight(name or self._new_name(), array.shape, [array], array.dtype)

    @property
    def weight_bytes(self) -> int:
        return sum(weight.dtype.itemsize * math.prod(weight.shape) for weight in self._weights.values())

    def to_lazy(self) -> LazyModel:
        model = self._empty_model()
        model.graph.CopyFrom(self._graph_without_weights())
        model.graph.initializer.extend(weight.header() for weight in self._weights.values())
        return LazyModel(model, {name: weight.read for name, weight in self._weights.items()})

    def to_proto(self) -> onnx.ModelProto:
        model = self.to_lazy().proto
        for tensor, weight in zip(model.graph.initializer, self._weights.values(), strict=True):
            tensor.raw_data = b"".join(weight.data())
        return model

    def write(self, file: BinaryIO) -> None:
        """Streams the model to a file.

        Protobuf would hold the weights three times over, so their fields are framed here.
        """
        graph = self._graph_without_weights().SerializeToString()
        headers = []
        graph_size = len(graph)
        for weight in self._weights.values():
            size = weight.dtype.itemsize * math.prod(weight.shape)
            header = weight.header().SerializeToString() + _field_header(_TENSOR_RAW_DATA, size)
            headers.append(_field_header(_GRAPH_INITIALIZER, len(header) + size) + header)
            graph_size += len(headers[-1]) + size

        file.write(self._empty_model().SerializeToString() + _field_header(_MODEL_GRAPH, graph_size) + graph)
        for header, weight in zip(headers, self._weights.values(), strict=True):
            file.write(header)
            for block in weight.data():
                file.write(block)

    def _add_weight(
        self, name: str, dtype: DTypeLike, shape: Sequence[int], blocks: Callable[[], Iterable[NDArray[Any]]]
    ) -> str:
        self._weights.setdefault(name, _LazyWeight(name, np.dtype(dtype), shape, blocks))
        return name

    def _empty_model(self) -> onnx.ModelProto:
        versions = {"": self.opset} | {node.domain: 1 for node in self.nodes if node.domain}
        opsets = [helper.make_opsetid(*pair) for pair in versions.items()]
        model = onnx.ModelProto(ir_version=IR_VERSION, opset_import=opsets, functions=self.functions)
        helper.set_model_props(model, self.metadata)
        return model

    def _graph_without_weights(self) -> onnx.GraphProto:
        return helper.make_graph(self.nodes, self._name, list(self._inputs.values()), self.outputs)

    def _new_name(self) -> str:
        return f"v{next(self._numbers)}"


def tensor_info(name: str, dtype: DTypeLike, shape: Sequence[int | str]) -> onnx.ValueInfoProto:
    """Returns the declaration of an input or an output."""
    return helper.make_tensor_value_info(name, _type_code(dtype), shape)


def _type_code(dtype: DTypeLike) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def _field_header(number: int, size: int) -> bytes:
    """Returns the bytes that come before a length-delimited protobuf field's `size` bytes of content."""
    header = bytearray([(number << 3) | _LENGTH_DELIMITED])
    while size >= 0x80:
        header.append((size & 0x7F) | 0x80)
        size >>= 7
    return bytes([*header, size])
