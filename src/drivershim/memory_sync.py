"""Keeps the recorder's copy of the GPU's memory in step with the device's.

This is section 5 of "Safe and Practical GPU Computation in TrustZone". The CPU and the GPU own the memory in
turns. What the CPU has written goes to the device before the next register write. What the GPU has written,
its *write-backs*, comes back after its interrupt, or when it is read. In every mode but `naive`, only
*metastate* is transferred: page tables, job descriptors and shaders.

Python code writes through `SharedMemory.write`. The C driver writes through pointers, so its first touch of
each page is trapped, and the page is later compared with a snapshot.
"""

from collections.abc import Iterator

from drivershim.item_stream import ItemStream
from drivershim.metastate import Allocation, Allocations
from drivershim.transcript import Transcript
from drivershim.trapped_memory import TrappedMemory
from gpushim.messages import Fetch, Ownership
from gpushim.modes import RecordingMode
from gpushim.page_deltas import Range, SentImage, merged, whole_pages
from gpuspec.pagetables import PAGE_SIZE
from replayer.actions import WriteMemory

READ_ORIGIN = "kernel:read_memory"

_WORD_SIZE = 8


class StrayAccess(Exception):
    """The stack used memory in a way that a recording cannot reproduce."""


class SharedMemory:
    """The DMA memory that the stack's kernel uses while recording. It tracks every write."""

    def __init__(
        self, base: int, size: int, mode: RecordingMode, stream: ItemStream, transcript: Transcript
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
        # For each host page that C code can now touch without a trap: its contents without C's changes.
        self._snapshots: dict[int, bytearray] = {}
        self._written: list[Range] = []
        self._written_data: list[Range] = []  # program data, unless it is mapped executable before use

    def allocated(self, address: int, size: int, *, kernel_mapped: bool, write_combined: bool) -> None:
        self._allocations.add(Allocation(address, size, kernel_mapped, write_combined))
        self.high_water = max(self.high_water, address + size - self.base)

    def freed(self, address: int, size: int) -> None:
        self.sync()
        self._written_data = [
            (start, length) for start, length in self._written_data if not address <= start < address + size
        ]
        self._allocations.remove(address)

    def read(self, address: int, size: int) -> bytes:
        self._before_reading(address)
        return self.backing.read(address, size)

    def write(self, address: int, data: bytes | memoryview) -> None:
        self._require_ownership(address)
        self.backing.write(address, data)
        self._mark_written(address, len(data))

    def zero(self, address: int, size: int) -> None:
        self._require_ownership(address)
        self.backing.zero(address, size)
        self._mark_written(address, size)

    def trapped(self, offset: int, *_: int) -> None:
        """Takes a snapshot of a host page that C code touches for the first time since the last sync.

        The page then stops trapping until the next sync. `trap.c` makes this call.
        """
        self._before_reading(self.base + offset)
        start, size = self.backing.host_page(self.base + offset)
        # The other GPU pages in it will not trap any more, so those that C code can reach must be fresh.
        for page in range(start, start + size, PAGE_SIZE):
            allocation = self._allocations.holding(page)
            if allocation and allocation.kernel_mapped:
                self._before_reading(page)
        self._snapshots[start] = bytearray(self.backing.read(start, size))
        self.backing.set_trapping(start, False)

    def give_to_device(self) -> None:
        """Syncs, and makes the GPU the memory's owner.

        Raises `StrayAccess` if the stack has written program data other than zeros, which a recording would
        lose.
        """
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
        """Sends what the CPU has written since the last sync, and adds its metastate to the transcript."""
        if not (self._written or self._snapshots):
            return
        written = [*self._written, *self._close_pages()]
        self._written.clear()
        metastate: list[Range] = []
        data: list[Range] = []
        for address, size in (*self._written_data, *written):
            allocation = self._allocations.holding(address)
            if allocation and allocation.is_metastate:
                metastate.append((address, size))
            else:
                data.append((address, size))
        self._written_data = data

        metastate = merged(metastate)
        for address, size in metastate:
            self._transcript.add(WriteMemory(address, self.backing.read(address, size)))
        ranges = whole_pages(written) if self._raw else metastate
        for pages in self._image.pack(ranges, self.backing.read, raw=self._raw, to_device=True):
            self._stream.add(pages)

    def wait_for_write_backs(self, origin: str) -> None:
        """Fetches what the GPU may have written since the last fetch. That costs a round trip."""
        if not self._stale:
            return
        self.sync()  # otherwise the answer would undo our own later writes
        ranges = ((self.base, self.size),) if self._raw else self._allocations.write_back_ranges()
        position = self._stream.position
        self._stream.add(Fetch(ranges, self._raw))
        self._stream.commit_and_wait(origin)
        for pages in self._stream.log.write_backs.pop(position, ()):
            for address, data in self._image.unpack(pages, to_device=False):
                self.backing.write(address, data)
        self._stale = self._gpu_owns

    def _mark_written(self, address: int, size: int) -> None:
        """Remembers a write by Python code for the next sync.

        The snapshots take the write too. Otherwise it would pass for a write by C code, or hide one.
        """
        self._written.append((address, size))
        for start, snapshot in self._snapshots.items():
            first = max(address, start)
            end = min(address + size, start + len(snapshot))
            if first < end:
                snapshot[first - start : end - start] = self.backing.read(first, end - first)

    def _require_ownership(self, address: int) -> None:
        if self._gpu_owns:
            raise StrayAccess(f"the CPU accessed {address:#x} while the GPU owned the memory")

    def _before_reading(self, address: int) -> None:
        self._require_ownership(address)
        allocation = self._allocations.holding(address)
        if allocation and allocation.takes_write_backs:
            self.wait_for_write_backs(READ_ORIGIN)

    def _close_pages(self) -> Iterator[Range]:
        """Makes the touched host pages trap again, and yields the ranges that C code has changed in them."""
        snapshots, self._snapshots = self._snapshots, {}
        for start, snapshot in snapshots.items():
            self.backing.set_trapping(start, True)
            for offset in range(0, len(snapshot), PAGE_SIZE):
                yield from self._changes(start + offset, snapshot[offset : offset + PAGE_SIZE])

    def _changes(self, page: int, before: bytearray) -> Iterator[Range]:
        """Yields the changed ranges of one GPU page.

        If it may be a page table, its new entries are examined.
        """
        now = self.backing.read(page, PAGE_SIZE)
        if now == before:
            return
        words = zip(memoryview(before).cast("Q"), memoryview(now).cast("Q"), strict=True)
        changes = merged(
            (_WORD_SIZE * index, _WORD_SIZE) for index, (old, new) in enumerate(words) if old != new
        )
        allocation = self._allocations.holding(page)
        for offset, size in changes:
            if allocation and allocation.kernel_mapped:
                self._allocations.learn_from_page_table(now[offset : offset + size])
            yield page + offset, size
