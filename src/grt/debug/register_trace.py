"""Reads a trace of a real GPU's register accesses, for `grt check-trace`.

A trace is a CSV file whose columns are nanoseconds, R or W, the register's offset, and the value.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

from gpuspec.registers import WINDOW_SIZE
from grt.errors import InputError
from grt_trust.os.text import encoding_of

MAX_TRACE_SIZE = 16 << 20  # about 600,000 accesses

_EXAMPLE = "write each line like 500,W,0x00000030,00000001"
_COLUMNS = 4
_SEPARATOR = re.compile(r"[,;\t]")
_TIME = re.compile(r"[0-9]{1,20}(\.[0-9]{0,20})?(e\+?[0-9]{1,2})?")
_HEX = re.compile(r"(0x)?[0-9a-f]{1,16}")
_WRITES = {"r": False, "read": False, "w": True, "write": True}
_CHARACTERS_SHOWN = 24  # of a bad cell, in an error


class TracedAccess(NamedTuple):
    """One register access, and the line of the trace that it is on."""

    line: int
    is_write: bool
    register: int
    value: int


def parse_trace(data: bytes) -> list[TracedAccess]:
    """Returns a trace's accesses. The first row may be a header; any other bad row raises `InputError`."""
    accesses: list[TracedAccess] = []
    may_be_header = True
    for line, cells in _rows(data):
        try:
            accesses.append(TracedAccess(line, *_parse_access(cells)))
        except ValueError as error:
            # A row with any mark of an access is a damaged access, and must not vanish as a header.
            if not may_be_header or any(cell in ("r", "w") or cell[:1].isdigit() for cell in cells):
                raise InputError(f"line {line}: {error}; {_EXAMPLE}") from None
        may_be_header = False
    if not accesses:
        raise InputError(f"it holds no register access; {_EXAMPLE}")
    return accesses


def _rows(data: bytes) -> Iterator[tuple[int, list[str]]]:
    """Yields the number and the cells, in lower case, of each line that is not empty."""
    text = data.decode(encoding_of(data), errors="replace")
    for number, line in enumerate(re.split(r"\r*\n|\r", text.lower()), 1):
        parts = _SEPARATOR.split(line) if "," not in line else line.split(",")
        cells = [cell.strip().strip('"').strip() for cell in parts]
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            yield number, cells


def _parse_access(cells: list[str]) -> tuple[bool, int, int]:
    """Returns whether a row is a write, its register and its value. Raises ValueError for a bad row."""
    if len(cells) != _COLUMNS:
        raise ValueError(f"there must be {_COLUMNS} columns, not {len(cells)}")
    time, kind, offset, value = cells
    if not _TIME.fullmatch(time):
        raise ValueError(f"the time {time[:_CHARACTERS_SHOWN]!a} is not a count of nanoseconds")
    if kind not in _WRITES:
        raise ValueError(f"{kind[:_CHARACTERS_SHOWN]!a} is neither R nor W")
    register = _parse_hex("offset", offset)
    word = _parse_hex("value", value)
    if register % 4 or register >= WINDOW_SIZE:
        raise ValueError(f"no register has the offset {register:#x}")
    if word >> 32:
        raise ValueError(f"the value {word:#x} has more than 32 bits")
    return _WRITES[kind], register, word


def _parse_hex(noun: str, text: str) -> int:
    if not _HEX.fullmatch(text):
        raise ValueError(f"the {noun} {text[:_CHARACTERS_SHOWN]!a} is not a hexadecimal number")
    return int(text, 16)
