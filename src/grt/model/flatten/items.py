"""Computes with single items of tensors, as far as the host can know them before the model runs.

An item is a number, a size that varies, a `Ratio` of such a size, or an `Interval` if it depends on data.
`item_tracing` uses this to follow the arithmetic that a model does on shapes.
"""

import itertools
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

import ml_dtypes
import numpy as np

from gpuspec import sizes
from gpuspec.sizes import SizeVaries, VaryingSize, if_positive
from gpustack.compiler.dtypes import FLOATS, INDICES, integer_range
from simgpu.engine.reference.elementwise import OPERATIONS

# Whole numbers up to these are exact, with a bit to spare, so that a quotient never rounds to a whole number.
_EXACT_FLOATS = {"bfloat16": 1 << 7, "float16": 1 << 10, "float32": 1 << 23, "float64": 1 << 52}
# Each of these is monotonic in each argument, so its extremes lie at the corners of the arguments' limits.
_MONOTONIC = ("add", "sub", "mul", "div", "min", "max", "neg", "floor", "ceil", "round", "exp", "sqrt")
_EXP_ERROR = 8  # in units of the last place


@dataclass(eq=False, slots=True)
class Interval:
    """A value that only the run decides, with limits that it keeps unless it overflows or is a NaN.

    Copies of the value share this object. Once a cell holds the value, `size` is that cell's size, and is
    valid inside `branch`.
    """

    low: float
    high: float
    size: int | None = None
    branch: int = 0


class Ratio(NamedTuple):
    """A float that is a size divided by a positive number. It is exact only if that is a power of two."""

    numerator: int
    denominator: int

    @property
    def exact(self) -> bool:
        return self.denominator.bit_count() == 1


Item = float | Ratio | Interval  # `float` includes ints, booleans and sizes that vary


def is_fixed(item: Item) -> bool:
    return not isinstance(item, VaryingSize | Ratio | Interval)


def limits(item: Item) -> tuple[float, float]:
    if isinstance(item, Interval):
        return item.low, item.high
    if isinstance(item, Ratio):
        low, high = sizes.bounds(item.numerator)
        return low / item.denominator, high / item.denominator
    return sizes.bounds(item) if isinstance(item, VaryingSize) else (item, item)


def anything(dtype: str) -> Interval:
    """Returns a value of which only the type is known."""
    if dtype == "bool":
        return Interval(0, 1)
    return Interval(-math.inf, math.inf) if dtype in FLOATS else Interval(*integer_range(dtype))


def between(low: float, high: float, dtype: str) -> Interval:
    """Returns a value within these limits, or within its type's if it could overflow."""
    widest = anything(dtype)
    if not widest.low <= low <= high <= widest.high:
        return widest
    return Interval(low, high) if dtype in FLOATS else Interval(math.trunc(low), math.trunc(high))


def hull(items: list[Item], dtype: str) -> Interval:
    """Returns a value that may be any of these."""
    lows, highs = zip(*map(limits, items), strict=True)
    return between(min(lows), max(highs), dtype)


def compute(op: str, arguments: list[Item], types: list[str], dtype: str) -> Item:
    """Applies one of a shader's elementwise operations to arguments of these `types`, to give a `dtype`."""
    if op not in OPERATIONS:
        return anything(dtype)
    if all(map(is_fixed, arguments)):
        with np.errstate(all="ignore"):
            result = OPERATIONS[op](*map(np.array, arguments, types))
            return np.asarray(result).astype(dtype).item()  # type: ignore[no-any-return]
    if op == "where" and is_fixed(arguments[0]):
        return arguments[1] if arguments[0] else arguments[2]
    if not any(isinstance(argument, Interval) for argument in arguments):
        try:
            return _compute_exactly(op, arguments, types, dtype)
        except SizeVaries:
            pass
    return _unchanged_argument(op, arguments, types, dtype) or _compute_limits(op, arguments, types, dtype)


def _compute_exactly(op: str, arguments: list[Item], types: list[str], dtype: str) -> Item:
    """Returns the formula of the result. Raises SizeVaries if there is none."""
    ratios = list(map(_as_ratio, arguments))
    if not all(ratio.exact for ratio in ratios) and op not in ("floor", "ceil", "cast"):
        raise SizeVaries
    numerator, denominator = ratios[0]
    if op in ("floor", "ceil"):
        result = Ratio(numerator // denominator if op == "floor" else -(-numerator // denominator), 1)
    elif op == "cast" and dtype in FLOATS:
        if not (ratios[0].exact or types[0] == dtype):
            raise SizeVaries
        result = ratios[0]
    elif op == "cast":
        result = Ratio(_differs(numerator, 0) if dtype == "bool" else _truncate(numerator, denominator), 1)
    elif op == "mul":
        result = Ratio(numerator * ratios[1].numerator, denominator * ratios[1].denominator)
    elif op == "div" and dtype in FLOATS:
        divisor = ratios[1]
        if sizes.varies(divisor.numerator) or divisor.numerator <= 0:
            raise SizeVaries
        result = Ratio(numerator * divisor.denominator, denominator * divisor.numerator)
    else:
        common = math.lcm(*(ratio.denominator for ratio in ratios))
        whole = _compute_on_sizes(
            op, [ratio.numerator * (common // ratio.denominator) for ratio in ratios], dtype
        )
        result = Ratio(whole, common if dtype in FLOATS else 1)
    return _as_item(result, dtype)


def _as_ratio(item: Item) -> Ratio:
    if isinstance(item, Ratio):
        return item
    if isinstance(item, VaryingSize):
        return Ratio(item, 1)
    if isinstance(item, Interval) or not math.isfinite(item):
        raise SizeVaries
    return Ratio(*Fraction(item).as_integer_ratio())


def _as_item(ratio: Ratio, dtype: str) -> Item:
    low, high = sizes.bounds(ratio.numerator)
    if dtype not in FLOATS:
        widest = anything(dtype)
        if not widest.low <= low <= high <= widest.high:
            raise SizeVaries
        return bool(ratio.numerator) if dtype == "bool" and is_fixed(ratio.numerator) else ratio.numerator
    if max(-low, high, ratio.denominator) > _EXACT_FLOATS[dtype]:
        raise SizeVaries
    if sizes.varies(ratio.numerator):
        return ratio
    return np.array(ratio.numerator / ratio.denominator, dtype).item()  # type: ignore[no-any-return]


def _differs(a: int, b: int) -> int:
    return if_positive(a - b, 1, if_positive(b - a, 1, 0))


def _truncate(dividend: int, divisor: int) -> int:
    """Divides and rounds toward zero, as integers do in a shader."""
    magnitude = abs(dividend) // abs(divisor) if divisor else 0
    signed = if_positive(-dividend, -magnitude, magnitude)
    return if_positive(-divisor, -signed, signed)


# A boolean is a size of 0 or 1.
_ON_SIZES: dict[str, Callable[..., int]] = {
    "add": operator.add,
    "sub": operator.sub,
    "neg": operator.neg,
    "abs": abs,
    "div": _truncate,
    "mod": lambda a, b: if_positive(abs(b), a % b, 0) if b else 0,
    "fmod": lambda a, b: if_positive(abs(b), a - _truncate(a, b) * b, 0),
    "min": sizes.minimum,
    "max": sizes.maximum,
    "equal": lambda a, b: 1 - _differs(a, b),
    "less": lambda a, b: if_positive(b - a, 1, 0),
    "less_equal": lambda a, b: if_positive(a - b, 0, 1),
    "and": sizes.minimum,
    "or": sizes.maximum,
    "xor": _differs,
    "not": lambda a: 1 - a,
    "where": if_positive,
}


def _compute_on_sizes(op: str, arguments: list[int], dtype: str) -> int:
    integers_only = op in ("div", "mod", "fmod") and dtype in FLOATS
    booleans_only = op in ("and", "or", "xor", "not") and dtype != "bool"
    if op not in _ON_SIZES or integers_only or booleans_only:
        raise SizeVaries
    return _ON_SIZES[op](*arguments)


def _unchanged_argument(op: str, arguments: list[Item], types: list[str], dtype: str) -> Interval | None:
    """Returns the integer argument that the operation passes on as it is, if there is one."""
    if dtype in FLOATS or dtype == "bool" or not FLOATS.isdisjoint(types):
        return None
    for position, argument in enumerate(arguments[:2]):
        if not isinstance(argument, Interval):
            continue
        if op == "cast":
            return argument if np.can_cast(types[0], dtype) else None
        if len(arguments) != 2:
            return None
        low, high = limits(arguments[1 - position])
        neutral = {"add": 0, "mul": 1} | ({"sub": 0, "div": 1} if position == 0 else {})
        if low == high == neutral.get(op) and is_fixed(arguments[1 - position]):
            return argument
        if (op == "max" and argument.low >= high) or (op == "min" and argument.high <= low):
            return argument
    return None


def _compute_limits(op: str, arguments: list[Item], types: list[str], dtype: str) -> Interval:
    if dtype == "bool":
        return anything(dtype)
    # Rounding keeps the order of numbers, so limits that are rounded as the values are still hold.
    ends = [_rounded(limits(argument), kind) for argument, kind in zip(arguments, types, strict=True)]
    low, high = ends[0]
    if op == "where":
        return hull([*ends[1], *ends[2]], dtype)
    if op == "cast":
        return _unless_overflowing(*_rounded(ends[0], dtype), dtype)
    if op == "abs":
        return between(max(low, -high, 0), max(-low, high), dtype)
    if op not in _MONOTONIC or (op == "div" and ends[1][0] <= 0 <= ends[1][1]):
        return anything(dtype)
    if dtype not in FLOATS:  # Python's integers neither wrap nor round.
        exactly = operator.mul if op == "mul" else _ON_SIZES.get(op)
        if exactly is None:
            return anything(dtype)
        results = [exactly(*map(int, corner)) for corner in itertools.product(*ends)]
        return _unless_overflowing(min(results), max(results), dtype)
    with np.errstate(all="ignore"):
        corners = OPERATIONS[op](*np.meshgrid(*(np.array(pair, dtype) for pair in ends)))
    if np.isnan(corners).any():
        return anything(dtype)
    low, high = float(corners.min()), float(corners.max())
    if op == "exp":  # Engines differ in its last digits.
        slack = _EXP_ERROR * float(ml_dtypes.finfo(dtype).eps)  # type: ignore[no-untyped-call]
        low, high = low * (1 - slack), high * (1 + slack)
    return between(low, high, dtype)


def _rounded(ends: tuple[float, float], dtype: str) -> tuple[float, float]:
    if dtype not in FLOATS:
        return ends
    with np.errstate(over="ignore"):
        low, high = (np.array(end).astype(dtype).item() for end in ends)
    return low, high


def _unless_overflowing(low: float, high: float, dtype: str) -> Interval:
    """Returns a value within these limits. One of a type that holds sizes is taken not to overflow."""
    if dtype in INDICES:  # Then the end that lies within the type still says something.
        widest = anything(dtype)
        low, high = max(low, widest.low), min(high, widest.high)
    return between(low, high, dtype)
