"""The device's half of the tunnel, which runs in the TEE while a model is recorded.

The recorder sends batches of items: register accesses, pages of memory, and the values that it has predicted
for earlier reads. The shim checks each item against the safety rules and performs it on the GPU. It replies
only when the recorder waits for values, or when a prediction was wrong. A wrong prediction starts a new
epoch, and the batches of the old one that are still on their way are dropped.
"""

import itertools
import time
from collections.abc import Iterable, Iterator

from gpushim.messages import (
    Batch,
    Commit,
    Fetch,
    Item,
    Ownership,
    Pages,
    ProtocolError,
    Report,
    WriteBack,
)
from gpushim.page_deltas import Range, SentImage, merged, whole_pages, wire_size
from gpushim.recording_stats import RecordingStats
from gpuspec.hardware import Gpu, Registers, TrackedMemory
from gpuspec.skus import Sku
from grt_trust.errors import Refused
from replayer.actions import Expect, Poll
from replayer.expressions import evaluate
from replayer.interpreter import Interpreter
from replayer.safety_rules import MAX_SLOTS, SafetyRules
from replayer.settling import SettledRegisters

_MAX_ORIGINS = 1000


class StrayGpuAccess(Exception):
    """The GPU reached into memory while the recorder's CPU owned it."""


class _CountedRegisters:
    """Implements `Registers`, and counts the driver's accesses to them."""

    def __init__(self, registers: Registers, stats: RecordingStats) -> None:
        self._registers = registers
        self._stats = stats
        self.delay = registers.delay
        self.wait_for_interrupt = registers.wait_for_interrupt

    def read(self, register: int) -> int:
        self._stats.register_accesses += 1
        return self._registers.read(register)

    def write(self, register: int, value: int) -> None:
        self._stats.register_accesses += 1
        self._registers.write(register, value)


class GpuShim:
    def __init__(self, gpu: Gpu, sku: Sku) -> None:
        """Takes a GPU that has just been reset and scrubbed, so that the recorder can fetch no secret."""
        self.stats = RecordingStats()
        self._memory = gpu.memory
        self._tracked = gpu.memory if isinstance(gpu.memory, TrackedMemory) else None
        if self._tracked:
            self._tracked.open_to_gpu = False
        self._pages_received: list[Range] = []  # It is kept only for memory that is not tracked.
        self._interpreter = Interpreter(_CountedRegisters(SettledRegisters(gpu), self.stats))
        self._image = SentImage(gpu.memory.base, gpu.memory.size)
        self._rules = SafetyRules(sku, range(gpu.memory.base, gpu.memory.base + gpu.memory.size))
        self._epoch = 0
        self._position = 0
        self._slots_reported = 0

    def execute(self, batch: Batch) -> list[WriteBack | Report]:
        """Performs a batch, and returns the messages to send back to the recorder."""
        if batch.epoch > self._epoch:
            raise ProtocolError(f"a batch of epoch {batch.epoch} during epoch {self._epoch}")
        if batch.epoch < self._epoch:
            return []
        started = time.perf_counter()
        try:
            replies = list(self._execute(batch.items))
        except Refused as error:
            raise Refused(f"the recorder asked for something unsafe: {error}; do not trust it") from None
        if len(self._interpreter.slots) > MAX_SLOTS:
            raise ProtocolError(f"more than {MAX_SLOTS} values to keep")
        if self._tracked and (address := self._tracked.stray_access) is not None:
            raise StrayGpuAccess(f"the GPU accessed {address:#x} while the CPU owned the memory")
        self.stats.busy_seconds += time.perf_counter() - started
        return replies

    def _execute(self, items: list[Item]) -> Iterator[WriteBack | Report]:
        for item in items:
            if isinstance(item, Expect):
                self._rules.check(item)
                if evaluate(item.expr, self._interpreter.slots) != item.value:
                    self._epoch += 1
                    self.stats.mispredictions += 1
                    yield self._report(mispredicted=True)
                    return
                continue
            if isinstance(item, Commit):
                self._count_commit(item)
                if item.awaited:
                    yield self._report(mispredicted=False)
                continue
            if isinstance(item, Pages):
                self._store_pages(item)
            elif isinstance(item, Fetch):
                yield from self._write_backs(item)
            elif isinstance(item, Ownership):
                if self._tracked:
                    self._tracked.open_to_gpu = item.gpu
                if item.gpu:
                    self.stats.submissions += 1
            else:
                self._rules.check(item)
                self._interpreter.run(item)
                if isinstance(item, Poll):
                    self.stats.polls_offloaded += 1
            self._position += 1

    def _count_commit(self, commit: Commit) -> None:
        stats = self.stats
        stats.commits += 1
        if not commit.awaited:
            stats.speculated_commits += 1
        by_origin = stats.awaited_by_origin if commit.awaited else stats.speculated_by_origin
        origin = commit.origin if commit.origin in by_origin or len(by_origin) < _MAX_ORIGINS else "others"
        by_origin[origin] = by_origin.get(origin, 0) + 1

    def _report(self, mispredicted: bool) -> Report:
        # A slot is filled by one item only, so the new ones are the last in the dictionary.
        slots = self._interpreter.slots
        fresh = dict(itertools.islice(reversed(slots.items()), len(slots) - self._slots_reported))
        self._slots_reported = len(slots)
        self.stats.reports += 1
        return Report(self._position, fresh, mispredicted)

    def _store_pages(self, pages: Pages) -> None:
        self.stats.memory_sync_bytes += wire_size(pages)
        for address, data in self._image.unpack(pages, to_device=True):
            self._rules.tables.write(address, data)
            self._memory.view(address, len(data))[:] = data
        if not self._tracked:
            self._pages_received = whole_pages([*self._pages_received, *pages.ranges])

    def _write_backs(self, fetch: Fetch) -> Iterator[WriteBack]:
        """Sends back the parts of the fetched ranges that the GPU may have changed."""
        written = self._possibly_written(fetch)
        overlaps = (
            (max(address, first), min(address + size, first + length))
            for address, size in (whole_pages(written) if fetch.raw else written)
            for first, length in fetch.ranges
        )
        wanted = merged((start, end - start) for start, end in overlaps if start < end)
        for pages in self._image.pack(wanted, self._read, raw=fetch.raw, to_device=False):
            self.stats.memory_sync_bytes += wire_size(pages)
            yield WriteBack(self._position, pages)

    def _possibly_written(self, fetch: Fetch) -> list[Range]:
        if self._tracked:
            return self._tracked.take_written()
        # A raw fetch names all the memory, but the recorder will read only pages that it has initialised.
        return self._pages_received if fetch.raw else merged(self._inside_memory(fetch.ranges))

    def _inside_memory(self, ranges: Iterable[Range]) -> Iterator[Range]:
        for address, size in ranges:
            start = max(address, self._memory.base)
            end = min(address + size, self._memory.base + self._memory.size)
            if start < end:
                yield start, end - start

    def _read(self, address: int, size: int) -> bytes:
        return bytes(self._memory.view(address, size))
