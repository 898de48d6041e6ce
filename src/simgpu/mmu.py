"""Simulates one address space of the GPU's MMU, through which a job reaches memory.

The driver points it at page tables and sends it commands through its registers. As on real hardware, its TLB
keeps every translation that it has seen until the driver flushes it, so a driver that forgets a flush fails.
"""

from collections.abc import Callable
from functools import partial

from gpuspec import pagetables
from gpuspec.address_spaces import NoTables, translation_mode
from gpuspec.faults import LEVEL_MASK, AccessType, ExceptionCode, Fault
from gpuspec.pagetables import ADDRESS_MASK, LEVEL_SHIFTS, Leaf, TableFormat
from gpuspec.registers import HI, SpaceCommand, SpaceReg, space_base
from gpuspec.skus import Sku
from simgpu.chain_cache import ChainCache
from simgpu.clock import VirtualClock
from simgpu.memory import PhysicalMemory
from simgpu.register_file import Interrupts, RegisterFile

Extents = list[tuple[int, int]]  # physical ranges, as (address, size)

_FLUSH_US = 3.0
_SMALLEST_LOCK_BITS = 15


class PageFault(Fault):
    """A fault that only stalls the job, unlike the others: the driver may map the page and flush."""


class AddressSpace:
    """One address space: its registers, its TLB, and the jobs that are stalled on its page faults."""

    def __init__(
        self,
        number: int,
        sku: Sku,
        registers: RegisterFile,
        clock: VirtualClock,
        interrupts: Interrupts,
        memory: PhysicalMemory,
        cache: ChainCache,
    ) -> None:
        self.memory = memory
        self.cache = cache
        self.stalled: list[Callable[[], None]] = []  # jobs to try again once the mappings change
        self._number = number
        self._base = space_base(number)
        self._registers = registers
        self._clock = clock
        self._interrupts = interrupts
        self._format: TableFormat | None = None
        self._identity = False
        self._root = 0
        self._locked = range(0)
        self._tlb: dict[tuple[int, int], Leaf] = {}  # by level and virtual page number at that level
        self._ranges: dict[tuple[int, int, AccessType], Extents] = {}
        settings = [SpaceReg.TRANSTAB_LO, SpaceReg.MEMATTR_LO, SpaceReg.LOCKADDR_LO]
        if sku.has_aarch64_tables:
            settings.append(SpaceReg.TRANSCFG_LO)
        registers.make_writable(*(self._base + low + half for low in settings for half in (0, HI)))
        registers.on_write[self._base + SpaceReg.COMMAND] = self._run_command

    def translate(self, virtual: int, size: int, access: AccessType) -> Extents:
        """Returns the physical ranges behind a virtual one. Raises `Fault` if the access is not allowed."""
        if self._identity:
            return [(virtual, size)]
        if (extents := self._ranges.get((virtual, size, access))) is None:
            extents = self._ranges[virtual, size, access] = self._translate_pages(virtual, size, access)
        return extents

    def read(self, virtual: int, size: int, access: AccessType = AccessType.READ) -> bytes:
        return b"".join(self.memory.gpu_view(*extent) for extent in self.translate(virtual, size, access))

    def write(self, virtual: int, data: bytes | bytearray) -> None:
        done = 0
        for address, size in self.translate(virtual, len(data), AccessType.WRITE):
            self.memory.gpu_view(address, size, writing=True)[:] = data[done : done + size]
            done += size

    def _translate_pages(self, virtual: int, size: int, access: AccessType) -> Extents:
        extents: Extents = []
        end = virtual + size
        while virtual < end:
            leaf = self._find_leaf(virtual, access)
            span = 1 << LEVEL_SHIFTS[leaf.level]
            offset = virtual % span
            address = leaf.address + offset
            length = min(span - offset, end - virtual)
            if extents and sum(extents[-1]) == address:
                extents[-1] = (extents[-1][0], extents[-1][1] + length)
            else:
                extents.append((address, length))
            virtual += length
        return extents

    def _find_leaf(self, virtual: int, access: AccessType) -> Leaf:
        if self._format is None:
            raise Fault(ExceptionCode.BUS_FAULT, virtual)
        for level in (3, 2, 1):
            if leaf := self._tlb.get((level, virtual >> LEVEL_SHIFTS[level])):
                break
        else:
            try:
                leaf = pagetables.walk(self._read_entry, self._format, self._root, virtual)
            except Fault as fault:
                if fault.code < ExceptionCode.TRANSLATION_FAULT:
                    raise
                raise self._signal_fault(fault.code, virtual, access) from None
            self._tlb[leaf.level, virtual >> LEVEL_SHIFTS[leaf.level]] = leaf
        allowed = {
            AccessType.READ: leaf.readable,
            AccessType.WRITE: leaf.writable,
            AccessType.EXECUTE: leaf.executable,
        }
        if not allowed[access]:
            raise self._signal_fault(ExceptionCode.PERMISSION_FAULT + leaf.level, virtual, access)
        return leaf

    def _read_entry(self, address: int) -> int | None:
        if not self.memory.holds(address, 8):
            return None
        return int.from_bytes(self.memory.gpu_view(address, 8), "little")

    def _signal_fault(self, code: int, virtual: int, access: AccessType) -> PageFault:
        """Sets the fault registers, raises the MMU's interrupt, and returns the exception for the job."""
        self._registers[self._base + SpaceReg.FAULTSTATUS] = code | (access << 8)
        self._registers.set_wide(self._base + SpaceReg.FAULTADDRESS_LO, virtual)
        bus_error = (code & ~LEVEL_MASK) == ExceptionCode.WALK_BUS_FAULT
        self._interrupts.signal(1 << (self._number + (16 if bus_error else 0)))
        return PageFault(code, virtual)

    def _run_command(self, command: int) -> None:
        if self._registers[self._base + SpaceReg.STATUS]:
            return  # the command is lost: the driver must wait for the last command to end
        if command == SpaceCommand.UPDATE:
            self._latch_tables()
            self._invalidate(range(1 << 64))
        elif command == SpaceCommand.LOCK:
            region = self._registers.get_wide(self._base + SpaceReg.LOCKADDR_LO)
            bits = max((region & 0x3F) + 1, _SMALLEST_LOCK_BITS)
            start = (region >> bits) << bits
            self._locked = range(start, start + (1 << bits))
            if self._clock.happens(0.1):
                self._stay_busy(1.0, range(0))
        elif command == SpaceCommand.UNLOCK:
            self._locked = range(0)
        elif command in (SpaceCommand.FLUSH_PT, SpaceCommand.FLUSH_MEM):
            self._stay_busy(_FLUSH_US, self._locked)
            self._locked = range(0)

    def _stay_busy(self, microseconds: float, flushed: range) -> None:
        """Reads as busy for about this long, and then drops the translations of the `flushed` addresses."""
        self._registers[self._base + SpaceReg.STATUS] = 1
        self._clock.after(self._clock.jittered(microseconds, 1.5), partial(self._finish_command, flushed))

    def _finish_command(self, flushed: range) -> None:
        self._registers[self._base + SpaceReg.STATUS] = 0
        if flushed:
            self._invalidate(flushed)

    def _latch_tables(self) -> None:
        """Puts the mode and the root table that the driver has written into effect."""
        transtab = self._registers.get_wide(self._base + SpaceReg.TRANSTAB_LO)
        transcfg = self._registers[self._base + SpaceReg.TRANSCFG_LO]
        mode = translation_mode(transcfg=transcfg, transtab=transtab)
        self._root = transtab & ADDRESS_MASK
        self._identity = mode is NoTables.IDENTITY
        self._format = mode if isinstance(mode, TableFormat) else None

    def _invalidate(self, region: range) -> None:
        """Drops the cached translations that overlap `region`, and retries the stalled jobs."""
        for level, number in list(self._tlb):
            shift = LEVEL_SHIFTS[level]
            if (number << shift) < region.stop and ((number + 1) << shift) > region.start:
                del self._tlb[level, number]
        self._ranges.clear()
        self.cache.invalidate()
        stalled, self.stalled = self.stalled, []
        for retry in stalled:
            retry()
