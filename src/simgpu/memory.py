"""Physical memory. The secure part is one lazily backed mapping, so an untouched page costs nothing.

As on a real SoC, a GPU that the TEE holds can still reach the normal world's memory. Only its page
tables keep a secret from being written there, which is why the replayer verifies them.
"""

import contextlib
import mmap
from collections.abc import Callable, Set

from gpuspec.faults import ExceptionCode, Fault
from grt_trust.os.process_limits import sparse_mapping
from simgpu.engine import JobBuffer

BASE = 0x8000_0000
DEFAULT_SIZE = 4 << 30
NORMAL_BASE = 0x4000_0000
NORMAL_SIZE = 1 << 20


class PhysicalMemory:
    """`base`, `size` and `view` are of the secure part. `release` is the engine's."""

    def __init__(self, size: int, release: Callable[[int, int], None]) -> None:
        self.base = BASE
        self.size = size
        self.open_to_gpu = True
        self.stray_access: int | None = None
        self.mapping = sparse_mapping(size)
        with contextlib.suppress(OSError):  # kernels sweep over megabytes, and small pages slow them
            self.mapping.madvise(mmap.MADV_HUGEPAGE)
        self._release = release
        self.normal = memoryview(bytearray(NORMAL_SIZE))
        self._bytes = memoryview(self.mapping)
        self._written: set[tuple[int, int]] = set()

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

    def bus_view(self, address: int, size: int) -> memoryview:
        """Of either part."""
        if self.is_normal(address, size):
            return self.normal[address - NORMAL_BASE : address - NORMAL_BASE + size]
        return self.view(address, size)

    def gpu_view(self, address: int, size: int, writing: bool = False) -> memoryview:
        self._admit_gpu(address, size, writing)
        return self.bus_view(address, size) if writing else self.bus_view(address, size).toreadonly()

    def kernel_buffer(self, address: int, size: int, writing: bool) -> JobBuffer:
        """As `gpu_view`, but for the engine, which may keep what it has of the range."""
        if not self.is_secure(address, size):
            return JobBuffer(self.gpu_view(address, size, writing))
        self._admit_gpu(address, size, writing)
        data = self._bytes[address - self.base : address - self.base + size]
        return JobBuffer(data if writing else data.toreadonly(), address)

    def _admit_gpu(self, address: int, size: int, writing: bool) -> None:
        """The GPU's side of the access controller."""
        if not self.open_to_gpu and self.stray_access is None:
            self.stray_access = address
        if not (self.open_to_gpu and self.holds(address, size)):
            raise Fault(ExceptionCode.BUS_FAULT, address)
        if writing:
            self._written.add((address, size))

    def note_written(self, extents: Set[tuple[int, int]]) -> None:
        self._written |= extents

    def take_written(self) -> list[tuple[int, int]]:
        written = sorted(self._written)
        self._written.clear()
        return written

    def scrub(self) -> None:
        """Private anonymous pages read as zeros once they are given back."""
        self.mapping.madvise(mmap.MADV_DONTNEED)
        self._written.clear()
        self.open_to_gpu = True
        self.stray_access = None
