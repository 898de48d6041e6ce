"""Defines, encodes and checks the skeleton, which is all that the recorder learns of a model.

The host makes it from an ONNX model, and the recorder compiles it. It holds operators, their attributes, the
types and shapes of tensors, and the few values that decide a shape. It holds no name and no weight. Tensors
are numbered: first the inputs, then the weights, then each node's outputs in turn.

A skeleton also carries an input spec: the shapes and pinned values of the inputs for which it was made.

Sizes that vary are formulas over the cells of the size table, and the recorder learns only each cell's range.
A skeleton or an input spec that needs that table is stored in version 2, and every other one in version 1.
An input spec also names the version of the split. If that is not the first, it is stored in version 3.
"""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from functools import partial
from typing import Annotated, TypeVar

import msgspec

from gpuspec.shaders import ITEM_SIZES, MAX_RANK, Shape
from gpuspec.size_formulas import Formulas, SizedStruct, put_back, take_out, varying_sizes
from gpuspec.size_table import FIRST_SIZE, MAX_CELLS
from gpuspec.sizes import Cell, SizeVaries, only_atom, upper, varies

VERSION = 2
INPUT_SPEC_VERSION = 3
# The host makes the skeleton anew for each replay, so the rules of a version of the split must never change.
FIRST_SPLIT = 1  # folds all that is computed from weights
NARROW_SPLIT = 2  # keeps quantised and half-precision weights as narrow as they are stored
SMALL_WEIGHT = 4096  # A tensor of up to this many elements is widened ahead in any version.
_MAGIC = b"SKL"
_FIELDS_IN_VERSION_1 = 7  # A recording names its skeleton by a hash, so those bytes must never change.

MAX_BYTES = 8 << 20
MAX_NODES = 50_000
MAX_SLOTS = 100_000  # of inputs, of weights and of outputs
MAX_LIST = 4096  # a node's inputs or outputs, an attribute's items, a structural value's items
MAX_MEMORY = 1 << 40  # of one tensor, and of all that the GPU holds at once; a device has its own limit
MODEST_MEMORY = 3584 << 20  # what grt's own choices, such as default bounds, try to stay within
MAX_INPUT_SPEC = 1 << 20
MAX_ENTRIES = 16
MAX_CELL_VALUE = 1 << 40  # either way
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


class OverMemoryLimit(SkeletonError):
    """A tensor, or all that the GPU must hold at once, exceeds the limit on memory."""


class NeedsFixedSize(SkeletonError):
    """An operator cannot follow a size that varies, though it could take any one value of that size."""


class _SkeletonPart(SizedStruct, frozen=True, forbid_unknown_fields=True):
    pass


class CellRange(_SkeletonPart, frozen=True):
    """The range of one cell of the size table. `gpuspec.polynomials.Atom` explains `pool`."""

    low: int
    high: int
    pool: int = 0


class TensorSlot(_SkeletonPart, frozen=True):
    """The type and shape of a tensor whose contents the recorder never sees."""

    sized_fields = ("shape",)

    dtype: _Identifier
    shape: _List[int]


class Structural(_SkeletonPart, frozen=True):
    """A tensor whose contents the compiler needs, such as a Reshape's shape. Items are in C order."""

    sized_fields = ("items",)

    dtype: _Identifier
    shape: _List[int]
    items: _List[bool | int | float]


class Node(_SkeletonPart, frozen=True):
    """An ONNX node. An input is a tensor's number, a structural value, or None if it is left out."""

    sized_fields = ("inputs",)

    op: _Identifier
    inputs: _List[int | Structural | None]
    outputs: int
    attributes: dict[_Identifier, Attribute]
    opset: int | None = None  # overrides the skeleton's, since a function's body has its own opset


class Skeleton(_SkeletonPart, frozen=True):
    """A model without its weights or names, for one input spec. `outputs` are numbers of tensors."""

    sized_fields = ("inputs", "nodes")

    input_spec: bytes  # see `encode_input_spec`; opaque to the recorder
    opset: int
    inputs: _Slots[TensorSlot]
    weights: _Slots[TensorSlot]
    nodes: Annotated[tuple[Node, ...], msgspec.Meta(max_length=MAX_NODES)]
    outputs: _Slots[int]
    # For each entry point, the positions in `outputs` that it computes. Entry points share the weights.
    # This is empty if there is only one.
    entries: Annotated[tuple[_Slots[int], ...], msgspec.Meta(max_length=MAX_ENTRIES)] = ()
    # The inputs' cells come first, and each DefineSize node writes the next one.
    cells: Annotated[tuple[CellRange, ...], msgspec.Meta(max_length=MAX_CELLS - FIRST_SIZE)] = ()
    # For each node, the cell that is 1 if its branch is taken, or 0. This is empty if no node is in a branch.
    branches: Annotated[tuple[int, ...], msgspec.Meta(max_length=MAX_NODES)] = ()

    def cell(self, number: int) -> Cell:
        """Returns one of the skeleton's cells, or raises KeyError."""
        return _cell(self.cells, number)


class FixedInput(_SkeletonPart, frozen=True):
    """One item of an input spec: an input's type and shape, and its value if it is pinned."""

    sized_fields = ("shape",)

    dtype: _Identifier
    shape: _List[int]
    pinned: bytes | None  # little-endian, in C order


class InputSpec(_SkeletonPart, frozen=True):
    """All that must be decided about a model's inputs before it can be split."""

    sized_fields = ("inputs",)

    inputs: tuple[FixedInput, ...]
    # The bound of each node whose sizes or trips depend on data, in the order in which the split meets them.
    bounds: _Slots[Annotated[int, msgspec.Meta(ge=1, le=MAX_CELL_VALUE)]] = ()


def encode(skeleton: Skeleton) -> bytes:
    check(skeleton)
    try:
        if skeleton.cells:
            data = _encode(2, take_out(skeleton))
        else:
            data = _encode(1, msgspec.structs.astuple(skeleton)[:_FIELDS_IN_VERSION_1])
    except SizeVaries as error:
        raise NeedsFixedSize(str(error)) from None
    _check_count("bytes of skeleton", len(data), MAX_BYTES)
    return data


def decode(data: bytes) -> Skeleton:
    """Decodes and checks a skeleton, and is safe on untrusted bytes.

    The compiler later checks each node against its operator.
    """
    _check_count("bytes of skeleton", len(data), MAX_BYTES)
    if _version(data, "skeleton") == 1:
        skeleton = _decode(data, Skeleton, "skeleton")
        if skeleton.cells or skeleton.branches:
            raise SkeletonError("a skeleton of version 1 cannot have cells or branches")
    else:
        skeleton, formulas = _decode(data, tuple[Skeleton, Formulas], "skeleton")
        skeleton = _put_back(skeleton, formulas, skeleton.cells, "skeleton")
    check(skeleton)
    return skeleton


def encode_input_spec(spec: InputSpec, split_version: int = FIRST_SPLIT) -> bytes:
    """Encodes an input spec. With the model, that is enough to make the same skeleton again."""
    if split_version != FIRST_SPLIT:
        return _encode(INPUT_SPEC_VERSION, (split_version, encode_input_spec(spec)))
    cells = sorted({cell for cell in map(only_atom, varying_sizes(spec)) if isinstance(cell, Cell)})
    if not (cells or spec.bounds):
        return _encode(1, spec.inputs)
    return _encode(2, (*take_out(spec), ranges_of(cells)))


def take_split_version(data: bytes) -> tuple[int, bytes]:
    """Returns the version of the split that an input spec names, and the same spec for the first split."""
    _check_count("bytes of input spec", len(data), MAX_INPUT_SPEC)
    if _version(data, "input spec", INPUT_SPEC_VERSION) < INPUT_SPEC_VERSION:
        return FIRST_SPLIT, data
    version, first = _decode(data, tuple[int, bytes], "input spec")
    if not FIRST_SPLIT < version <= NARROW_SPLIT:
        raise SkeletonError(f"the split is of version {version}, and this release makes up to {NARROW_SPLIT}")
    return version, first


def decode_input_spec(data: bytes) -> InputSpec:
    """Decodes and checks an input spec. Raises SkeletonError if it is malformed."""
    _, data = take_split_version(data)
    if _version(data, "input spec") == 1:
        spec = InputSpec(_decode(data, tuple[FixedInput, ...], "input spec"))
    else:
        spec = _put_back(
            *_decode(data, tuple[InputSpec, Formulas, _List[CellRange]], "input spec"), "input spec"
        )
    for fixed in spec.inputs:
        size = tensor_size(fixed.dtype, fixed.shape)
        if fixed.pinned is not None and (len(fixed.pinned) != size or varies(*fixed.shape)):
            raise SkeletonError("a pinned value does not fill its shape")
    return spec


def ranges_of(cells: Sequence[Cell]) -> tuple[CellRange, ...]:
    return tuple(CellRange(cell.low, cell.high, cell.pool) for cell in cells)


def check(skeleton: Skeleton) -> None:
    """Checks that a skeleton is within the limits, and refers only to tensors that it has defined."""
    check_opset(skeleton.opset)
    _check_count("bytes of input shapes and pinned values", len(skeleton.input_spec), MAX_INPUT_SPEC)
    _check_count("nodes", len(skeleton.nodes), MAX_NODES)
    for slots in (skeleton.inputs, skeleton.weights, skeleton.outputs):
        _check_count("inputs, weights or outputs", len(slots), MAX_SLOTS)
    _check_cells(skeleton)
    check_memory(sum(tensor_size(slot.dtype, slot.shape) for slot in skeleton.inputs + skeleton.weights))
    if len(skeleton.branches) not in (0, len(skeleton.nodes)):
        raise SkeletonError("the skeleton must give every node's branch, or none")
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


_memory_limit: ContextVar[Callable[[], int]] = ContextVar("memory limit", default=lambda: MAX_MEMORY)


def memory_limit() -> int:
    """Returns `MAX_MEMORY`, or the lower limit of an enclosing `limiting_memory`."""
    return _memory_limit.get()()


@contextlib.contextmanager
def limiting_memory(limit: Callable[[], int]) -> Iterator[None]:
    """Lowers the limit on memory in this block, to whatever `limit` returns at each check."""
    outer = _memory_limit.get()
    token = _memory_limit.set(lambda: min(outer(), limit()))
    try:
        yield
    finally:
        _memory_limit.reset(token)


def check_memory(size: int) -> None:
    if size > (limit := memory_limit()):
        raise OverMemoryLimit(
            f"the model needs {size / 2**30:,.2f} GiB of GPU memory, and the limit is "
            f"{limit / 2**30:,g} GiB; use smaller shapes, ranges or bounds, or a smaller model"
        )


def tensor_size(dtype: str, shape: Shape) -> int:
    """Returns the most bytes that a tensor can have. Raises SkeletonError for a bad type or shape."""
    if dtype not in ITEM_SIZES:
        raise UnsupportedOperator(f"tensors of type {dtype} are not supported")
    _check_count("axes in a tensor", len(shape), MAX_RANK)
    most = tuple(map(upper, shape)) if varies(*shape) else shape
    if most and min(most) < 0:
        raise SkeletonError(f"shape {list(shape)} has a negative size")
    size = math.prod(most) * ITEM_SIZES[dtype]
    if most is not shape:  # Sizes that depend on one another may never be greatest together.
        with contextlib.suppress(SizeVaries):
            size = min(size, max(upper(math.prod(shape)), 0) * ITEM_SIZES[dtype])
    # The other axes of an empty tensor still make strides, so they are bounded too.
    if (size or math.prod(filter(None, most)) * ITEM_SIZES[dtype]) > (limit := memory_limit()):
        raise OverMemoryLimit(
            f"a {dtype} tensor of shape {list(shape)} exceeds the limit of {limit / 2**30:,g} GiB"
        )
    return size


def _check_cells(skeleton: Skeleton) -> None:
    if not all(isinstance(only_atom(size), Cell) for size in varying_sizes(skeleton.inputs)):
        raise SkeletonError("an input's size must be a number or a range")
    highs = {cell.pool: cell.high for cell in skeleton.cells}
    if any(cell.pool and (cell.low < 0 or cell.high != highs[cell.pool]) for cell in skeleton.cells):
        raise SkeletonError("the cells of a pool must share their upper end, and must not be negative")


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
        elif source is not None and (varies(source) or not 0 <= source < defined):
            raise SkeletonError(f"a {node.op} reads a tensor that nothing before it defines")
    for attribute in node.attributes.values():
        if isinstance(attribute, str | tuple):
            _check_count(f"items in an attribute of a {node.op}", len(attribute), MAX_LIST)


def _check_count(what: str, count: int, limit: int) -> None:
    if count > limit:
        raise SkeletonError(f"{count:,} {what} exceed the limit of {limit:,}")


def _encode(version: int, value: object) -> bytes:
    return _MAGIC + bytes([version]) + msgspec.msgpack.encode(value)


def _version(data: bytes, what: str, latest: int = VERSION) -> int:
    if not data.startswith(_MAGIC) or len(data) == len(_MAGIC):
        raise SkeletonError(f"not a valid {what}")
    version = data[len(_MAGIC)]
    if not 1 <= version <= latest:
        raise SkeletonError(f"the {what} is of version {version}, and this release reads up to {latest}")
    return version


def _decode(data: bytes, kind: type[_T], what: str) -> _T:
    try:
        return msgspec.msgpack.decode(data[len(_MAGIC) + 1 :], type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise SkeletonError(f"malformed {what}: {error}") from None


def _put_back(holder: _T, formulas: Formulas, cells: Sequence[CellRange], what: str) -> _T:
    try:
        return put_back(holder, formulas, partial(_cell, cells))
    except ValueError as error:
        raise SkeletonError(f"malformed {what}: {error}") from None


def _cell(cells: Sequence[CellRange], number: int) -> Cell:
    if not 0 <= number - FIRST_SIZE < len(cells):
        raise KeyError(number)
    found = cells[number - FIRST_SIZE]
    if not -MAX_CELL_VALUE <= found.low <= found.high <= MAX_CELL_VALUE:
        raise KeyError(number)
    return Cell(number, found.low, found.high, found.pool)
