"""Lifts the initializers' bytes out of a serialized model before protobuf parses it.

Protobuf copies every byte that it parses, and again whenever a field is read, which would hold a large
model in memory nearly three times. This way the weights stay where they were read.
"""

from collections.abc import Iterator
from typing import NamedTuple

from google.protobuf.message import DecodeError

_MODEL_GRAPH, _GRAPH_INITIALIZER, _TENSOR_RAW_DATA = 7, 5, 9  # field numbers in onnx.proto
_VARINT, _DELIMITED = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}


class ScannedModel(NamedTuple):
    model: bytes  # a ModelProto without its graph
    graph: bytes  # a GraphProto without its initializers
    initializers: list[tuple[bytes, memoryview | None]]  # each a TensorProto, and its raw_data


def lift(data: memoryview) -> ScannedModel:
    """Raises DecodeError for bytes that are no protobuf message."""
    model, graphs = _without(data, _MODEL_GRAPH)
    graph, initializers = [], []
    for part in graphs:  # a message that is repeated is merged
        rest, tensors = _without(part, _GRAPH_INITIALIZER)
        graph.append(rest)
        for tensor in tensors:
            header, contents = _without(tensor, _TENSOR_RAW_DATA)
            initializers.append((header, contents[-1] if contents else None))
    return ScannedModel(model, b"".join(graph), initializers)


def _without(message: memoryview, number: int) -> tuple[bytes, list[memoryview]]:
    """The message less one field, and that field's values."""
    kept, values, resume = [], [], 0
    for key, start, payload, end in _fields(message):
        if key == number << 3 | _DELIMITED:
            kept.append(message[resume:start])
            values.append(message[payload:end])
            resume = end
    return b"".join([*kept, message[resume:]]), values


def _fields(message: memoryview) -> Iterator[tuple[int, int, int, int]]:
    """Each field's key, and where the field starts, its payload starts, and both end."""
    start = 0
    while start < len(message):
        key, payload = _varint(message, start)
        kind = key & 7
        if key < 8:
            raise DecodeError("a field has no number")
        if kind == _VARINT:
            end = _varint(message, payload)[1]
        elif kind == _DELIMITED:
            size, payload = _varint(message, payload)
            end = payload + size
        elif kind in _FIXED_SIZES:
            end = payload + _FIXED_SIZES[kind]
        else:
            raise DecodeError("a field is of no known kind")
        if end > len(message):
            raise DecodeError("a field is cut short")
        yield key, start, payload, end
        start = end


def _varint(message: memoryview, start: int) -> tuple[int, int]:
    value = 0
    for count, byte in enumerate(message[start : start + 10]):
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return value, start + count + 1
    raise DecodeError("a number is cut short")
