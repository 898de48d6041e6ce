"""Reads a CSV or TSV file as a spreadsheet saves it: finds its delimiter and its header, and yields its rows.

Rows are numbered as the spreadsheet shows them, so empty ones and any title count.
"""

import csv
import itertools
import re
import statistics
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence

from grt.errors import InputError
from grt.training.readers.rows import (
    MAX_LINE,
    Row,
    Table,
    folded,
    is_text,
    require_distinct,
    shown,
    text_lines,
)

_DELIMITERS = "\t;,|"  # On a tie the earlier wins, since a file of semicolons may have a comma in each cell.
_SAMPLE_ROWS = 100
_DECLARATION = re.compile(r'"?sep=(.)"?[,;\t ]*\n?', re.IGNORECASE)
_UNNAMED = re.compile(r"Unnamed: [0-9]+")  # what pandas calls its own index when it has read it back
_NUMBER = re.compile(r"[-+]?[0-9.,]*[0-9][.,]?([eE][-+]?[0-9]+)?")

_Cells = tuple[int, list[str]]  # a row's number, and its cells up to the last that is not empty


def spreadsheet_table(path: str, expected: Collection[str]) -> Table:
    """Returns the table in a file. `expected` has folded names that its header is likely to hold."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))
    declared = _DECLARATION.fullmatch(next(text_lines(path), ""))

    def lines() -> Iterator[str]:
        return itertools.islice(text_lines(path), 1 if declared else 0, None)

    delimiter = declared[1] if declared else _delimiter(list(itertools.islice(lines(), 500)), expected)
    if delimiter == '"':
        raise InputError(f"line 1 of {path!r} makes a quote the delimiter; use a comma, a semicolon or a tab")
    sample = list(itertools.islice(_filled_rows(path, lines(), delimiter), _SAMPLE_ROWS))
    if not sample:
        raise InputError(f"{path!r} is empty; give a file with a header and at least one example")
    start, header = _header(path, sample, expected)
    names = ["" if _UNNAMED.fullmatch(name) else folded(name) for name in header]
    columns = [name for name in names if name]
    require_distinct(path, columns)

    def rows(_: Sequence[str], trims: bool = True) -> Iterator[tuple[int, Row]]:
        for number, cells in _filled_rows(path, lines(), delimiter, trims):
            if number <= start or cells == header:  # Files that were joined repeat their header.
                continue
            if len(cells) > len(names):
                raise InputError(
                    f"row {number} of {path!r} has {len(cells)} cells, and the header in row {start} has "
                    f"{len(names)}; name the column, or put quotes around a cell that holds {delimiter!r}"
                )
            if delimiter == "\t" and _spans_rows(cells, len(names)):
                raise InputError(
                    f"row {number} of {path!r} has a quote that takes the next rows into its cell; "
                    "put the whole cell in quotes, and double each quote inside it"
                )
            yield number, dict(zip(names, cells, strict=False))

    def untrimmed(wanted: Sequence[str]) -> Iterator[tuple[int, Row]]:
        """Spaces in the header show that the file is laid out with them, so then they are no data."""
        saved = (cells for number, cells in _filled_rows(path, lines(), delimiter, False) if number == start)
        return rows(wanted, trims=next(saved, None) != header)

    notes = [f"the header is row {start}, and what is above it is left out"] if start > sample[0][0] else []
    return Table(path, "row", columns, rows, delimiter, notes, untrimmed)


def _spans_rows(cells: Sequence[str], width: int) -> bool:
    """Returns whether each line of a row is a row by itself. Many TSV files give a quote no meaning."""
    lines = "\t".join(cells).split("\n")
    return width > 1 and len(lines) > 1 and all(line.count("\t") == width - 1 for line in lines)


def _filled_rows(path: str, lines: Iterable[str], delimiter: str, trims: bool = True) -> Iterator[_Cells]:
    number = 0

    def checked(line: str) -> str:
        if not is_text(line):
            raise InputError(
                f"row {number + 1} of {path!r} is not UTF-8 text; save the file as UTF-8, "
                "which Excel calls 'CSV UTF-8'"
            )
        return line

    try:
        # Unless it is strict, a quote that is never closed takes the rest of the file into its cell.
        reader = csv.reader(map(checked, lines), delimiter=delimiter, skipinitialspace=trims, strict=True)
        for number, raw in enumerate(reader, 1):
            cells = list(map(str.strip, raw)) if trims else raw
            while cells and not cells[-1].strip():
                cells.pop()
            if cells:
                yield number, cells
    except csv.Error as error:
        raise InputError(
            f"row {number + 1} of {path!r} has a quote out of place ({shown(str(error))[1:-1]}); "
            "put the whole cell in quotes, and double each quote inside it"
        ) from None


def _delimiter(lines: Sequence[str], expected: Collection[str]) -> str:
    """Returns the delimiter that shows an expected column, or else splits the most rows into equal parts."""

    def merit(delimiter: str) -> tuple[bool, int, bool]:
        try:
            rows = [row for row in csv.reader(lines, delimiter=delimiter, skipinitialspace=True) if any(row)]
        except csv.Error:
            return False, 0, False
        has_expected = any(folded(cell[:200]) in expected for row in rows[:_SAMPLE_ROWS] for cell in row)
        if rows and len(rows[0]) == 1 and folded(rows[0][0]) in expected:  # a table of one column
            return True, 0, delimiter == ","
        widths = Counter(len(row) for row in rows if len(row) > 1)
        return has_expected, max(widths.values(), default=0), False

    return max(_DELIMITERS, key=merit)


def _header(path: str, sample: Sequence[_Cells], expected: Collection[str]) -> _Cells:
    """Returns the first row that is as wide as most are, or names an expected column. A title is narrower."""
    width = statistics.median_high(len(cells) for _, cells in sample)

    def is_header(cells: Sequence[str]) -> bool:
        filled = [folded(cell) for cell in cells if cell]
        return (len(filled) > 1 or width == 1) and any(name in expected for name in filled)

    number, cells = next(row for row in sample if len(row[1]) >= width or is_header(row[1]))
    if not is_header(cells):  # A title with a delimiter in it can be as wide as the table.
        sure = (row for row in sample if len(set(map(folded, row[1])) & set(expected)) >= min(2, width))
        number, cells = next(sure, (number, cells))
    if not is_header(cells) and 2 * sum(bool(_NUMBER.fullmatch(cell)) for cell in cells) >= len(cells):
        raise InputError(
            f"row {number} of {path!r} holds numbers, where a header should name the columns; "
            "add a header, or if this is one, give --label"
        )
    return number, cells
