"""Physical memory. The secure part is one lazily backed mapping, so an untouched page costs nothing.

As on a real SoC, a GPU that the TEE holds can still reach the normal world's memory. Only its page
tables keep a secret from being written there, which is why the replayer verifies them.
"""

import mmap

from gpuspec.faults import Code, Fault

BASE = 0x8000_0000
DEFAULT_SIZE = 4 << 30
NORMAL_BASE = 0x4000_0000
NORMAL_SIZE = 1 << 20

_MAP_NORESERVE = 0x4000


class PhysicalMemory:
    """`base`, `size` and `view` are of the secure part."""

    def __init__(self, size: int = DEFAULT_SIZE) -> None:
        self.base = BASE
        self.size = size
        self.open_to_gpu = True
        self.stray_access: int | None = None
        self.mapping = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE)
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
        if not self.is_secure(address, size):
            raise ValueError(f"{size} bytes at {address:#x} are outside the GPU's memory")
        return self._bytes[address - self.base : address - self.base + size]

    def bus_view(self, address: int, size: int) -> memoryview:
        """Of either part."""
        if self.is_normal(address, size):
            return self.normal[address - NORMAL_BASE : address - NORMAL_BASE + size]
        return self.view(address, size)

    def gpu_view(self, address: int, size: int, writing: bool = False) -> memoryview:
        """The GPU's side of the access controller."""
        if not self.open_to_gpu and self.stray_access is None:
            self.stray_access = address
        if not (self.open_to_gpu and self.holds(address, size)):
            raise Fault(Code.BUS_FAULT, address)
        if writing:
            self._written.add((address, size))
            return self.bus_view(address, size)
        return self.bus_view(address, size).toreadonly()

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
