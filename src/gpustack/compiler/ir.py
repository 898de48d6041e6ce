"""What operators are lowered to.

A `Tensor` is a strided view of a `Buffer`. A `Term` is a value that is not stored yet: an elementwise
expression over tensors and at most one head. Storing a term makes a buffer, which remembers the `Kernel`
that fills it. A buffer is written once, so the program is just what its outputs can reach.

Lowerings write arithmetic on values and need not think of jobs: `apply` stores what one shader could
not hold, and fusion later removes the stores that were not needed.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Literal, NamedTuple, TypeVar

from gpuspec.shaders import ITEM_SIZES, Convolution, MainOp, Reduction, Shape, Window
from gpustack.skeleton import SkeletonError, tensor_size

MAX_TERMS = 64  # in one shader


class Value:
    """Python numbers that meet a value take its type."""

    __slots__ = ("dtype", "shape")
    dtype: str
    shape: Shape

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def count(self) -> int:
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
    """The offset and strides count elements."""

    __slots__ = ("buffer", "offset", "strides")

    def __init__(self, buffer: Buffer, dtype: str, shape: Shape, strides: Shape, offset: int = 0) -> None:
        self.buffer, self.dtype, self.shape, self.strides, self.offset = buffer, dtype, shape, strides, offset

    @property
    def whole(self) -> bool:
        """Whether it is all of its buffer, in C order."""
        filling = self.count * ITEM_SIZES[self.dtype] == self.buffer.size
        return filling and self.lies_at(dense_strides(self.shape))

    def lies_at(self, strides: Shape) -> bool:
        axes = zip(self.shape, self.strides, strides, strict=True)
        return all(size == 1 or stride == wanted for size, stride, wanted in axes)

    @property
    def as_written(self) -> bool:
        """Whether it is the very view through which one kernel fills its buffer."""
        if len(self.buffer.kernels) != 1:
            return False
        kernel = self.buffer.kernels[0]
        return (self.shape, self.offset) == (kernel.term.shape, kernel.offset) and self.lies_at(
            kernel.strides
        )

    @property
    def known(self) -> bool:
        """Whether it can be computed without the model's inputs."""
        return self.buffer.known or 0 in self.shape


class MainOpCall(NamedTuple):
    main_op: MainOp
    operands: tuple[Tensor, ...]


class Term(Value):
    """Knows the head and the tensors beneath it, and a bound on the instructions that it takes."""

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
        self.op, self.dtype, self.shape, self.args, self.immediate = op, dtype, shape, args, immediate
        self.call, self.loads, self.size = call, loads, 1
        for arg in args:
            self.call = self.call or arg.call
            self.loads += arg.loads
            self.size += arg.size


class Kernel:
    """Stores a term to the part of a buffer that the offset and strides select."""

    __slots__ = ("offset", "reads", "strides", "term")

    def __init__(self, value: Value, strides: Shape, offset: int = 0) -> None:
        self.term, self.strides, self.offset = _term(value), strides, offset
        operands = self.term.call.operands if self.term.call else ()
        self.reads = [tensor.buffer for tensor in operands + self.term.loads if 0 not in tensor.shape]


class Buffer:
    """Either its kernels fill it between them, in order, or it has none and is filled from outside."""

    __slots__ = ("kernels", "known", "label", "rearranged", "role", "size")

    def __init__(self, size: int, kernels: Sequence[Kernel] = (), known: bool = True) -> None:
        self.size, self.kernels = size, kernels
        self.known: bool = known and all(source.known for source in self.sources())
        self.label = ""  # the operator that it was made for
        self.role = ""  # stands for that, if it is only a rearrangement
        self.rearranged: dict[Hashable, Tensor] = {}  # copies in other layouts, for their readers to share

    def sources(self) -> list[Buffer]:
        return [source for kernel in self.kernels for source in kernel.reads]


def dense_strides(shape: Shape) -> Shape:
    strides, step = [], 1
    for size in reversed(shape):
        strides.append(step)
        step *= size
    return tuple(reversed(strides))


def channels_last_strides(shape: Shape) -> Shape:
    """With axis 1 innermost. Vector code wants images so, since it can then ignore their edges."""
    batch, *spatial, channel = dense_strides((shape[0], *shape[2:], shape[1]))
    return (batch, channel, *spatial)


def has_channels_last(value: Value) -> bool:
    """Whether it lies so, or for a term, whether what it is made from does."""
    if value.rank < 3 or value.shape[1] < 2 or math.prod(value.shape[2:]) < 2:
        return False
    if isinstance(value, Tensor):
        return value.strides[1] == 1 and all(value.strides[2:])
    term = _term(value)
    if term.call and isinstance(term.call.main_op, Convolution):
        return term.dtype == "float32" or has_channels_last(term.call.operands[0])
    if term.call:
        return isinstance(term.call.main_op, Window | Reduction) and has_channels_last(term.call.operands[0])
    return any(load.shape == term.shape and has_channels_last(load) for load in term.loads)


def placeholder(dtype: str, shape: Shape, known: bool) -> Tensor:
    """An input, or if `known` a weight."""
    return Tensor(Buffer(tensor_size(dtype, shape), known=known), dtype, shape, dense_strides(shape))


# The operand through which a head reports an index that it had to clamp.
BAD_INDEX = placeholder("uint32", (), known=True)


def assemble(dtype: str, shape: Shape, kernels: Iterable[Kernel], strides: Shape | None = None) -> Tensor:
    """A new tensor, of which each kernel writes a part. Where parts overlap, the later wins."""
    needed = [kernel for kernel in kernels if 0 not in kernel.term.shape]
    return Tensor(Buffer(tensor_size(dtype, shape), needed), dtype, shape, strides or dense_strides(shape))


def copy(value: Value, strides: Shape | None = None) -> Tensor:
    """In C order, unless other strides are given that leave no gap."""
    strides = strides or dense_strides(value.shape)
    return assemble(value.dtype, value.shape, [Kernel(value, strides)], strides)


def strides_like(value: Value, shape: Shape) -> Shape:
    return channels_last_strides(shape) if has_channels_last(value) else dense_strides(shape)


def stored(value: Value) -> Tensor:
    """A term keeps the layout of what it is made from."""
    return value if isinstance(value, Tensor) else copy(value, strides_like(value, value.shape))


def constant(dtype: str, number: float, shape: Shape = ()) -> Term:
    return Term("constant", dtype, shape, immediate=number)


def index(shape: Shape, axis: int) -> Term:
    """Each element's position along `axis`."""
    if shape[axis] == 1:  # it must stay 0 if that axis is broadcast
        return constant("int64", 0, shape)
    return Term("index", "int64", shape, immediate=axis - len(shape))


def main_op(kind: MainOp, operands: Sequence[Value], dtype: str, shape: Shape) -> Term:
    return Term("head", dtype, shape, call=MainOpCall(kind, tuple(map(stored, operands))))


def cast(value: Value, dtype: str) -> Value:
    return value if value.dtype == dtype else apply("cast", value, dtype=dtype)


def accumulator(dtype: str) -> str:
    """The type in which to work on values of `dtype` before rounding to it."""
    return "float32" if dtype == "float16" else dtype


def widened(value: Value) -> Value:
    return cast(value, accumulator(value.dtype))


def same_type(*values: Value) -> str:
    for value in values:
        if value.dtype != values[0].dtype:
            raise SkeletonError(f"its inputs are of different types, {values[0].dtype} and {value.dtype}")
    return values[0].dtype


def broadcast_shapes(first: Shape, second: Shape) -> Shape:
    if first == second or not second:
        return first
    rank = max(len(first), len(second))
    pairs = list(zip((1,) * (rank - len(first)) + first, (1,) * (rank - len(second)) + second, strict=True))
    if any(a != b and a != 1 and b != 1 for a, b in pairs):
        raise SkeletonError(f"shapes {list(first)} and {list(second)} do not broadcast")
    return tuple(b if a == 1 else a for a, b in pairs)


def apply(op: str, *args: Value | float, dtype: str | None = None) -> Term:
    """One of the engine's elementwise operations. Without `dtype`, the arguments must share the result's."""
    values = [arg for arg in args if isinstance(arg, Value)]
    dtype = dtype or same_type(*values)
    shape = values[0].shape
    for value in values[1:]:
        shape = broadcast_shapes(shape, value.shape)

    terms, call, room = [], None, MAX_TERMS - 1 - len(args)
    for arg in args:
        term = _term(arg) if isinstance(arg, Value) else constant(values[-1].dtype, arg)
        misplaced_head = term.call and (term.shape != shape or (call and call is not term.call))
        if misplaced_head or term.size - 1 > room:
            term = _term(stored(term))
        call = call or term.call
        room -= term.size - 1
        terms.append(term)
    return Term(op, dtype, shape, tuple(terms))


def compare(op: Literal["equal", "less", "less_equal"], a: Value | float, b: Value | float) -> Term:
    same_type(*(each for each in (a, b) if isinstance(each, Value)))
    return apply(op, a, b, dtype="bool")


def where(condition: Value, a: Value | float, b: Value | float) -> Term:
    """At least one of the two choices must be a value, which gives the type."""
    dtype = same_type(*(each for each in (a, b) if isinstance(each, Value)))
    return apply("where", condition, a, b, dtype=dtype)


def spread(value: Value, shape: Shape) -> Term:
    """Repeats a value to fill a shape that it broadcasts to, without storing it first."""
    tensor_size(value.dtype, shape)
    term = _term(value)
    if term.call or term.size == MAX_TERMS:
        term = _term(stored(term))
    return Term("cast", value.dtype, shape, (term,))


def remainder(value: Value, divisor: Value | int) -> Term:
    """Of integers. It has the sign of `value`."""
    return value - value / divisor * divisor


def _term(value: Value) -> Term:
    return (
        value if isinstance(value, Term) else Term("load", value.dtype, value.shape, loads=(stored(value),))
    )


_Item = TypeVar("_Item", bound=Hashable)


def dependencies_first(roots: Iterable[_Item], needs: Callable[[_Item], Iterable[_Item]]) -> Iterator[_Item]:
    """All that the roots reach, once each. There is no recursion, since a network can be very deep."""
    seen: set[_Item] = set()
    path: list[_Item] = []
    pending = [iter(roots)]
    while pending:
        for item in pending[-1]:
            if item not in seen:
                seen.add(item)
                path.append(item)
                pending.append(iter(needs(item)))
                break
        else:
            pending.pop()
            if path:
                yield path.pop()
