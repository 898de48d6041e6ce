"""Both page-table formats: four levels of 512 entries, with leaves of 4 KiB, 2 MiB or 1 GiB."""

from collections.abc import Callable
from enum import Enum
from typing import NamedTuple

from gpuspec.faults import ExceptionCode, Fault

PAGE_SIZE = 0x1000
LEVEL_SHIFTS = (39, 30, 21, 12)
VIRTUAL_BITS = 48
ADDRESS_MASK = 0xFF_FFFF_F000
VALID = 1 << 0
ACCESS_FLAG = 1 << 10
EXECUTE_NEVER = 1 << 54

_TYPE_MASK, _BLOCK, _TABLE = 3, 1, 3
_LEGACY_READABLE, _LEGACY_WRITABLE = 1 << 6, 1 << 7
_AARCH64_ACCESSIBLE, _AARCH64_READ_ONLY = 1 << 6, 1 << 7


class TableFormat(Enum):
    LEGACY = "legacy"
    AARCH64 = "aarch64"


class Leaf(NamedTuple):
    address: int
    level: int
    readable: bool
    writable: bool
    executable: bool


def walk(read_entry: Callable[[int], int | None], form: TableFormat, root: int, virtual: int) -> Leaf:
    """Finds the leaf that maps `virtual`. `read_entry` gives None for an address outside memory."""
    if virtual >> VIRTUAL_BITS:
        raise Fault(ExceptionCode.INPUT_ADDRESS_SIZE, virtual)
    table = root
    for level, shift in enumerate(LEVEL_SHIFTS):
        entry = read_entry(table + 8 * ((virtual >> shift) & 511))
        if entry is None:
            raise Fault(ExceptionCode.WALK_BUS_FAULT + level, virtual)
        kind = entry & _TYPE_MASK
        if kind == _TABLE and level < 3:
            table = entry & ADDRESS_MASK
            continue
        # Only AArch64 marks a page like a table; the legacy format marks every leaf as a block.
        leaf_kind = _TABLE if form is TableFormat.AARCH64 and level == 3 else _BLOCK
        if kind != leaf_kind or level == 0:
            break
        if form is TableFormat.LEGACY:
            readable, writable = bool(entry & _LEGACY_READABLE), bool(entry & _LEGACY_WRITABLE)
        elif entry & ACCESS_FLAG:
            readable = bool(entry & _AARCH64_ACCESSIBLE)
            writable = readable and not entry & _AARCH64_READ_ONLY
        else:
            raise Fault(ExceptionCode.ACCESS_FLAG_FAULT + level, virtual)
        address = (entry & ADDRESS_MASK) >> shift << shift
        return Leaf(address, level, readable, writable, readable and not entry & EXECUTE_NEVER)
    raise Fault(ExceptionCode.TRANSLATION_FAULT + level, virtual)
