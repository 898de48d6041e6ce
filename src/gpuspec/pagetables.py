"""Defines the GPU's page tables, and translates a virtual address through them.

There are two formats: Mali's legacy one, and AArch64. Both have four levels of 512 entries, numbered from 0
at the root. A *leaf* is an entry that maps memory: 4 KiB, 2 MiB or 1 GiB, by its level. The simulator's MMU,
the verifier, the driver shim and the debugging tools all read entries through this module.
"""

import struct
from collections.abc import Callable
from enum import Enum
from typing import NamedTuple

from gpuspec.faults import ExceptionCode, Fault

PAGE_SIZE = 0x1000
ENTRY = struct.Struct("<Q")
LEVEL_SHIFTS = (39, 30, 21, 12)
VIRTUAL_BITS = 48
ADDRESS_MASK = 0xFF_FFFF_F000
VALID = 1 << 0
ACCESS_FLAG = 1 << 10
EXECUTE_NEVER = 1 << 54

_LAST_LEVEL = len(LEVEL_SHIFTS) - 1
_TYPE_MASK = 3
_BLOCK = 1
_TABLE = 3
_READABLE = 1 << 6
_WRITE_PERMISSION = 1 << 7  # set to allow writes in the legacy format, and to forbid them in AArch64


class TableFormat(Enum):
    """The layout of the permission bits in a page-table entry."""

    LEGACY = "legacy"
    AARCH64 = "aarch64"


class Leaf(NamedTuple):
    """A decoded entry that maps memory. `address` is the physical start of all that it maps."""

    address: int
    level: int
    readable: bool
    writable: bool
    executable: bool


def points_to_table(entry: int, level: int) -> bool:
    """Returns whether an entry of a table at `level` leads to another table, and not to memory."""
    return (entry & _TYPE_MASK) == _TABLE and level < _LAST_LEVEL


def grants_access(entry: int) -> bool:
    """Returns whether an entry is valid and readable, for a caller that knows neither level nor format.

    In both formats, drivers set the read permission only in entries that map memory.
    """
    return bool(entry & VALID and entry & _READABLE)


def may_allow_writes(entry: int, form: TableFormat) -> bool:
    """Returns whether a leaf's write-permission bit allows writes. Its other bits may still forbid them."""
    is_set = bool(entry & _WRITE_PERMISSION)
    return is_set if form is TableFormat.LEGACY else not is_set


def walk(read_entry: Callable[[int], int | None], form: TableFormat, root: int, virtual: int) -> Leaf:
    """Returns the leaf that maps `virtual`, or raises the `Fault` that the MMU would report.

    `read_entry` returns the entry at a physical address, or None if that address is outside memory.
    """
    if virtual >> VIRTUAL_BITS:
        raise Fault(ExceptionCode.INPUT_ADDRESS_SIZE, virtual)
    table = root
    for level, shift in enumerate(LEVEL_SHIFTS):
        entry = read_entry(table + ENTRY.size * ((virtual >> shift) & 511))
        if entry is None:
            raise Fault(ExceptionCode.WALK_BUS_FAULT + level, virtual)
        if points_to_table(entry, level):
            table = entry & ADDRESS_MASK
            continue
        # Only AArch64 marks a page like a table; the legacy format marks every leaf as a block.
        leaf_kind = _TABLE if form is TableFormat.AARCH64 and level == _LAST_LEVEL else _BLOCK
        if (entry & _TYPE_MASK) != leaf_kind or level == 0:
            break
        readable = bool(entry & _READABLE)
        writable = may_allow_writes(entry, form)
        if form is TableFormat.AARCH64:
            if not entry & ACCESS_FLAG:
                raise Fault(ExceptionCode.ACCESS_FLAG_FAULT + level, virtual)
            writable = writable and readable  # this format has no write-only memory
        address = ((entry & ADDRESS_MASK) >> shift) << shift
        return Leaf(address, level, readable, writable, readable and not entry & EXECUTE_NEVER)
    raise Fault(ExceptionCode.TRANSLATION_FAULT + level, virtual)
