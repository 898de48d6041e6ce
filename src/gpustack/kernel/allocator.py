"""Allocates the physical memory that the driver requests for DMA.

Addresses depend only on the order of requests, so every run of the stack gets the same ones.
"""

from gpuspec.address_ranges import Ranges
from gpuspec.pagetables import PAGE_SIZE
from gpustack.kernel.dma import DmaMemory

BLOCK_SIZE = 2 << 20


def round_up(value: int, alignment: int) -> int:
    return -(-value // alignment) * alignment


class PhysicalAllocator:
    """A first-fit allocator of contiguous, zeroed pages.

    An allocation of at least `BLOCK_SIZE` is aligned to that, so that the GPU's page tables can map it with
    blocks.
    """

    def __init__(self, memory: DmaMemory) -> None:
        self._memory = memory
        self._free = Ranges([(memory.base, memory.base + memory.size)])
        self._dirty = Ranges()  # freed memory, which must be zeroed before it is reused
        self._sizes: dict[int, int] = {}

    def allocate(self, size: int, *, kernel_mapped: bool, write_combined: bool) -> int | None:
        """Returns the allocation's physical address, or None if no free range is large enough."""
        size = round_up(max(size, 1), PAGE_SIZE)
        alignment = BLOCK_SIZE if size >= BLOCK_SIZE else PAGE_SIZE
        for start, end in self._free:
            address = round_up(start, alignment)
            if address + size <= end:
                break
        else:
            return None
        self._free.remove(address, address + size)
        self._sizes[address] = size
        self._memory.allocated(address, size, kernel_mapped=kernel_mapped, write_combined=write_combined)
        for start, end in self._dirty.within(address, address + size):
            self._memory.zero(start, end - start)
        self._dirty.remove(address, address + size)
        return address

    def free(self, address: int) -> bool:
        """Frees the allocation that starts at `address`, and returns False if there is none."""
        size = self._sizes.pop(address, None)
        if size is None:
            return False
        self._free.add(address, address + size)
        self._dirty.add(address, address + size)
        self._memory.freed(address, size)
        return True
