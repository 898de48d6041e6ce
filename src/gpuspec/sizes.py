"""Sizes that vary from run to run, as formulas over the cells of the size table.

A `VaryingSize` is a polynomial with integer coefficients. Its variables, the *atoms*, are cells and four
operations that no polynomial can express: floor division, minimum, maximum and choice. It takes an int's
place in shapes, strides and offsets, and a formula that simplifies to a number is an ordinary int again.

Three rules keep code that was written for ints correct:

- `==` asks whether two sizes are the same formula. A size that *may* be 1 is not equal to 1, and one that may
  be 0 is true. So the code for the general case must also be right for sizes of 0 and 1.
- `<` and its relatives answer only if the cells' ranges settle the matter, and otherwise raise `SizeVaries`.
- Whatever needs an actual number, such as `range` or `float`, raises `SizeVaries`.

Common factors cancel, so n * m // m is n even if m may be 0. Any other division by 0 gives 0.
"""

from __future__ import annotations

import hashlib
import math
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, Literal, NoReturn

from gpuspec import polynomials, work_limit
from gpuspec.polynomials import Atom, Terms

MAX_TERMS = 256
MAX_DEGREE = 24
MAX_DEPTH = 120  # of operations within operations
MAX_MAGNITUDE = 1 << 63  # No cell has a larger value, and an operation's value is clamped to it.

_MAX_FACTOR = 1 << 512  # far above any real one, and it keeps the arithmetic cheap
_REFINEMENTS = 4  # how many operations `bounds` looks into, each of which doubles its work

Operation = Literal["//", "min", "max", "if"]


class SizeVaries(Exception):
    """Something needs a size's value, which is known only when the model runs."""

    def __init__(self, message: str = "it needs a fixed size, and is given one that varies") -> None:
        super().__init__(message)


class Cell(Atom):
    """A cell of the size table."""

    number: int

    def __new__(
        cls, number: int, low: int = -MAX_MAGNITUDE, high: int = MAX_MAGNITUDE, pool: int = 0
    ) -> Cell:
        cell = super().__new__(cls, b"\0" + repr((f"{number:08}", low, high, pool)).encode())
        cell.number = cell.last_cell = number
        cell.low, cell.high, cell.pool = low, high, pool
        return cell


class Derived(Atom):
    """The result of an operation. "if" gives its second operand if the first is positive, else its third."""

    operation: Operation
    operands: tuple[int, ...]

    def __new__(cls, operation: Operation, operands: tuple[int, ...]) -> Derived:
        work_limit.spend(sum(polynomials.weight(terms_of(operand)) for operand in operands))
        text = repr((operation, [sorted(terms_of(operand).items()) for operand in operands]))
        atom = super().__new__(cls, b"\1" + hashlib.blake2b(text.encode(), digest_size=16).digest())
        atom.operation, atom.operands = operation, operands
        inner = [each for operand in operands for each in atoms_of(operand)]
        atom.depth = 1 + max((each.depth for each in inner), default=0)
        atom.last_cell = max((each.last_cell for each in inner), default=0)
        if atom.depth > MAX_DEPTH:
            raise SizeVaries(f"the formula of a size has over {MAX_DEPTH} levels, which is the limit")
        atom.low, atom.high = map(clamp_magnitude, _operation_bounds(operation, operands))
        return atom

    @property
    def is_exact(self) -> bool:
        """Whether its value is never clamped, so that the laws of its operation hold."""
        return self.low > -MAX_MAGNITUDE and self.high < MAX_MAGNITUDE


# For the type checker it is an int, so that shapes have one type. At run time it must not be one, or C code
# such as `range` would read some number from it instead of raising `SizeVaries`.
if TYPE_CHECKING:
    _StandIn = int
else:
    _StandIn = object


class VaryingSize(_StandIn):
    """A polynomial that is not constant. Make one with `size_in` and arithmetic."""

    terms: Terms
    known_bounds: tuple[int, int] | None = None
    _hash: int | None = None

    def __add__(self, other: Any) -> Any:
        if not is_size(other):
            return _not_for(other)
        return from_terms(polynomials.add(self.terms, terms_of(other)))

    def __mul__(self, other: Any) -> Any:
        if not is_size(other):
            return _not_for(other)
        if other == 1:
            return self
        return from_terms(polynomials.multiply(self.terms, terms_of(other)))

    def __radd__(self, other: Any) -> Any:
        return self.__add__(other)

    def __rmul__(self, other: Any) -> Any:
        return self.__mul__(other)

    def __neg__(self) -> int:
        return from_terms({monomial: -factor for monomial, factor in self.terms.items()})

    def __sub__(self, other: Any) -> Any:
        return self + -other if is_size(other) else _not_for(other)

    def __rsub__(self, other: Any) -> Any:
        return -self + other

    def __floordiv__(self, other: Any) -> Any:
        return _floor_divide(self, other) if is_size(other) else _not_for(other)

    def __rfloordiv__(self, other: Any) -> Any:
        return _floor_divide(other, self) if is_size(other) else _not_for(other)

    def __mod__(self, other: Any) -> Any:
        return self - self // other * other

    def __rmod__(self, other: Any) -> Any:
        return other - other // self * self

    def __divmod__(self, other: int) -> tuple[int, int]:
        return self // other, self % other

    def __abs__(self) -> int:
        return maximum(self, -self)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, VaryingSize) and self.terms == other.terms

    def __hash__(self) -> int:
        if self._hash is None:
            self._hash = hash(frozenset(self.terms.items()))
        return self._hash

    def __le__(self, other: Any) -> bool:
        return _is_at_most(self, other)

    def __lt__(self, other: Any) -> bool:
        return _is_at_most(self + 1, other)

    def __ge__(self, other: Any) -> bool:
        return _is_at_most(other, self)

    def __gt__(self, other: Any) -> bool:
        return _is_at_most(other, self - 1)

    def __index__(self) -> NoReturn:
        raise SizeVaries

    def __truediv__(self, other: Any) -> Any:
        return _not_for(other)

    def __rtruediv__(self, other: Any) -> Any:
        return _not_for(other)

    def __repr__(self) -> str:
        """Returns the range, as the option `--dim` spells it."""
        return "{}..{}".format(*bounds(self))

    def __format__(self, _: str) -> str:
        return repr(self)


def _not_for(other: object) -> Any:
    """Refuses arithmetic that would give a float, and leaves an operand of any other type its turn."""
    if isinstance(other, float) or is_size(other):
        raise SizeVaries
    return NotImplemented


def is_size(value: object) -> bool:
    return isinstance(value, int | VaryingSize)


def varies(*sizes: object) -> bool:
    """Returns whether any of these is a `VaryingSize`."""
    return VaryingSize in map(type, sizes)


def size_in(atom: Atom) -> int:
    """Returns the size that is exactly this cell or operation."""
    return from_terms({(atom,): 1})


def terms_of(size: int) -> Terms:
    if isinstance(size, VaryingSize):
        return size.terms
    return {(): int(size)} if size else {}


def atoms_of(size: int) -> Iterator[Atom]:
    """Yields the atoms of a size's own polynomial, but not those inside them."""
    return (atom for monomial in terms_of(size) for atom in monomial)


def only_atom(size: int) -> Atom | None:
    """Returns the atom if the size is nothing else."""
    atom = next(atoms_of(size), None)
    return atom if atom and terms_of(size) == {(atom,): 1} else None


def last_cell(*sizes: int) -> int:
    """Returns the highest number of any cell that the sizes depend on, or 0 if they are fixed."""
    return max((atom.last_cell for size in sizes for atom in atoms_of(size)), default=0)


def from_terms(terms: Terms) -> int:
    """Returns the sum of each monomial times its factor."""
    work_limit.spend(polynomials.weight(terms))
    kept = {monomial: factor for monomial, factor in terms.items() if factor}
    if kept and max(map(abs, kept.values())) > _MAX_FACTOR:
        raise SizeVaries("the formula of a size has a number that is too large")
    if not any(kept):
        return kept.get((), 0)
    if len(kept) > MAX_TERMS or max(map(len, kept)) > MAX_DEGREE:
        raise SizeVaries(f"the formula of a size has over {MAX_TERMS} terms or {MAX_DEGREE} factors")
    size = VaryingSize()
    size.terms = kept
    return size


def clamp_magnitude(value: int) -> int:
    return max(-MAX_MAGNITUDE, min(value, MAX_MAGNITUDE))


def bounds(size: int) -> tuple[int, int]:
    """Returns two numbers between which a size always lies. It need not reach them."""
    if not isinstance(size, VaryingSize):
        return size, size
    if size.known_bounds is None:
        size.known_bounds = _lower_bound(size, _REFINEMENTS), -_lower_bound(-size, _REFINEMENTS)
    return size.known_bounds


def lower(size: int) -> int:
    return bounds(size)[0]


def upper(size: int) -> int:
    return bounds(size)[1]


def exceeds(size: int, limit: int) -> bool:
    """Compares for a choice between two ways that are both correct. A size that varies counts as large."""
    return isinstance(size, VaryingSize) or size > limit


def minimum(a: int, b: int) -> int:
    low, high = bounds(a - b)
    return a if high <= 0 else b if low >= 0 else _symmetric("min", a, b)


def maximum(a: int, b: int) -> int:
    low, high = bounds(a - b)
    return a if low >= 0 else b if high <= 0 else _symmetric("max", a, b)


def if_positive(condition: int, then: int, otherwise: int) -> int:
    low, high = bounds(condition)
    if low > 0 or then == otherwise:
        return then
    return otherwise if high <= 0 else size_in(Derived("if", (condition, then, otherwise)))


def apply_operation(operation: Operation, operands: Iterable[int]) -> int:
    """Applies an operation to numbers or sizes. A division by 0 gives 0."""
    if operation == "if":
        return if_positive(*operands)
    return {"//": _floor_divide, "min": minimum, "max": maximum}[operation](*operands)


def _symmetric(operation: Operation, a: int, b: int) -> int:
    operands = sorted((a, b), key=lambda size: sorted(terms_of(size).items()))
    return size_in(Derived(operation, tuple(operands)))


def _is_at_most(a: int, b: int) -> bool:
    low, high = bounds(a - b)
    if low <= 0 < high:
        raise SizeVaries
    return high <= 0


def _floor_divide(dividend: int, divisor: int) -> int:
    if isinstance(divisor, VaryingSize):
        quotient = _exact_quotient(dividend, divisor)
        return size_in(Derived("//", (dividend, divisor))) if quotient is None else quotient
    if not isinstance(dividend, VaryingSize) or not divisor:
        return dividend // divisor if divisor else 0
    if divisor < 0:
        return _floor_divide(-dividend, -divisor)
    # Equal sizes should be the same formula, however they were computed. So whatever divides is taken out.
    whole = {
        monomial: factor // divisor
        for monomial, factor in dividend.terms.items()
        if not monomial or factor % divisor == 0
    }
    quotient = from_terms(whole)
    return quotient + _divide_rest(dividend - quotient * divisor, divisor)


def _divide_rest(rest: int, divisor: int) -> int:
    """Divides a size of which no term is a multiple of the positive `divisor`."""
    low, high = bounds(rest)
    if low // divisor == high // divisor:
        return low // divisor
    factors = {monomial: factor for monomial, factor in terms_of(rest).items() if monomial}
    constant = terms_of(rest).get((), 0)
    if factors[max(factors)] < 0:
        return -((divisor - 1 - rest) // divisor)
    if (common := math.gcd(divisor, *factors.values())) > 1:
        reduced = from_terms({monomial: factor // common for monomial, factor in terms_of(rest).items()})
        return reduced // (divisor // common)
    inner = only_atom(rest - constant)
    if isinstance(inner, Derived) and inner.operation == "//" and not varies(inner.operands[1]):
        dividend, first = inner.operands
        if first > 0 and inner.is_exact:
            return (dividend + constant * first) // (first * divisor)
    return size_in(Derived("//", (rest, divisor)))


def _exact_quotient(dividend: int, divisor: VaryingSize) -> int | None:
    """Divides polynomials, or returns None if there is a remainder."""
    quotient = 0
    while dividend != 0:
        leading = polynomials.divide_leading_terms(terms_of(dividend), divisor.terms)
        if leading is None:
            return None
        part = from_terms(leading)
        quotient += part
        dividend -= part * divisor
    return quotient


def _operation_bounds(operation: Operation, operands: tuple[int, ...]) -> tuple[int, int]:
    lows, highs = zip(*map(bounds, operands), strict=True)
    if operation == "min":
        return min(lows), min(highs)
    if operation == "max":
        return max(lows), max(highs)
    if operation == "if":
        return min(lows[1:]), max(highs[1:])
    divisors = [number for number in (lows[1], -1, 0, 1, highs[1]) if lows[1] <= number <= highs[1]]
    quotients = [_floor_divide(dividend, divisor) for dividend in (lows[0], highs[0]) for divisor in divisors]
    return min(quotients), max(quotients)


def _lower_bound(size: int, refinements: int) -> int:
    """Adds up the terms' least values, and improves on that where terms cancel, as in n - min(n, 5)."""
    terms = terms_of(size)
    work_limit.spend(polynomials.weight(terms))
    plain = sum(polynomials.least_value(*term) for term in terms.items())
    linear = [monomial[0] for monomial in terms if len(monomial) == 1]
    exact = [atom for atom in linear if isinstance(atom, Derived) and atom.is_exact]
    if not (refinements and exact and sum(map(bool, terms)) > 1):
        return plain
    try:
        return max(plain, _refined_bound(size, max(exact, key=lambda atom: (atom.depth, atom)), refinements))
    except SizeVaries:  # The formulas of the cases are too long, or the divisor may be anything.
        return plain


def _refined_bound(size: int, atom: Derived, refinements: int) -> int:
    """Returns a lower bound of a size from the operands of an operation that is one of its terms."""
    factor = terms_of(size)[(atom,)]
    rest = size - factor * size_in(atom)
    if atom.operation != "//":
        cases = [_lower_bound(rest + factor * operand, refinements - 1) for operand in atom.operands[-2:]]
        both_hold = atom.operation == ("max" if factor > 0 else "min")
        return max(cases) if both_hold else min(cases)
    dividend, divisor = atom.operands
    if varies(divisor) or divisor <= 0:
        raise SizeVaries
    worst = dividend - divisor + 1 if factor > 0 else dividend
    return -(-_lower_bound(rest * divisor + factor * worst, refinements - 1) // divisor)
