"""The compiler's intermediate representation, to which ONNX operators are lowered.

A `Tensor` is a strided view of a `Buffer`. A `Term` is a value that is not stored yet: an elementwise
expression over tensors and at most one main op, such as a convolution or a reduction. Storing a term creates
a buffer, which remembers the `Kernel` that fills it. A buffer is written once, so the program is just the
kernels that its outputs depend on.

An operator's lowering writes arithmetic on values and need not think of jobs: `apply` stores what one shader
could not hold, and fusion later removes the stores that were not needed.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Sequence
from typing import Literal, NamedTuple

from gpuspec.shaders import ITEM_SIZES, NARROW_FLOATS, Convolution, MainOp, Reduction, Shape, Window
from gpuspec.size_formulas import varying_sizes
from gpuspec.sizes import SizeVaries, exceeds, varies
from gpustack.compiler.assumptions import equal
from gpustack.compiler.topological_order import dependencies_first
from gpustack.skeleton import SkeletonError, tensor_size

MAX_TERMS = 64  # in one shader


class Value:
    """A tensor or a term. Arithmetic on values builds terms, and a Python number takes the value's type."""

    __slots__ = ("dtype", "shape")
    dtype: str
    shape: Shape

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def count(self) -> int:
        """Returns the number of elements."""
        return math.prod(self.shape)

    def __add__(self, other: Value | float) -> Term:
        return apply("add", self, other)

    def __sub__(self, other: Value | float) -> Term:
        return apply("sub", self, other)

    def __rsub__(self, other: float) -> Term:
        return apply("sub", other, self)

    def __mul__(self, other: Value | float) -> Term:
        return apply("mul", self, other)

    def __truediv__(self, other: Value | float) -> Term:
        return apply("div", self, other)


class Tensor(Value):
    """A strided view of a buffer. The offset and strides count elements."""

    __slots__ = ("buffer", "offset", "strides")

    def __init__(self, buffer: Buffer, dtype: str, shape: Shape, strides: Shape, offset: int = 0) -> None:
        self.buffer = buffer
        self.dtype = dtype
        self.shape = shape
        self.strides = strides
        self.offset = offset

    @property
    def whole(self) -> bool:
        """Returns whether the tensor covers all of its buffer, in C order."""
        if self.varies:  # The buffer's size is only a bound.
            same_size = self.offset == 0 and self.count == self.buffer.count
        else:
            same_size = self.count * ITEM_SIZES[self.dtype] == self.buffer.size
        return same_size and self.has_strides(dense_strides(self.shape))

    @property
    def varies(self) -> bool:
        """Returns whether the view depends on the size table."""
        return varies(self.offset, *self.shape, *self.strides)

    def has_strides(self, strides: Shape) -> bool:
        """Returns whether the tensor has these strides, ignoring axes of size 1."""
        axes = zip(self.shape, self.strides, strides, strict=True)
        return all(size == 1 or stride == wanted for size, stride, wanted in axes)

    @property
    def as_written(self) -> bool:
        """Returns whether a single kernel fills the buffer, and does so through exactly this view."""
        if len(self.buffer.kernels) != 1:
            return False
        kernel = self.buffer.kernels[0]
        same_extent = self.shape == kernel.term.shape and self.offset == kernel.offset
        return same_extent and self.has_strides(kernel.strides)

    @property
    def known(self) -> bool:
        """Returns whether the tensor can be computed without the model's inputs."""
        return (self.buffer.known or 0 in self.shape) and not self.varies


class MainOpCall(NamedTuple):
    """A shader's main op, with the tensors that it reads."""

    main_op: MainOp
    operands: tuple[Tensor, ...]


class Term(Value):
    """A node of an elementwise expression that has not been stored.

    `op`, `args` and `immediate` become a `gpuspec.shaders.Instruction`. The other fields sum up the whole
    expression: `call` is its main op, `loads` are the tensors that it reads, and `size` is an upper bound on
    its instructions.
    """

    __slots__ = ("args", "call", "immediate", "loads", "op", "size")

    def __init__(
        self,
        op: str,
        dtype: str,
        shape: Shape,
        args: tuple[Term, ...] = (),
        immediate: float = 0,
        call: MainOpCall | None = None,
        loads: tuple[Tensor, ...] = (),
    ) -> None:
        self.op = op
        self.dtype = dtype
        self.shape = shape
        self.args = args
        self.immediate = immediate
        self.call = call
        self.loads = loads
        self.size: int = 1
        for arg in args:
            self.call = self.call or arg.call
            self.loads += arg.loads
            self.size += arg.size


class Kernel:
    """The work of storing a term to the part of a buffer that the offset and strides select.

    With `when`, it runs only if that cell's branch is taken.
    """

    __slots__ = ("offset", "reads", "strides", "term", "when")

    def __init__(self, value: Value, strides: Shape, offset: int = 0, when: int = 0) -> None:
        self.when = when
        self.term = _as_term(value)
        self.strides = strides
        self.offset = offset
        operands = self.term.call.operands if self.term.call else ()
        self.reads = [tensor.buffer for tensor in operands + self.term.loads if 0 not in tensor.shape]

    @property
    def varies(self) -> bool:
        """Returns whether the kernel depends on the size table."""
        call = self.term.call
        return (
            varies(self.offset, *self.strides, *self.term.shape)
            or any(tensor.varies for tensor in self.term.loads + (call.operands if call else ()))
            or any(varies(term.immediate) for term in dependencies_first([self.term], lambda term: term.args))
            or bool(call and varying_sizes(call.main_op))
        )


class Buffer:
    """A block of GPU memory that has no address yet.

    Its kernels together fill it, in order. An input or a weight has no kernels, and is filled from outside. A
    buffer is `known` if it can be computed without the model's inputs.
    """

    __slots__ = (
        "count",
        "is_table",
        "kernels",
        "known",
        "label",
        "read_in_place",
        "rearranged",
        "replaces",
        "role",
        "size",
    )

    def __init__(self, size: int, kernels: Sequence[Kernel] = (), known: bool = True) -> None:
        self.size = size  # in bytes; if it varies, this is the most
        self.count: int | None = None  # of the elements that its kernels write
        self.is_table = False  # whether it is the size table, of which there is only one
        self.kernels = kernels
        self.known: bool = known and all(source.known for source in self.sources())
        self.label = ""  # the operator that it was made for
        self.replaces: Buffer | None = None  # an input whose place it may take, since it is that one updated
        self.role = ""  # replaces the operator as the label, if the buffer only changes a layout
        self.read_in_place = False  # whether a reader needs it as it is, so that packing would double it
        self.rearranged: dict[Hashable, Tensor] = {}  # copies in other layouts, for their readers to share

    def sources(self) -> list[Buffer]:
        """Returns the buffers that this one's kernels read."""
        return [source for kernel in self.kernels for source in kernel.reads]


def dense_strides(shape: Shape) -> Shape:
    """Returns the strides of a contiguous tensor in C order."""
    strides = []
    step = 1
    for size in reversed(shape):
        strides.append(step)
        step *= size
    return tuple(reversed(strides))


def channels_last_strides(shape: Shape) -> Shape:
    """Returns contiguous strides with axis 1 innermost.

    Vector code prefers images in this layout, since it can then ignore their edges.
    """
    batch, *spatial, channel = dense_strides((shape[0], *shape[2:], shape[1]))
    return (batch, channel, *spatial)


def has_channels_last(value: Value) -> bool:
    """Returns whether a tensor has axis 1 innermost, or whether a term should be stored that way.

    A term follows the tensors that it is computed from, but a convolution that sums in float32 always has its
    channels last.
    """
    if value.rank < 3 or not (exceeds(value.shape[1], 1) and exceeds(math.prod(value.shape[2:]), 1)):
        return False
    if isinstance(value, Tensor):
        return value.strides[1] == 1 and all(value.strides[2:])
    term = _as_term(value)
    if term.call and isinstance(term.call.main_op, Convolution):
        return accumulator(term.dtype) == "float32" or has_channels_last(term.call.operands[0])
    if term.call:
        return isinstance(term.call.main_op, Window | Reduction) and has_channels_last(term.call.operands[0])
    return any(load.shape == term.shape and has_channels_last(load) for load in term.loads)


def placeholder(dtype: str, shape: Shape, known: bool) -> Tensor:
    """Returns a tensor that is filled from outside: a weight if `known`, and otherwise an input."""
    return Tensor(Buffer(tensor_size(dtype, shape), known=known), dtype, shape, dense_strides(shape))


# The flag through which a main op reports that an index was out of range, and had to be clamped.
BAD_INDEX = placeholder("uint32", (), known=True)
SIZE_TABLE = Buffer(0, known=False)  # Its size is known only once the whole model is lowered.
SIZE_TABLE.is_table = True


def assemble(dtype: str, shape: Shape, kernels: Iterable[Kernel], strides: Shape | None = None) -> Tensor:
    """Returns a new tensor, of which each kernel writes a part. Where parts overlap, the later wins."""
    needed = [kernel for kernel in kernels if 0 not in kernel.term.shape]
    buffer = Buffer(tensor_size(dtype, shape), needed)
    buffer.count = math.prod(shape)
    return Tensor(buffer, dtype, shape, strides or dense_strides(shape))


def copy(value: Value, strides: Shape | None = None) -> Tensor:
    """Stores a value to a new buffer, in C order or with the given strides, which must leave no gaps."""
    strides = strides or dense_strides(value.shape)
    return assemble(value.dtype, value.shape, [Kernel(value, strides)], strides)


def strides_like(value: Value, shape: Shape) -> Shape:
    """Returns contiguous strides for `shape`, with the channels last if `value` has them last."""
    return channels_last_strides(shape) if has_channels_last(value) else dense_strides(shape)


def stored(value: Value) -> Tensor:
    """Returns a value as a tensor. A term is stored in the layout of the tensors that it is computed from."""
    return value if isinstance(value, Tensor) else copy(value, strides_like(value, value.shape))


def constant(dtype: str, number: float, shape: Shape = ()) -> Term:
    return Term("constant", dtype, shape, immediate=number)


def index(shape: Shape, axis: int) -> Term:
    """Returns an int64 term that gives each element's position along `axis`."""
    if shape[axis] == 1:  # it must stay 0 if that axis is broadcast
        return constant("int64", 0, shape)
    return Term("index", "int64", shape, immediate=axis - len(shape))


def main_op(kind: MainOp, operands: Sequence[Value], dtype: str, shape: Shape) -> Term:
    """Returns the result of a main op as a term. Its operands are stored first."""
    # "head" is the shader format's stored name for the main op's result.
    return Term("head", dtype, shape, call=MainOpCall(kind, tuple(map(stored, operands))))


def cast(value: Value, dtype: str) -> Value:
    return value if value.dtype == dtype else apply("cast", value, dtype=dtype)


def accumulator(dtype: str) -> str:
    """Returns the type in which to compute on values of `dtype` before rounding back to it."""
    return "float32" if dtype in NARROW_FLOATS else dtype


def widened(value: Value) -> Value:
    """Casts a value to its `accumulator` type."""
    return cast(value, accumulator(value.dtype))


def same_type(*values: Value) -> str:
    """Returns the type that the values share, and refuses the node if their types differ."""
    for value in values:
        if value.dtype != values[0].dtype:
            raise SkeletonError(f"its inputs are of different types, {values[0].dtype} and {value.dtype}")
    return values[0].dtype


def broadcast_shapes(first: Shape, second: Shape) -> Shape:
    """Returns the shape to which both broadcast. Only a fixed size of 1 does, so others are assumed equal."""
    if first == second or not second:
        return first
    rank = max(len(first), len(second))
    pairs = list(zip((1,) * (rank - len(first)) + first, (1,) * (rank - len(second)) + second, strict=True))
    for a, b in pairs:
        if a == 1 or b == 1 or equal(a, b):
            continue
        if equal(a, 1) or equal(b, 1):  # If that could fix the size at 1, the node would be lowered again.
            raise SizeVaries(f"in shapes {list(first)} and {list(second)}, only a fixed size of 1 broadcasts")
        raise SkeletonError(f"shapes {list(first)} and {list(second)} do not broadcast")
    return tuple(b if a == 1 else a for a, b in pairs)


def apply(op: str, *args: Value | float, dtype: str | None = None) -> Term:
    """Returns a term that applies one of the engine's elementwise operations, with broadcasting.

    Without `dtype`, the arguments must share one type, which is also the result's. An argument is stored
    first if it would give the shader a second main op, broadcast a main op's result, or exceed `MAX_TERMS`.
    """
    values = [arg for arg in args if isinstance(arg, Value)]
    dtype = dtype or same_type(*values)
    shape = values[0].shape
    for value in values[1:]:
        shape = broadcast_shapes(shape, value.shape)

    terms = []
    call = None
    room = MAX_TERMS - 1 - len(args)
    for arg in args:
        term = _as_term(arg) if isinstance(arg, Value) else constant(values[-1].dtype, arg)
        misplaced_main_op = term.call and (term.shape != shape or (call and call is not term.call))
        if misplaced_main_op or term.size - 1 > room:
            term = _as_term(stored(term))
        call = call or term.call
        room -= term.size - 1
        terms.append(term)
    return Term(op, dtype, shape, tuple(terms))


def compare(op: Literal["equal", "less", "less_equal"], a: Value | float, b: Value | float) -> Term:
    same_type(*(arg for arg in (a, b) if isinstance(arg, Value)))
    return apply(op, a, b, dtype="bool")


def where(condition: Value, a: Value | float, b: Value | float) -> Term:
    """Selects `a` where `condition` holds and `b` elsewhere.

    At least one must be a value, to give the type.
    """
    dtype = same_type(*(arg for arg in (a, b) if isinstance(arg, Value)))
    return apply("where", condition, a, b, dtype=dtype)


def spread(value: Value, shape: Shape) -> Term:
    """Broadcasts a value to `shape` as a term, so that it need not be stored first."""
    tensor_size(value.dtype, shape)  # refuses a shape that is too large
    term = _as_term(value)
    if term.call or term.size == MAX_TERMS:
        term = _as_term(stored(term))
    return Term("cast", value.dtype, shape, (term,))


def remainder(value: Value, divisor: Value | int) -> Term:
    """Returns the remainder of an integer division, which has the sign of `value`."""
    return value - value / divisor * divisor


def _as_term(value: Value) -> Term:
    if isinstance(value, Term):
        return value
    return Term("load", value.dtype, value.shape, loads=(stored(value),))
