"""The simulated SoC's physical memory: a secure part for the GPU, and a little of the normal world's.

The secure part is one lazily backed mapping, so an untouched page costs nothing.
As on a real SoC, a GPU that the TEE holds can still reach the normal world's memory. Only its page
tables keep a secret from being written there, which is why the replayer verifies them.
"""

import contextlib
import mmap
from collections.abc import Callable

from gpuspec.faults import ExceptionCode, Fault
from grt_trust.os.process_limits import sparse_mapping
from simgpu import zeroing
from simgpu.engine import JobBuffer
from simgpu.settings import LEAST_DEFAULT_MEMORY_MIB

BASE = 0x8000_0000
DEFAULT_SIZE = LEAST_DEFAULT_MEMORY_MIB << 20
NORMAL_BASE = 0x4000_0000
NORMAL_SIZE = 1 << 20

_HUGE_PAGE_SIZE = 2 << 20
_ZEROS = memoryview(bytes(_HUGE_PAGE_SIZE))


class PhysicalMemory:
    """Implements `gpuspec.hardware.TrackedMemory` for the secure part.

    `release` is called before the CPU touches a range, so that an engine with its own copy can write it back.
    With the descriptor of a `file` of this size, the memory is that file, which an emulated CPU can share.
    """

    def __init__(self, size: int, release: Callable[[int, int], None], file: int | None = None) -> None:
        self.base = BASE
        self.size = size
        self.open_to_gpu = True
        self.stray_access: int | None = None
        self.mapping = sparse_mapping(size) if file is None else mmap.mmap(file, size)
        # A shared mapping's pages would survive MADV_DONTNEED.
        self._discard = mmap.MADV_DONTNEED if file is None else mmap.MADV_REMOVE
        self._use_huge_pages(True, 0, size)
        self._release = release
        self.normal = memoryview(bytearray(NORMAL_SIZE))
        self._bytes = memoryview(self.mapping)
        self._written: set[tuple[int, int]] = set()
        self._written_by_chains: set[frozenset[tuple[int, int]]] = set()  # A repeat costs nothing this way.

    def is_secure(self, address: int, size: int) -> bool:
        return self.base <= address <= address + size <= self.base + self.size

    def is_normal(self, address: int, size: int) -> bool:
        return NORMAL_BASE <= address <= address + size <= NORMAL_BASE + NORMAL_SIZE

    def holds(self, address: int, size: int) -> bool:
        return self.is_secure(address, size) or self.is_normal(address, size)

    def view(self, address: int, size: int) -> memoryview:
        start = address - self.base
        if not 0 <= start <= start + size <= self.size:
            raise ValueError(f"{size} bytes at {address:#x} are outside the GPU's memory")
        self._release(address, size)
        return self._bytes[start : start + size]

    def zero(self, address: int, size: int, sparse: bool = False) -> None:
        """A large, sparse range has small pages until the next scrub, so what is unused costs nothing."""
        view = self.view(address, size)
        start = address - self.base
        if size < _HUGE_PAGE_SIZE:
            view[:] = _ZEROS[:size]
            return
        if sparse:
            self._use_huge_pages(False, start, start + size)
        page_size = mmap.PAGESIZE if sparse else _HUGE_PAGE_SIZE
        zeroing.zero(self.mapping, start, start + size, page_size, self._discard)

    def _use_huge_pages(self, huge: bool, start: int, end: int) -> None:
        """Kernels sweep over megabytes, and small pages slow them. A system may have no huge ones."""
        start -= start % mmap.PAGESIZE
        with contextlib.suppress(OSError):
            self.mapping.madvise(mmap.MADV_HUGEPAGE if huge else mmap.MADV_NOHUGEPAGE, start, end - start)

    def bus_view(self, address: int, size: int) -> memoryview:
        """Maps a range of either the secure or the normal memory."""
        if self.is_normal(address, size):
            return self.normal[address - NORMAL_BASE : address - NORMAL_BASE + size]
        return self.view(address, size)

    def gpu_view(self, address: int, size: int, writing: bool = False) -> memoryview:
        """Maps a range for the GPU itself, which faults if it may not reach it."""
        self._admit_gpu(address, size, writing)
        return self.bus_view(address, size) if writing else self.bus_view(address, size).toreadonly()

    def kernel_buffer(self, address: int, size: int, writing: bool) -> JobBuffer:
        """Maps a range for a shader. Unlike `gpu_view`, it lets the engine keep its copy of the range."""
        if not self.is_secure(address, size):
            return JobBuffer(self.gpu_view(address, size, writing))
        self._admit_gpu(address, size, writing)
        data = self._bytes[address - self.base : address - self.base + size]
        return JobBuffer(data if writing else data.toreadonly(), address)

    def _admit_gpu(self, address: int, size: int, writing: bool) -> None:
        """Faults unless the GPU may access this range now, and records a write to it."""
        if not self.open_to_gpu and self.stray_access is None:
            self.stray_access = address
        if not (self.open_to_gpu and self.holds(address, size)):
            raise Fault(ExceptionCode.BUS_FAULT, address)
        if writing:
            self._written.add((address, size))

    def note_written(self, extents: frozenset[tuple[int, int]]) -> None:
        self._written_by_chains.add(extents)

    def take_written(self) -> list[tuple[int, int]]:
        written = sorted(self._written.union(*self._written_by_chains))
        self._written.clear()
        self._written_by_chains.clear()
        return written

    def scrub(self) -> None:
        """Zeroes the secure memory by returning its pages to Linux, after which they read as zeros."""
        self.mapping.madvise(self._discard)
        self._use_huge_pages(True, 0, self.size)
        self.take_written()
        self.open_to_gpu = True
        self.stray_access = None
