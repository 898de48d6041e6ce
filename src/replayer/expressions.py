"""Defines and evaluates expressions over register values that only the device knows.

They appear in writes, in the conditions of polling loops and in guards, both while recording and in
recordings. Every value is a 64-bit word, held unsigned. A narrower C value is kept zero- or sign-extended, so
a cast is an `and` or a `sext`. No operation can fail, which is why there is no division.
"""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Annotated, Literal

import msgspec

WORD = (1 << 64) - 1
MAX_NODES = 128  # in one expression

SlotNumber = Annotated[int, msgspec.Meta(ge=-(1 << 31), lt=1 << 31)]
Operator = Literal[
    "add", "sub", "mul", "and", "or", "xor", "shl", "shr", "sar", "eq", "ne", "ltu", "lts", "sext"
]


class Slot(msgspec.Struct, array_like=True, frozen=True, forbid_unknown_fields=True, tag=0):
    """A value that the device holds: the result of a read, or a polling loop's variable."""

    number: SlotNumber


class Op(msgspec.Struct, array_like=True, frozen=True, forbid_unknown_fields=True, tag=1):
    """An operator applied to two expressions. `OPERATORS` defines each one."""

    operator: Operator
    left: "Expr"
    right: "Expr"


Expr = int | Slot | Op


def _signed(value: int, bits: int = 64) -> int:
    """Returns the low `bits` bits of `value`, read as a two's complement number."""
    sign = 1 << (bits - 1)
    return (value & (sign - 1)) - (value & sign)


OPERATORS: dict[str, Callable[[int, int], int]] = {
    "add": lambda a, b: (a + b) & WORD,
    "sub": lambda a, b: (a - b) & WORD,
    "mul": lambda a, b: (a * b) & WORD,
    "and": lambda a, b: a & b,
    "or": lambda a, b: a | b,
    "xor": lambda a, b: a ^ b,
    "shl": lambda a, b: (a << (b & 63)) & WORD,
    "shr": lambda a, b: a >> (b & 63),
    "sar": lambda a, b: (_signed(a) >> (b & 63)) & WORD,
    "eq": lambda a, b: int(a == b),
    "ne": lambda a, b: int(a != b),
    "ltu": lambda a, b: int(a < b),
    "lts": lambda a, b: int(_signed(a) < _signed(b)),
    "sext": lambda a, bits: _signed(a, ((bits - 1) & 63) + 1) & WORD,
}


def evaluate(expr: Expr, slots: Mapping[int, int]) -> int:
    """Returns the expression's value. Raises KeyError if it names a slot that has no value."""
    if isinstance(expr, int):
        return expr & WORD
    if isinstance(expr, Slot):
        return slots[expr.number]
    return OPERATORS[expr.operator](evaluate(expr.left, slots), evaluate(expr.right, slots))


def decode_expression(expr: Expr, slots: Mapping[int, int]) -> Callable[[], int]:
    """Returns a function that evaluates the expression with whatever `slots` holds when it is called."""
    if isinstance(expr, int):
        return (expr & WORD).__index__  # returns the constant, and is faster to call than a lambda
    if isinstance(expr, Slot):
        return partial(slots.__getitem__, expr.number)
    combine = OPERATORS[expr.operator]
    left = decode_expression(expr.left, slots)
    right = decode_expression(expr.right, slots)
    return lambda: combine(left(), right())


def slots_in(expr: Expr) -> Iterator[int]:
    """Yields the number of each slot that the expression names, once for each use."""
    if isinstance(expr, Slot):
        yield expr.number
    elif isinstance(expr, Op):
        yield from slots_in(expr.left)
        yield from slots_in(expr.right)
