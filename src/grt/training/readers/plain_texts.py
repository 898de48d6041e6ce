"""Reads a .txt file as a language model's texts: its paragraphs, or if it has only one, its lines."""

import itertools
import re
from collections.abc import Iterator, Sequence

from grt.errors import InputError
from grt.language.chat_template import MAX_CHARACTERS
from grt.training.readers.rows import Row, Table, folded, text_lines, valid_lines
from grt.training.readers.texts import USUAL_TEXTS

_COLUMN = "text"
_DELIMITER = re.compile("[\t;,|]")


def has_header(path: str) -> bool:
    """Returns whether the first line names a table's columns, of which one holds texts."""
    first = next(filter(str.strip, text_lines(path)), "")
    cells = [cell.strip('"') for cell in _DELIMITER.split(first.strip())]
    is_prose = "\t" not in first.strip() and any(" " in cell for cell in cells)
    return not is_prose and any(folded(cell) in USUAL_TEXTS for cell in cells)


def plain_text_table(path: str) -> Table:
    """Returns a table with a row for each text, which has the number of its first line."""
    paragraphs = len(list(itertools.islice(_paragraphs(path), 2)))
    if not paragraphs:
        raise InputError(f"{path!r} is empty; give a file with at least one text")

    def rows(_: Sequence[str]) -> Iterator[tuple[int, Row]]:
        for lines in _paragraphs(path):
            for number, text in lines if paragraphs == 1 else [_joined(path, lines)]:
                yield number, {_COLUMN: text.rstrip()}

    note = "each line is a text" if paragraphs == 1 else "empty lines part its texts"
    return Table(path, "line", [_COLUMN], rows, notes=[note])


def _paragraphs(path: str) -> Iterator[Iterator[tuple[int, str]]]:
    """Yields the numbered lines of each run that has no empty one."""
    runs = itertools.groupby(valid_lines(path), key=lambda numbered: bool(numbered[1].strip()))
    return (lines for is_filled, lines in runs if is_filled)


def _joined(path: str, lines: Iterator[tuple[int, str]]) -> tuple[int, str]:
    first, text = next(lines)
    for _, line in lines:
        text += line
        if len(text) > MAX_CHARACTERS:
            raise InputError(
                f"the text from line {first} of {path!r} is above {MAX_CHARACTERS:,} characters; "
                "split it with empty lines"
            )
    return first, text
