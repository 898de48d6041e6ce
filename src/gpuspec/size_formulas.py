"""Stores and evaluates the formulas of sizes that vary, which shaders and skeletons hold.

msgpack knows only numbers. So a struct is stored with 0 in place of each `VaryingSize`, beside `Formulas`
that say what belongs there. Only the fields that a struct lists in `sized_fields` can hold such a size.
"""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, ClassVar, TypeVar

import msgspec

from gpuspec import sizes, work_limit
from gpuspec.polynomials import Atom
from gpuspec.sizes import Cell, Derived, Operation, SizeVaries, VaryingSize

MAX_STEPS = 20_000

_MAX_WORK = 100 * MAX_STEPS  # in `put_back`

_Holder = TypeVar("_Holder")
_Step = Annotated[int, msgspec.Meta(ge=0)]  # the position of an earlier step
_Monomial = Annotated[tuple[_Step, ...], msgspec.Meta(max_length=sizes.MAX_DEGREE)]


class SizedStruct(msgspec.Struct, array_like=True, frozen=True):
    """A part of a shader or a skeleton. It is stored as an array, so the order of its fields is fixed."""

    sized_fields: ClassVar[tuple[str, ...]] = ()  # those in which a size may vary


class _Formula(msgspec.Struct, array_like=True, frozen=True):
    pass


class ReadCell(_Formula, tag=0, frozen=True):
    number: int


class Operate(_Formula, tag=1, frozen=True):
    """An operation on earlier `Sum` steps."""

    operation: Operation
    operands: tuple[_Step, ...]


class Sum(_Formula, tag=2, frozen=True):
    """A polynomial. Each term is a factor, and the `ReadCell` and `Operate` steps that it multiplies."""

    terms: Annotated[tuple[tuple[int, _Monomial], ...], msgspec.Meta(max_length=sizes.MAX_TERMS)]


class Formulas(_Formula, frozen=True):
    """The steps that compute some sizes, and for each integer that is to be replaced, the `Sum` for it.

    The integers of the sized fields are counted from 0, in the order of the fields and of their items.
    """

    steps: Annotated[tuple[ReadCell | Operate | Sum, ...], msgspec.Meta(max_length=MAX_STEPS)]
    places: dict[int, _Step]


def map_sizes(holder: _Holder, convert: Callable[[int], int]) -> _Holder:
    """Returns a copy of a size, a tuple or a struct, with each size, fixed or not, converted."""
    value: Any = holder
    kind = type(value)
    if kind is int or kind is VaryingSize:
        value = convert(value)
    elif kind is tuple:
        value = tuple([map_sizes(item, convert) for item in value])
    elif fields := getattr(value, "sized_fields", None):
        value = msgspec.structs.replace(
            value, **{name: map_sizes(getattr(value, name), convert) for name in fields}
        )
    return value  # type: ignore[no-any-return]


def varying_sizes(holder: object) -> list[int]:
    """Returns each size that varies in a tuple or a struct, once."""
    found: dict[int, int] = {}
    map_sizes(holder, lambda size: found.setdefault(size, size) if type(size) is VaryingSize else size)
    return list(found)


def take_out(holder: _Holder) -> tuple[_Holder, Formulas]:
    """Returns the holder with plain numbers only, and the formulas with which `put_back` restores it."""
    steps: list[ReadCell | Operate | Sum] = []
    positions: dict[Atom | int, int] = {}
    places: dict[int, int] = {}
    counter = itertools.count()

    def step_for(value: Atom | int) -> int:
        if value not in positions:
            if isinstance(value, Cell):
                steps.append(ReadCell(value.number))
            elif isinstance(value, Derived):
                steps.append(Operate(value.operation, tuple(map(step_for, value.operands))))
            elif not isinstance(value, Atom):
                terms = sorted(sizes.terms_of(value).items())
                if any(abs(factor) >= sizes.MAX_MAGNITUDE for _, factor in terms):
                    raise SizeVaries("the formula of a size has a number that is too large")
                steps.append(Sum(tuple((factor, tuple(map(step_for, atoms))) for atoms, factor in terms)))
            positions[value] = len(steps) - 1
        return positions[value]

    def blank(size: int) -> int:
        place = next(counter)
        if not isinstance(size, VaryingSize):
            return size
        places[place] = step_for(size)
        return 0

    blanked = map_sizes(holder, blank)
    if len(steps) > MAX_STEPS:
        raise SizeVaries(f"the formulas of the sizes have over {MAX_STEPS:,} steps, which is the limit")
    return blanked, Formulas(tuple(steps), places)


def put_back(holder: _Holder, formulas: Formulas, cell: Callable[[int], Cell]) -> _Holder:
    """Undoes `take_out`, and is safe on untrusted formulas: it raises ValueError for a malformed one.

    `cell` returns the cell with a given number, or raises KeyError.
    """
    try:
        with work_limit.limited_to(_MAX_WORK):
            sums = _build_sums(formulas.steps, cell)
        replacements = {place: sums[position] for place, position in formulas.places.items()}
    except KeyError:
        raise ValueError("the formula of a size uses something that is not defined") from None
    except (SizeVaries, work_limit.TooMuchWork) as error:
        raise ValueError(str(error)) from None
    counter = itertools.count()
    restored = map_sizes(holder, lambda size: replacements.pop(next(counter), size))
    if replacements:
        raise ValueError("the formula of a size has no place")
    return restored


def _build_sums(steps: Sequence[ReadCell | Operate | Sum], cell: Callable[[int], Cell]) -> dict[int, int]:
    """Returns the size of each `Sum` by its position. Raises KeyError if a step names nothing suitable."""
    atoms: dict[int, Atom] = {}
    sums: dict[int, int] = {}
    for position, step in enumerate(steps):
        if isinstance(step, ReadCell):
            atoms[position] = cell(step.number)
        elif isinstance(step, Sum):
            terms = {tuple(sorted(atoms[number] for number in used)): factor for factor, used in step.terms}
            if len(terms) != len(step.terms):
                raise ValueError("the formula of a size repeats a term")
            sums[position] = sizes.from_terms(terms)
        elif len(step.operands) == (3 if step.operation == "if" else 2):
            atoms[position] = Derived(step.operation, tuple(sums[number] for number in step.operands))
        else:
            raise ValueError("an operation on sizes has the wrong number of operands")
    return sums


class Evaluator:
    """Gives the values of sizes for these contents of the cells. An unknown cell raises LookupError."""

    def __init__(self, cells: Sequence[int] | Mapping[int, int]) -> None:
        self._cells = cells
        self._atoms: dict[Atom, int] = {}

    def __call__(self, size: int) -> int:
        if not isinstance(size, VaryingSize):
            return size
        known = self._atoms
        total = 0
        for monomial, product in size.terms.items():
            for atom in monomial:
                product *= known[atom] if atom in known else self._evaluate(atom)
            total += product
        return total

    def _evaluate(self, atom: Atom) -> int:
        if isinstance(atom, Derived):
            value = sizes.clamp_magnitude(sizes.apply_operation(atom.operation, map(self, atom.operands)))
        else:
            value = self._cells[atom.last_cell]
        self._atoms[atom] = value
        return value
