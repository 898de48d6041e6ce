"""The GPU's memory and address spaces as a recording's actions leave them, with nothing run.

A recording may be signed and yet malformed, so every walk here is bounded.
"""

from collections.abc import Iterator
from typing import NamedTuple

from gpuspec import pagetables
from gpuspec.address_spaces import translation_mode
from gpuspec.faults import Fault
from gpuspec.pagetables import ADDRESS_MASK, ENTRY, LEVEL_SHIFTS, PAGE_SIZE, VALID, Leaf, TableFormat
from gpuspec.registers import (
    ADDRESS_SPACES,
    CONFIG_SPACE_MASK,
    HI,
    JOB_SLOTS,
    GpuCommand,
    Reg,
    SlotCommand,
    SlotReg,
    SpaceCommand,
    SpaceReg,
    slot_base,
    space_base,
)
from replayer.actions import Action, Write, WriteMemory
from replayer.page_table_rules import MAX_TABLES

MAX_PAGES = 1 << 16

_ZEROS = bytes(PAGE_SIZE)
_UPDATES = {space_base(number) + SpaceReg.COMMAND: number for number in range(ADDRESS_SPACES)}
_STARTS = {slot_base(number) + SlotReg.COMMAND_NEXT: number for number in range(JOB_SLOTS)}


class ImageTooLarge(Exception):
    """No recorder of ours makes so much."""


class SubmittedChain(NamedTuple):
    slot: int
    space: int
    head: int | None  # None if the driver computes it from a read


class PageTable(NamedTuple):
    physical: int
    level: int
    virtual: int  # the first address that it covers


class MappedRange(NamedTuple):
    virtual: int
    size: int
    physical: int
    permissions: str


class Space:
    def __init__(self, pages: dict[int, bytearray], form: TableFormat, root: int) -> None:
        self.form = form
        self.root = root
        self._pages = pages

    def extents(self, virtual: int, size: int) -> Iterator[tuple[int, int]]:
        """The physical address and size of each page's part. Raises Fault where nothing is mapped."""
        end = virtual + size
        while virtual < end:
            length = min(PAGE_SIZE - virtual % PAGE_SIZE, end - virtual)
            yield self.physical(virtual), length
            virtual += length

    def physical(self, virtual: int) -> int:
        leaf = self._leaf(virtual)
        return leaf.address + virtual % (1 << LEVEL_SHIFTS[leaf.level])

    def read(self, virtual: int, size: int) -> bytes:
        return b"".join(self._within_page(*extent) for extent in self.extents(virtual, size))

    def tables(self) -> list[PageTable]:
        """A page that serves as several tables is listed once."""
        tables, seen = [PageTable(self.root, 0, 0)], {self.root}
        for table in tables:
            for virtual, entry in self._entries(table):
                if (
                    pagetables.points_to_table(entry, table.level)
                    and (page := entry & ADDRESS_MASK) not in seen
                ):
                    seen.add(page)
                    tables.append(PageTable(page, table.level + 1, virtual))
            if len(tables) > MAX_TABLES:
                raise ImageTooLarge(f"it has more than {MAX_TABLES} page tables")
        return tables

    def ranges(self) -> list[MappedRange]:
        """Neighbours with the same permissions are merged if they are neighbours physically too."""
        merged: list[MappedRange] = []
        for each in sorted(self._leaves()):
            last = merged[-1] if merged else MappedRange(0, 0, 0, "")
            if each == (last.virtual + last.size, each.size, last.physical + last.size, last.permissions):
                merged[-1] = last._replace(size=last.size + each.size)
            else:
                merged.append(each)
        return merged

    def _leaves(self) -> Iterator[MappedRange]:
        for table in self.tables():
            for virtual, entry in self._entries(table):
                if pagetables.points_to_table(entry, table.level):
                    continue
                try:
                    leaf = self._leaf(virtual)
                except Fault:
                    continue
                permissions = "-r"[leaf.readable] + "-w"[leaf.writable] + "-x"[leaf.executable]
                yield MappedRange(virtual, 1 << LEVEL_SHIFTS[leaf.level], leaf.address, permissions)

    def _entries(self, table: PageTable) -> Iterator[tuple[int, int]]:
        for index, (entry,) in enumerate(ENTRY.iter_unpack(self._pages.get(table.physical, b""))):
            if entry & VALID:
                yield table.virtual + (index << LEVEL_SHIFTS[table.level]), entry

    def _leaf(self, virtual: int) -> Leaf:
        return pagetables.walk(self._entry, self.form, self.root, virtual)

    def _entry(self, address: int) -> int:
        return int.from_bytes(self._within_page(address, ENTRY.size), "little")

    def _within_page(self, address: int, size: int) -> bytes:
        offset = address % PAGE_SIZE
        return bytes(self._pages.get(address - offset, _ZEROS)[offset : offset + size])


class MemoryImage:
    def __init__(self) -> None:
        self.spaces: dict[int, Space] = {}  # those that have page tables now
        self._pages: dict[int, bytearray] = {}
        self._registers: dict[int, int | None] = {}

    def apply(self, action: Action) -> SubmittedChain | None:
        """Gives the chain of jobs that the action starts, if it starts one."""
        if isinstance(action, WriteMemory):
            self._store(action.address, action.data)
        elif isinstance(action, Write):
            register, value = action.register, action.value
            self._registers[register] = value & 0xFFFF_FFFF if isinstance(value, int) else None
            if register == Reg.GPU_COMMAND and value in (GpuCommand.SOFT_RESET, GpuCommand.HARD_RESET):
                self._registers.clear()
                self.spaces.clear()
            elif register in _UPDATES and value == SpaceCommand.UPDATE:
                self._latch(_UPDATES[register])
            elif register in _STARTS and value == SlotCommand.START:
                base = slot_base(_STARTS[register])
                config = self._registers.get(base + SlotReg.CONFIG_NEXT, 0)
                head = None if config is None else self._wide(base + SlotReg.HEAD_NEXT_LO)
                return SubmittedChain(_STARTS[register], (config or 0) & CONFIG_SPACE_MASK, head)
        return None

    def _store(self, address: int, data: bytes) -> None:
        for page in range(address - address % PAGE_SIZE, address + len(data), PAGE_SIZE):
            start = max(address, page)
            piece = data[start - address : page + PAGE_SIZE - address]
            if page not in self._pages:
                if len(self._pages) == MAX_PAGES:
                    raise ImageTooLarge(f"it writes to more than {MAX_PAGES} pages")
                self._pages[page] = bytearray(PAGE_SIZE)
            self._pages[page][start - page : start - page + len(piece)] = piece

    def _wide(self, register: int) -> int | None:
        low, high = self._registers.get(register, 0), self._registers.get(register + HI, 0)
        return None if low is None or high is None else low | high << 32

    def _latch(self, number: int) -> None:
        transtab = self._wide(space_base(number) + SpaceReg.TRANSTAB_LO) or 0
        transcfg = self._registers.get(space_base(number) + SpaceReg.TRANSCFG_LO) or 0
        mode = translation_mode(transcfg=transcfg, transtab=transtab)
        if isinstance(mode, TableFormat):
            self.spaces[number] = Space(self._pages, mode, transtab & ADDRESS_MASK)
        else:
            self.spaces.pop(number, None)
