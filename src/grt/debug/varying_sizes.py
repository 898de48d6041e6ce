"""Puts the sizes that vary in a recording into words: the formulas in its shaders, and each cell's range.

In a formula, `c7` is cell 7 of the size table.
"""

import contextlib
import itertools
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar, cast

from gpuspec import sizes
from gpuspec.polynomials import Atom
from gpuspec.shaders import Shape, UpdateTable
from gpuspec.size_formulas import map_sizes, put_back, take_out
from gpuspec.size_table import FIRST_SIZE, TableLayout
from gpuspec.sizes import Cell, Derived

_PIECES_SHOWN = 200  # Formulas share their parts, so the whole text of one could fill any memory.

_Holder = TypeVar("_Holder")


class _Spelled(str):
    """A formula's text, which prints without quotes in a shape."""

    __slots__ = ()

    def __repr__(self) -> str:
        return str(self)


def spelled_out(holder: _Holder) -> _Holder:
    """Returns a copy, fit only for printing, with text in place of each size that varies."""
    return map_sizes(holder, lambda size: cast(int, _spell(size)) if sizes.varies(size) else size)


def _spell(size: int) -> _Spelled:
    pieces = _sum_pieces(size)
    text = "".join(itertools.islice(pieces, _PIECES_SHOWN))
    return _Spelled(text if next(pieces, None) is None else f"{text}...")


def _sum_pieces(size: int) -> Iterator[str]:
    terms = sorted(sizes.terms_of(size).items(), key=lambda term: -len(term[0])) or [((), 0)]
    for position, (monomial, factor) in enumerate(terms):
        if position or factor < 0:
            yield (" - " if factor < 0 else " + ") if position else "-"
        if abs(factor) != 1 or not monomial:
            yield f"{abs(factor)}*" if monomial else str(abs(factor))
        for number, atom in enumerate(monomial):
            if number:
                yield "*"
            yield from _atom_pieces(atom)


def _atom_pieces(atom: Atom) -> Iterator[str]:
    if not isinstance(atom, Derived):
        yield f"c{atom.last_cell}"
        return
    for position, operand in enumerate(atom.operands):
        yield ", " if position else f"{'floordiv' if atom.operation == '//' else atom.operation}("
        yield from _sum_pieces(operand)
    yield ")"


class CellRanges:
    """The range of each cell: an input's from the layout, and any other's from the jobs on the table."""

    def __init__(self, layout: TableLayout, updates: Iterable[UpdateTable] = ()) -> None:
        self._ranges = dict(enumerate(layout.input_ranges, FIRST_SIZE))
        for update in updates:
            for check in update.checks:  # The first check of a cell that a job writes is that of its range.
                cell = sizes.only_atom(check.value)
                if isinstance(cell, Cell) and not sizes.varies(check.low, check.high):
                    self._ranges.setdefault(cell.number, (check.low, check.high))
            for number, size in update.stores:
                with contextlib.suppress(ValueError, sizes.SizeVaries):  # Then the range stays unknown.
                    self._ranges[number] = sizes.bounds(put_back(*take_out(size), self._cell))

    def axes(self, shape: Shape) -> list[dict[str, Any]]:
        """Returns each axis of a shape in the layout: its cell or None, and its ends, which may be None."""
        axes = []
        for axis in shape:
            low, high = (axis, axis) if axis >= 0 else self._ranges.get(-axis, (0, None))
            axes.append({"cell": -axis if axis < 0 else None, "low": max(low, 0), "high": high})
        return axes

    def _cell(self, number: int) -> Cell:
        return Cell(number, *self._ranges[number])


def axes_text(axes: list[dict[str, Any]]) -> str:
    """Returns a result of `CellRanges.axes` as text, such as "[1..3, 4]"."""

    def text(low: int, high: int | None) -> str:
        return str(low) if low == high else f"{low}..{'' if high is None else high}"

    return f"[{', '.join(text(axis['low'], axis['high']) for axis in axes)}]"
