"""Reads an ONNX model into plain Python objects. No other module walks protobuf messages."""

import os
import stat
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import AttributeProto

from gpuspec.shaders import ITEM_SIZES
from gpustack.skeleton import MAX_NODES, Attribute
from grt.errors import InputError
from grt.model import constants, wire
from grt.model.constants import Constant
from grt.model.ports import Port

ModelSource = str | os.PathLike[str] | bytes | onnx.ModelProto

MAX_FILE_SIZE = 2 << 30  # protobuf's own limit
MAX_GRAPH_NODES = 4 * MAX_NODES  # most nodes of an exported graph only compute shapes, and fold away
_ONNX_DOMAINS = ("", "ai.onnx")
_CONSTANT_TYPES = {
    ("value_float", AttributeProto.FLOAT): "float32",
    ("value_floats", AttributeProto.FLOATS): "float32",
    ("value_int", AttributeProto.INT): "int64",
    ("value_ints", AttributeProto.INTS): "int64",
}


class Operation(NamedTuple):
    """A node. An input or output that is left out has an empty name."""

    title: str  # how messages name it
    op: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: dict[str, Attribute]
    obstacle: str | None  # what rules it out, whatever the shapes


class Graph(NamedTuple):
    opset: int
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    constants: dict[str, Constant]  # initializers and Constant nodes alike
    operations: list[Operation]


_Initializers = Iterable[tuple[onnx.TensorProto, memoryview | None]]


def read_graph(source: ModelSource) -> Graph:
    if isinstance(source, onnx.ModelProto):
        initializers = ((tensor, None) for tensor in source.graph.initializer)
        return _convert("the model", source, source.graph, initializers, None)
    if isinstance(source, bytes):
        return _parse("the model", source, None)
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"a model is a path, bytes or an onnx.ModelProto, not {type(source).__name__}")
    title = repr(os.fspath(source))
    return _parse(title, _read_file(title, Path(source)), Path(source).absolute())


def _read_file(title: str, path: Path) -> bytes:
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            kind = "a folder" if stat.S_ISDIR(status.st_mode) else "not a regular file"
            raise InputError(f"{title} is {kind}; give the path of an .onnx file")
        if status.st_size > MAX_FILE_SIZE:
            raise InputError(f"{title} passes ONNX's limit of 2 GiB; save its weights as external data")
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read the model {title}: {error.strerror}") from None
    except ValueError:
        raise InputError(f"{title} is not a valid path") from None


def _parse(title: str, data: bytes, path: Path | None) -> Graph:
    if not data:
        raise InputError(f"{title} is empty; export or download it again")
    try:
        lifted = wire.lift(memoryview(data))
        model, graph = onnx.ModelProto.FromString(lifted.model), onnx.GraphProto.FromString(lifted.graph)
        initializers = [(onnx.TensorProto.FromString(header), raw) for header, raw in lifted.initializers]
    except DecodeError:
        raise InputError(
            f"{title} is not an ONNX model, or is damaged; export or download it again"
        ) from None
    return _convert(title, model, graph, initializers, path)


def _convert(
    title: str, model: onnx.ModelProto, graph: onnx.GraphProto, initializers: _Initializers, path: Path | None
) -> Graph:
    opsets = [entry.version for entry in model.opset_import if entry.domain in _ONNX_DOMAINS]
    if not graph.output or not opsets:
        lack = "imports no ONNX opset" if graph.output else "has no outputs"
        raise InputError(f"{title} is not a whole ONNX model: it {lack}")
    if len(graph.node) > MAX_GRAPH_NODES:
        raise InputError(f"{title} has {len(graph.node):,} nodes, and the limit is {MAX_GRAPH_NODES:,}")
    if graph.sparse_initializer:
        raise InputError(f"{title} has sparse initializers, which are not supported; store them dense")

    stored = [
        (_text(tensor.name), constants.from_proto(tensor.name, tensor, raw, path))
        for tensor, raw in initializers
    ]
    initialized = {name for name, _ in stored}
    inputs = tuple(_port("input", value) for value in graph.input if value.name not in initialized)
    operations = []
    for number, node in enumerate(graph.node):
        if constant := _constant(node, path):
            stored.append((_text(node.output[0]), constant))
        elif fill := _fill_value(node, path):
            name = f"{_text(node.output[0])} (value)"
            stored.append((name, fill))
            operation = _operation(number, node)
            operations.append(operation._replace(inputs=(*operation.inputs, name), obstacle=None))
        else:
            operations.append(_operation(number, node))

    names = [port.name for port in inputs] + [name for name, _ in stored]
    _check_unique(title, names + [name for operation in operations for name in operation.outputs if name])
    outputs = tuple(_port("output", value) for value in graph.output)
    return Graph(max(opsets), inputs, outputs, dict(stored), operations)


def _check_unique(title: str, names: list[str]) -> None:
    seen = set()
    for name in names:
        if name in seen:
            raise InputError(f"{title} is not a valid ONNX model: it defines {name!r} twice")
        seen.add(name)


def _text(field: str | bytes) -> str:
    """Protobuf hands over bytes where a string is not UTF-8."""
    return field if isinstance(field, str) else field.decode(errors="backslashreplace")


def _port(role: str, value: onnx.ValueInfoProto) -> Port:
    name, tensor = _text(value.name), value.type.tensor_type
    if value.type.WhichOneof("value") not in ("tensor_type", None):
        raise InputError(
            f"{role} {name!r} is not a plain tensor; sequences, maps and options are not supported"
        )
    dtype = constants.dtype_name(tensor.elem_type)
    if dtype not in ITEM_SIZES and (role, dtype) != ("output", "undefined"):
        raise InputError(f"{role} {name!r} is of type {dtype}, which is not supported")
    return Port(name, dtype, tuple(map(_size, tensor.shape.dim)) if tensor.HasField("shape") else None)


def _size(dim: onnx.TensorShapeProto.Dimension) -> int | str | None:
    if dim.HasField("dim_value"):
        return int(dim.dim_value) if dim.dim_value >= 0 else None
    return None if dim.dim_param in ("", "?", "-1") else _text(dim.dim_param)


def _is_constant(node: onnx.NodeProto) -> bool:
    return node.op_type == "Constant" and node.domain in _ONNX_DOMAINS


def _constant(node: onnx.NodeProto, path: Path | None) -> Constant | None:
    if not _is_constant(node) or (len(node.input), len(node.output), len(node.attribute)) != (0, 1, 1):
        return None
    attribute = node.attribute[0]
    if (attribute.name, attribute.type) == ("value", AttributeProto.TENSOR):
        return constants.from_proto(node.output[0], attribute.t, None, path)
    if dtype := _CONSTANT_TYPES.get((attribute.name, attribute.type)):
        return constants.from_array(np.array(_attribute(attribute), dtype))
    return None


def _fill_value(node: onnx.NodeProto, path: Path | None) -> Constant | None:
    """ConstantOfShape's value may be learned, so it becomes an input and stays out of the skeleton."""
    if (node.op_type, len(node.input), len(node.output), len(node.attribute)) != ("ConstantOfShape", 1, 1, 1):
        return None
    attribute = node.attribute[0]
    if (attribute.name, attribute.type) != ("value", AttributeProto.TENSOR):
        return None
    return constants.from_proto(node.output[0], attribute.t, None, path)


def _operation(number: int, node: onnx.NodeProto) -> Operation:
    op = (
        _text(node.op_type) if node.domain in _ONNX_DOMAINS else f"{_text(node.domain)}.{_text(node.op_type)}"
    )
    op = op if op.isprintable() else repr(op)
    attributes: dict[str, Attribute] = {}
    obstacle = "only a dense tensor of numbers is supported" if _is_constant(node) else None
    for attribute in node.attribute:
        value = _attribute(attribute)
        if value is None:
            obstacle = obstacle or f"attribute {attribute.name!r} is of a kind that is not supported"
        else:
            attributes[_text(attribute.name)] = value
    title = f"node {_text(node.name)!r} ({op})" if node.name else f"node {number} ({op})"
    ordered = dict(sorted(attributes.items()))
    return Operation(title, op, _names(node.input), _names(node.output), ordered, obstacle)


def _names(listed: Iterable[str]) -> tuple[str, ...]:
    names = list(map(_text, listed))
    while names and not names[-1]:
        names.pop()
    return tuple(names)


def _attribute(attribute: AttributeProto) -> Attribute | None:
    match attribute.type:
        case AttributeProto.INT:
            return int(attribute.i)
        case AttributeProto.FLOAT:
            return float(attribute.f)
        case AttributeProto.STRING:
            return _text(attribute.s)
        case AttributeProto.INTS:
            return tuple(attribute.ints)
        case AttributeProto.FLOATS:
            return tuple(attribute.floats)
        case AttributeProto.STRINGS:
            return tuple(map(_text, attribute.strings))
    return None
