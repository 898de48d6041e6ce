"""Reads the numbers in a table's cells, which may be written with either decimal mark."""

import contextlib
import math
import re
from collections.abc import Iterator, Sequence
from decimal import Decimal

import numpy as np

from grt.errors import InputError
from grt.tensors.arrays import Array, canonical, is_float, shape_text
from grt.training.readers.rows import Row, Table, shown
from grt_trust.jobs.manifest import NamedTensor

_OTHER_MARK = {".": ",", ",": "."}
_SPACES = " '\u00a0\u202f\u2019"  # Some countries group thousands with these.
_WRITTEN_WITH = {
    mark: re.compile(
        rf"[-+]?(?:[0-9]*|[1-9][0-9]{{0,2}}(?:[{other}{_SPACES}][0-9]{{3}})+)(?:[{mark}][0-9]*)?"
        r"(?:[eE][-+]?[0-9]+)?"
    )
    for mark, other in _OTHER_MARK.items()
}
_TO_PYTHON = {
    mark: str.maketrans({mark: "."} | dict.fromkeys(other + _SPACES)) for mark, other in _OTHER_MARK.items()
}
_TRUTH = {"true": 1.0, "false": 0.0}
_MAX_EXACT = 1 << 53


def number_in(text: str, mark: str) -> float | None:
    """Returns the number that a cell holds if `mark` is the decimal mark, or None."""
    text = text.strip().replace("\u2212", "-")
    if _WRITTEN_WITH[mark].fullmatch(text):
        with contextlib.suppress(ValueError):
            return float(text.translate(_TO_PYTHON[mark]))
    return _TRUTH.get(text.lower())


def _nesting(cell: object) -> list[int]:
    """Returns the length of a list, of its first list, and so on."""
    sizes = []
    while isinstance(cell, list) and cell:
        sizes.append(len(cell))
        cell = cell[0]
    return sizes


class NumberReader:
    """Learns a table's decimal mark in a first pass, since 1,234 alone could be either of two numbers."""

    def __init__(self, table: Table, mark: str | None) -> None:
        if mark is not None and mark not in _OTHER_MARK:
            raise InputError(f"the decimal mark must be '.' or ',', not {mark!r}")
        self._table, self._mark = table, mark
        self._usual_mark = "," if table.delimiter == ";" else "."
        self._doubtful: tuple[int, str] | None = None

    def see(self, number: int, row: Row, columns: Sequence[str]) -> None:
        """Looks for a cell that only one of the marks explains."""
        if self._mark:
            return
        for cell in map(row.get, columns):
            if isinstance(cell, str) and ("." in cell or "," in cell):
                marks = [mark for mark in _OTHER_MARK if number_in(cell, mark) is not None]
                if len(marks) == 1:
                    (self._mark,) = marks
                    return
                if marks and self._usual_mark not in cell:
                    self._doubtful = self._doubtful or (number, cell)

    def settle(self) -> None:
        """Ends the first pass."""
        if not self._mark and self._doubtful:
            number, cell = self._doubtful
            raise InputError(
                f"{self._table.place(number)}: {cell!r} could have decimals or thousands; "
                "give the decimal mark, as --decimal . or --decimal ,"
            )
        self._mark = self._mark or self._usual_mark

    def read(self, row: Row, columns: Sequence[str], field: NamedTensor) -> Array:
        """Returns a field's numbers from these columns of a row, in the model's type."""
        cells, size, dtype = list(map(row.get, columns)), math.prod(field.shape), field.dtype
        values = self._plain(cells)
        if values is None:
            values = np.array([value for name in columns for value in self._numbers(name, row.get(name))])
        if values.size != size:
            raise InputError(
                f"the model takes {size:,} numbers from {columns[0]!r}"
                f"{f' to {columns[-1]!r}' if columns[1:] else ''}, and there are {values.size:,}; "
                "correct the row, or choose the columns with --features and --label"
            )
        nested, wanted = ([n for n in shape if n != 1] for shape in (_nesting(cells[0]), field.shape))
        if len(cells) == 1 and len(nested) == len(wanted) > 1 and nested != wanted:
            raise InputError(
                f"{columns[0]!r} is {shape_text(nested)}, and the model needs {shape_text(field.shape)}; "
                "put its axes in that order"
            )
        converted = canonical(values, dtype)
        if is_float(converted.dtype):
            fits = np.isfinite(converted)
        else:
            fits = (converted == values) & (np.abs(values) < _MAX_EXACT)
        if not fits.all():
            at = int(fits.argmin())
            name = columns[at if len(columns) == size else 0]
            raise InputError(f"{name!r} holds {values[at]}, which is no number of {dtype}; correct it")
        return converted

    def _plain(self, cells: Sequence[object]) -> Array | None:
        """Converts a whole row at once, or returns None if its cells need a closer look."""
        try:
            if isinstance(cells[0], str):
                joined = "\0".join(cells)  # type: ignore[arg-type]
                if "_" in joined or _OTHER_MARK[self._mark or "."] in joined:
                    return None
                values = np.array(joined.replace(",", ".").split("\0"), np.float64)
            elif (values := np.array(cells)).dtype.kind not in "biuf":
                return None
        except (ValueError, TypeError):
            return None
        return values.reshape(-1)

    def _numbers(self, column: str, cell: object) -> Iterator[float]:
        pending = [cell]
        while pending:
            item = pending.pop()
            if isinstance(item, list):
                pending.extend(reversed(item))
            elif item is None or item == "":
                raise InputError(f"{column!r} has no value; fill it in, or remove the row")
            elif isinstance(item, int | float | Decimal | np.floating):
                yield float(str(+item))  # As text, a whole number beyond the floats becomes infinite.
            elif isinstance(item, str) and (value := number_in(item, self._mark or ".")) is not None:
                yield value
            else:
                mixed = isinstance(item, str) and number_in(item, _OTHER_MARK[self._mark or "."]) is not None
                raise InputError(
                    f"{column!r} holds {shown(item)}, but the table's decimal mark is {self._mark!r}; use one"
                    if mixed
                    else f"{column!r} holds {shown(item)}, which is not a number; "
                    "correct it, or choose other columns with --features and --label"
                )
