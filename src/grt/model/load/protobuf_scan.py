"""Takes the weights' bytes out of a serialized ONNX model, so that protobuf parses only the rest.

Protobuf copies every byte that it parses, and again whenever a field is read, which would hold a large
model in memory nearly three times. This module scans the wire format itself, and gives `graph` the weights
as views of the bytes that were read.
"""

from collections.abc import Iterator
from typing import NamedTuple

from google.protobuf.message import DecodeError

_MODEL_GRAPH, _GRAPH_INITIALIZER, _TENSOR_RAW_DATA = 7, 5, 9  # field numbers in onnx.proto
_VARINT, _LENGTH_DELIMITED = 0, 2  # protobuf's wire types
_FIXED_SIZES = {1: 8, 5: 4}  # in bytes, for the wire types of fixed size
_MAX_VARINT_SIZE = 10


class ScannedModel(NamedTuple):
    """A serialized model in parts, each of which protobuf can parse."""

    model: bytes  # a ModelProto without its graph
    graph: bytes  # a GraphProto without its initializers
    initializers: list[tuple[bytes, memoryview | None]]  # each a TensorProto, and its raw_data


class _Field(NamedTuple):
    """One field of a message. `start`, `payload_start` and `end` are offsets in the message."""

    number: int
    wire_type: int
    start: int
    payload_start: int
    end: int


def scan_model(data: memoryview) -> ScannedModel:
    """Splits a serialized model into its parts. Raises DecodeError if it is not a protobuf message."""
    model, graphs = _extract_field(data, _MODEL_GRAPH)
    graph_parts, initializers = [], []
    for graph in graphs:  # protobuf merges a message that occurs more than once
        rest, tensors = _extract_field(graph, _GRAPH_INITIALIZER)
        graph_parts.append(rest)
        for tensor in tensors:
            header, contents = _extract_field(tensor, _TENSOR_RAW_DATA)
            initializers.append((header, contents[-1] if contents else None))
    return ScannedModel(model, b"".join(graph_parts), initializers)


def _extract_field(message: memoryview, number: int) -> tuple[bytes, list[memoryview]]:
    """Returns the message without a length-delimited field, and that field's values."""
    kept, values = [], []
    kept_from = 0
    for field in _fields(message):
        if field.number == number and field.wire_type == _LENGTH_DELIMITED:
            kept.append(message[kept_from : field.start])
            values.append(message[field.payload_start : field.end])
            kept_from = field.end
    return b"".join([*kept, message[kept_from:]]), values


def _fields(message: memoryview) -> Iterator[_Field]:
    """Yields a message's own fields, without looking inside them."""
    start = 0
    while start < len(message):
        tag, payload_start = _read_varint(message, start)
        number, wire_type = tag >> 3, tag & 7
        if number == 0:
            raise DecodeError("a field has no number")
        if wire_type == _VARINT:
            _, end = _read_varint(message, payload_start)
        elif wire_type == _LENGTH_DELIMITED:
            size, payload_start = _read_varint(message, payload_start)
            end = payload_start + size
        elif wire_type in _FIXED_SIZES:
            end = payload_start + _FIXED_SIZES[wire_type]
        else:
            raise DecodeError("a field has an unknown wire type")
        if end > len(message):
            raise DecodeError("a field is cut short")
        yield _Field(number, wire_type, start, payload_start, end)
        start = end


def _read_varint(message: memoryview, start: int) -> tuple[int, int]:
    """Returns the variable-length integer at `start`, and the offset that follows it."""
    value = 0
    for index, byte in enumerate(message[start : start + _MAX_VARINT_SIZE]):
        value |= (byte & 0x7F) << (7 * index)
        if byte < 0x80:
            return value, start + index + 1
    raise DecodeError("a number is cut short")
