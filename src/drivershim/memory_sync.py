"""Keeps the cloud's and the device's GPU memory in step: section 5 of the paper.

The CPU and the GPU own the memory in turns. What the CPU has written goes to the device before the
next register write; what the GPU has written comes back after its interrupt, or when it is read.
"""

from collections.abc import Iterator

from drivershim.item_stream import Stream
from drivershim.metastate import Allocation, Allocations
from drivershim.transcript import Transcript
from drivershim.trapped_memory import TrappedMemory
from gpushim.messages import Fetch, Ownership
from gpushim.modes import RecordingMode
from gpushim.page_deltas import Range, SentImage, merged, whole_pages
from gpuspec.pagetables import PAGE_SIZE
from replayer.actions import WriteMemory

READ_ORIGIN = "kernel:read_memory"

_WORD = 8


class StrayAccess(Exception):
    """The stack used memory in a way that a recording cannot reproduce."""


class SharedMemory:
    """The kernel's DMA memory."""

    def __init__(
        self, base: int, size: int, mode: RecordingMode, stream: Stream, transcript: Transcript
    ) -> None:
        self.base = base
        self.size = size
        self.backing = TrappedMemory(base, size)
        self.cpu_address = self.backing.cpu_address
        self.high_water = 0  # how far from the base anything has been allocated
        self._raw = not mode.metastate_only
        self._stream = stream
        self._transcript = transcript
        self._image = SentImage(base, size)
        self._allocations = Allocations()
        self._gpu_owns = False
        self._stale = False  # the GPU may have written what we have not fetched
        self._twins: dict[int, bytearray] = {}  # the host pages open to C code, without its changes
        self._written: list[Range] = []
        self._written_data: list[Range] = []  # not metastate, unless it is mapped executable before use

    def allocated(self, address: int, size: int, *, kernel_mapped: bool, write_combined: bool) -> None:
        self._allocations.add(Allocation(address, size, kernel_mapped, write_combined))
        self.high_water = max(self.high_water, address + size - self.base)

    def freed(self, address: int, size: int) -> None:
        self.sync()
        self._written_data = [each for each in self._written_data if not 0 <= each[0] - address < size]
        self._allocations.remove(address)

    def read(self, address: int, size: int) -> bytes:
        self._before_reading(address)
        return self.backing.read(address, size)

    def write(self, address: int, data: bytes | memoryview) -> None:
        self._require_ownership(address)
        self.backing.write(address, data)
        self._note_written(address, len(data))

    def zero(self, address: int, size: int) -> None:
        self._require_ownership(address)
        self.backing.zero(address, size)
        self._note_written(address, size)

    def trapped(self, offset: int, *_: int) -> None:
        """C code has touched a host page for the first time since the last sync."""
        self._before_reading(self.base + offset)
        start, size = self.backing.host_page(self.base + offset)
        # The other GPU pages in it will not trap any more, so those that C code can reach must be fresh.
        for page in range(start, start + size, PAGE_SIZE):
            allocation = self._allocations.holding(page)
            if allocation and allocation.kernel_mapped:
                self._before_reading(page)
        self._twins[start] = bytearray(self.backing.read(start, size))
        self.backing.set_trapping(start, False)

    def give_to_device(self) -> None:
        self.sync()
        for address, size in self._written_data:
            if self.backing.holds_data(address, size):
                raise StrayAccess(f"the stack put program data at {address:#x}; a dry run must use zeros")
        self._written_data.clear()
        self._gpu_owns = self._stale = True
        self._stream.add(Ownership(gpu=True))

    def give_to_cpu(self) -> None:
        self._gpu_owns = False
        self._stream.add(Ownership(gpu=False))

    def sync(self) -> None:
        if not (self._written or self._twins):
            return
        written = [*self._written, *self._close_pages()]
        self._written.clear()
        metastate: list[Range] = []
        data: list[Range] = []
        for each in (*self._written_data, *written):
            allocation = self._allocations.holding(each[0])
            (metastate if allocation and allocation.is_metastate else data).append(each)
        self._written_data = data

        metastate = merged(metastate)
        for address, size in metastate:
            self._transcript.add(WriteMemory(address, self.backing.read(address, size)))
        ranges = whole_pages(written) if self._raw else metastate
        for pages in self._image.pack(ranges, self.backing.read, raw=self._raw, to_device=True):
            self._stream.add(pages)

    def wait_for_write_backs(self, origin: str) -> None:
        if not self._stale:
            return
        self.sync()  # or the answer would undo our own later writes
        ranges = ((self.base, self.size),) if self._raw else self._allocations.write_back_ranges()
        position = self._stream.position
        self._stream.add(Fetch(ranges, self._raw))
        self._stream.commit_and_wait(origin)
        for pages in self._stream.log.write_backs.pop(position, ()):
            for address, data in self._image.unpack(pages, to_device=False):
                self.backing.write(address, data)
        self._stale = self._gpu_owns

    def _note_written(self, address: int, size: int) -> None:
        """The twins take the write too. Otherwise it would pass for C code's, or hide one of those."""
        self._written.append((address, size))
        for start, twin in self._twins.items():
            first, end = max(address, start), min(address + size, start + len(twin))
            if first < end:
                twin[first - start : end - start] = self.backing.read(first, end - first)

    def _require_ownership(self, address: int) -> None:
        if self._gpu_owns:
            raise StrayAccess(f"the CPU accessed {address:#x} while the GPU owned the memory")

    def _before_reading(self, address: int) -> None:
        self._require_ownership(address)
        allocation = self._allocations.holding(address)
        if allocation and allocation.takes_write_backs:
            self.wait_for_write_backs(READ_ORIGIN)

    def _close_pages(self) -> Iterator[Range]:
        """Yields what C code has changed."""
        twins, self._twins = self._twins, {}
        for start, twin in twins.items():
            self.backing.set_trapping(start, True)
            for offset in range(0, len(twin), PAGE_SIZE):
                yield from self._changes(start + offset, twin[offset : offset + PAGE_SIZE])

    def _changes(self, page: int, before: bytearray) -> Iterator[Range]:
        """Yields how one GPU page has changed, and learns from that if it is a page table."""
        now = self.backing.read(page, PAGE_SIZE)
        if now == before:
            return
        words = zip(memoryview(before).cast("Q"), memoryview(now).cast("Q"), strict=True)
        changes = merged((_WORD * index, _WORD) for index, (old, new) in enumerate(words) if old != new)
        allocation = self._allocations.holding(page)
        for offset, size in changes:
            if allocation and allocation.kernel_mapped:
                self._allocations.note_page_table_entries(now[offset : offset + size])
            yield page + offset, size
