"""Gives the kernel direct access to the memory of a GPU in the same process, for runs with no recording."""

import ctypes

from gpuspec.hardware import TrackedMemory


class LocalMemory:
    """A `DmaMemory` that is the GPU's own memory. The GPU cannot access it while the CPU owns it."""

    def __init__(self, memory: TrackedMemory) -> None:
        self._memory = memory
        self.base = memory.base
        self.size = memory.size
        self.cpu_address = ctypes.addressof(ctypes.c_char.from_buffer(memory.view(self.base, self.size)))
        self.give_to_cpu()

    def allocated(self, address: int, size: int, *, kernel_mapped: bool, write_combined: bool) -> None:
        """Does nothing: both sides see the same pages, so nothing needs tracking."""

    def freed(self, address: int, size: int) -> None:
        """Does nothing, since allocations are not tracked."""

    def view(self, address: int, size: int) -> memoryview:
        return self._memory.view(address, size)

    def read(self, address: int, size: int) -> bytes:
        return bytes(self._memory.view(address, size))

    def write(self, address: int, data: bytes | memoryview) -> None:
        source = memoryview(data)
        if source.nbytes:
            self._memory.view(address, source.nbytes)[:] = source.cast("B")

    def zero(self, address: int, size: int) -> None:
        self._memory.zero(address, size)

    def give_to_device(self) -> None:
        self._memory.open_to_gpu = True

    def give_to_cpu(self) -> None:
        self._memory.open_to_gpu = False
