"""Defines, encodes and checks the skeleton, which is all that the recorder learns of a model.

The host makes it from an ONNX model, and the recorder compiles it. It holds operators, their attributes, the
types and shapes of tensors, and the few values that decide a shape. It holds no name and no weight. Tensors
are numbered: first the inputs, then the weights, then each node's outputs in turn.

A skeleton also carries an input spec: the shapes and pinned values of the inputs for which it was made.
"""

import math
from typing import Annotated, TypeVar

import msgspec

from gpuspec.shaders import ITEM_SIZES, MAX_RANK, Shape

VERSION = 1
_HEADER = b"SKL" + bytes([VERSION])

MAX_BYTES = 8 << 20
MAX_NODES = 50_000
MAX_SLOTS = 100_000  # of inputs, of weights and of outputs
MAX_LIST = 4096  # a node's inputs or outputs, an attribute's items, a structural value's items
MAX_MEMORY = 3584 << 20  # of one tensor, and of all that the GPU holds at once
MAX_INPUT_SPEC = 1 << 20
MAX_ENTRIES = 16
OPSETS = range(9, 30)

_T = TypeVar("_T")
_List = Annotated[tuple[_T, ...], msgspec.Meta(max_length=MAX_LIST)]
_Slots = Annotated[tuple[_T, ...], msgspec.Meta(max_length=MAX_SLOTS)]
_Identifier = Annotated[str, msgspec.Meta(max_length=64, pattern=r"\A\w+\Z")]
Attribute = int | float | str | tuple[int | float | str, ...]


class SkeletonError(Exception):
    """A skeleton is malformed, exceeds a limit, or asks for what the compiler does not implement."""


class UnsupportedOperator(SkeletonError):
    """An operator, an attribute or a type is unsupported, whatever the shapes of the inputs are."""


class SkeletonTooLarge(SkeletonError):
    """The model as a whole has exceeded a limit, so no later node can be compiled either."""


class _Encoded(msgspec.Struct, array_like=True, frozen=True, forbid_unknown_fields=True):
    pass


class TensorSlot(_Encoded, frozen=True):
    """The type and shape of a tensor whose contents the recorder never sees."""

    dtype: _Identifier
    shape: _List[int]


class Structural(_Encoded, frozen=True):
    """A tensor whose contents the compiler needs, such as a Reshape's shape. Items are in C order."""

    dtype: _Identifier
    shape: _List[int]
    items: _List[bool | int | float]


class Node(_Encoded, frozen=True):
    """An ONNX node. An input is a tensor's number, a structural value, or None if it is left out."""

    op: _Identifier
    inputs: _List[int | Structural | None]
    outputs: int
    attributes: dict[_Identifier, Attribute]
    opset: int | None = None  # overrides the skeleton's, since a function's body has its own opset


class Skeleton(_Encoded, frozen=True, omit_defaults=True):
    """A model without its weights or names, for fixed input shapes. `outputs` are numbers of tensors."""

    input_spec: bytes  # see `encode_input_spec`; opaque to the recorder
    opset: int
    inputs: _Slots[TensorSlot]
    weights: _Slots[TensorSlot]
    nodes: Annotated[tuple[Node, ...], msgspec.Meta(max_length=MAX_NODES)]
    outputs: _Slots[int]
    # For each entry point, the positions in `outputs` that it computes. Entry points share the weights.
    # This is empty if there is only one.
    entries: Annotated[tuple[_Slots[int], ...], msgspec.Meta(max_length=MAX_ENTRIES)] = ()


class FixedInput(_Encoded, frozen=True):
    """One item of an input spec: an input's type and shape, and its value if it is pinned."""

    dtype: _Identifier
    shape: _List[int]
    pinned: bytes | None  # little-endian, in C order


def encode(skeleton: Skeleton) -> bytes:
    check(skeleton)
    data = _HEADER + msgspec.msgpack.encode(skeleton)
    _check_count("bytes of skeleton", len(data), MAX_BYTES)
    return data


def decode(data: bytes) -> Skeleton:
    """Decodes and checks a skeleton, and is safe on untrusted bytes.

    The compiler later checks each node against its operator.
    """
    _check_count("bytes of skeleton", len(data), MAX_BYTES)
    skeleton = _decode(data, Skeleton, "skeleton")
    check(skeleton)
    return skeleton


def encode_input_spec(inputs: tuple[FixedInput, ...]) -> bytes:
    """Encodes an input spec. With the model, that is enough to make the same skeleton again."""
    return _HEADER + msgspec.msgpack.encode(inputs)


def decode_input_spec(input_spec: bytes) -> tuple[FixedInput, ...]:
    """Decodes and checks an input spec. Raises SkeletonError if it is malformed."""
    _check_count("bytes of input spec", len(input_spec), MAX_INPUT_SPEC)
    inputs = _decode(input_spec, tuple[FixedInput, ...], "input spec")
    for fixed in inputs:
        size = tensor_size(fixed.dtype, fixed.shape)
        if fixed.pinned is not None and len(fixed.pinned) != size:
            raise SkeletonError("a pinned value does not fill its shape")
    return inputs


def check(skeleton: Skeleton) -> None:
    """Checks that a skeleton is within the limits, and refers only to tensors that it has defined."""
    check_opset(skeleton.opset)
    _check_count("bytes of input shapes and pinned values", len(skeleton.input_spec), MAX_INPUT_SPEC)
    _check_count("nodes", len(skeleton.nodes), MAX_NODES)
    for slots in (skeleton.inputs, skeleton.weights, skeleton.outputs):
        _check_count("inputs, weights or outputs", len(slots), MAX_SLOTS)
    check_memory(sum(tensor_size(slot.dtype, slot.shape) for slot in skeleton.inputs + skeleton.weights))
    defined = len(skeleton.inputs) + len(skeleton.weights)
    for node in skeleton.nodes:
        _check_node(node, defined)
        defined += node.outputs
    if not all(0 <= output < defined for output in skeleton.outputs):
        raise SkeletonError("an output names no tensor")
    _check_count("entry points", len(skeleton.entries), MAX_ENTRIES)
    positions = sorted(position for entry in skeleton.entries for position in entry)
    if skeleton.entries and positions != list(range(len(skeleton.outputs))):
        raise SkeletonError("each output must belong to exactly one entry point")


def check_opset(opset: int) -> None:
    if opset not in OPSETS:
        raise UnsupportedOperator(
            f"opset {opset} is not supported; export the model with one from {OPSETS[0]} to {OPSETS[-1]}"
        )


def check_memory(size: int) -> None:
    if size > MAX_MEMORY:
        raise SkeletonError(
            f"the model needs {size / 2**30:.2f} GiB of GPU memory, and the limit is "
            f"{MAX_MEMORY / 2**30} GiB; use smaller shapes or a smaller model"
        )


def tensor_size(dtype: str, shape: Shape) -> int:
    """Returns a tensor's size in bytes. Raises SkeletonError if its type or shape is not allowed."""
    if dtype not in ITEM_SIZES:
        raise UnsupportedOperator(f"tensors of type {dtype} are not supported")
    _check_count("axes in a tensor", len(shape), MAX_RANK)
    if shape and min(shape) < 0:
        raise SkeletonError(f"shape {list(shape)} has a negative size")
    size = math.prod(shape) * ITEM_SIZES[dtype]
    # The other axes of an empty tensor still make strides, so they are bounded too.
    if (size or math.prod(filter(None, shape)) * ITEM_SIZES[dtype]) > MAX_MEMORY:
        raise SkeletonError(
            f"a {dtype} tensor of shape {list(shape)} exceeds the limit of {MAX_MEMORY / 2**30} GiB"
        )
    return size


def _check_node(node: Node, defined: int) -> None:
    _check_count(f"inputs or outputs of one {node.op}", max(len(node.inputs), node.outputs), MAX_LIST)
    if node.opset is not None:
        check_opset(node.opset)
    if node.outputs < 1:
        raise SkeletonError(f"a {node.op} has no output")
    for source in node.inputs:
        if isinstance(source, Structural):
            if tensor_size(source.dtype, source.shape) != len(source.items) * ITEM_SIZES[source.dtype]:
                raise SkeletonError(f"a structural value of a {node.op} does not fill its shape")
        elif source is not None and not 0 <= source < defined:
            raise SkeletonError(f"a {node.op} reads a tensor that nothing before it defines")
    for attribute in node.attributes.values():
        if isinstance(attribute, str | tuple):
            _check_count(f"items in an attribute of a {node.op}", len(attribute), MAX_LIST)


def _check_count(what: str, count: int, limit: int) -> None:
    if count > limit:
        raise SkeletonError(f"{count:,} {what} exceed the limit of {limit:,}")


def _decode(data: bytes, kind: type[_T], what: str) -> _T:
    if not data.startswith(_HEADER[:-1]) or len(data) < len(_HEADER):
        raise SkeletonError(f"not a valid {what}")
    if not data.startswith(_HEADER):
        raise SkeletonError(
            f"the {what} is of version {data[len(_HEADER) - 1]}, and this release reads version {VERSION}"
        )
    try:
        return msgspec.msgpack.decode(data[len(_HEADER) :], type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise SkeletonError(f"malformed {what}: {error}") from None
