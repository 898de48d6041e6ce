"""Reconstructs the GPU's memory and address spaces from a recording's actions, without running anything.

`grt.debug.memory_contents` reads jobs and page tables from this image. A recording may be signed and yet
malformed, so every walk here is bounded.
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
    """The recording holds more pages, tables or jobs than any that grt's recorder makes."""


class SubmittedChain(NamedTuple):
    """A job chain that an action starts: its job slot, its address space and its first descriptor."""

    slot: int
    space: int
    first_job: int | None  # a virtual address, or None if the driver computes it from a read


class PageTable(NamedTuple):
    """A page that serves as a page table."""

    physical: int
    level: int
    virtual: int  # the first address that it covers


class MappedRange(NamedTuple):
    """A range of virtual addresses that maps contiguous memory, with permissions such as "rw-"."""

    virtual: int
    size: int
    physical: int
    permissions: str


class Space:
    """An address space of the image, which translates through the page tables at `root`."""

    def __init__(self, pages: dict[int, bytearray], form: TableFormat, root: int) -> None:
        self.form = form
        self.root = root
        self._pages = pages

    def extents(self, virtual: int, size: int) -> Iterator[tuple[int, int]]:
        """Yields the physical (address, size) of each page's part of a range. Raises `Fault` at a gap."""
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
        """Returns the page tables that the root leads to. A page that serves as several is listed once."""
        tables = [PageTable(self.root, 0, 0)]
        seen = {self.root}
        for table in tables:  # the list grows as it is walked
            for virtual, entry in self._entries(table):
                page = entry & ADDRESS_MASK
                if pagetables.points_to_table(entry, table.level) and page not in seen:
                    seen.add(page)
                    tables.append(PageTable(page, table.level + 1, virtual))
            if len(tables) > MAX_TABLES:
                raise ImageTooLarge(f"it has more than {MAX_TABLES} page tables")
        return tables

    def ranges(self) -> list[MappedRange]:
        """Returns what is mapped. Neighbours merge if they have equal permissions and adjoin physically."""
        merged: list[MappedRange] = []
        for leaf in sorted(self._leaves()):
            if merged and _continues(merged[-1], leaf):
                merged[-1] = merged[-1]._replace(size=merged[-1].size + leaf.size)
            else:
                merged.append(leaf)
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
                yield MappedRange(virtual, 1 << LEVEL_SHIFTS[leaf.level], leaf.address, _permissions(leaf))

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
    """The GPU's memory and MMU settings after the actions that have been applied so far."""

    def __init__(self) -> None:
        self.spaces: dict[int, Space] = {}  # those that have page tables now
        self._pages: dict[int, bytearray] = {}
        self._registers: dict[int, int | None] = {}  # None for a value that is computed from a read

    def apply(self, action: Action) -> SubmittedChain | None:
        """Applies one action, and returns the job chain that it starts, if it starts one."""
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
                first_job = None if config is None else self._wide(base + SlotReg.HEAD_NEXT_LO)
                return SubmittedChain(_STARTS[register], (config or 0) & CONFIG_SPACE_MASK, first_job)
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
        """Returns the 64-bit value of a pair of registers, or None if it is computed from a read."""
        low, high = self._registers.get(register, 0), self._registers.get(register + HI, 0)
        return None if low is None or high is None else low | (high << 32)

    def _latch(self, number: int) -> None:
        """Puts an address space's settings into effect, as its `UPDATE` command does."""
        transtab = self._wide(space_base(number) + SpaceReg.TRANSTAB_LO) or 0
        transcfg = self._registers.get(space_base(number) + SpaceReg.TRANSCFG_LO) or 0
        mode = translation_mode(transcfg=transcfg, transtab=transtab)
        if isinstance(mode, TableFormat):
            self.spaces[number] = Space(self._pages, mode, transtab & ADDRESS_MASK)
        else:
            self.spaces.pop(number, None)


def _continues(first: MappedRange, second: MappedRange) -> bool:
    return (
        second.virtual == first.virtual + first.size
        and second.physical == first.physical + first.size
        and second.permissions == first.permissions
    )


def _permissions(leaf: Leaf) -> str:
    flags = {"r": leaf.readable, "w": leaf.writable, "x": leaf.executable}
    return "".join(letter if allowed else "-" for letter, allowed in flags.items())
