"""Allocates the physical memory that the driver requests for DMA.

Addresses depend only on the order of requests, so every run of the stack gets the same ones.
"""

from bisect import bisect

from gpuspec.pagetables import PAGE_SIZE
from gpustack.kernel.dma import DmaMemory

BLOCK_SIZE = 2 << 20


def round_up(value: int, alignment: int) -> int:
    return -(-value // alignment) * alignment


class _Ranges:
    """A set of addresses, as sorted (start, end) pairs that never touch."""

    def __init__(self) -> None:
        self.pairs: list[tuple[int, int]] = []

    def add(self, start: int, end: int) -> None:
        """Adds a range, which must not be in the set yet."""
        index = bisect(self.pairs, (start, end))
        if index < len(self.pairs) and self.pairs[index][0] == end:
            end = self.pairs.pop(index)[1]
        if index and self.pairs[index - 1][1] == start:
            index -= 1
            start = self.pairs.pop(index)[0]
        self.pairs.insert(index, (start, end))

    def take(self, start: int, end: int) -> list[tuple[int, int]]:
        """Removes a range, and returns those parts of it that were in the set."""
        taken = [(max(low, start), min(high, end)) for low, high in self.pairs if low < end and high > start]
        below = [(low, min(high, start)) for low, high in self.pairs if low < start]
        above = [(max(low, end), high) for low, high in self.pairs if high > end]
        self.pairs = below + above
        return taken


class PhysicalAllocator:
    """A first-fit allocator of contiguous, zeroed pages.

    An allocation of at least `BLOCK_SIZE` is aligned to that, so that the GPU's page tables can map it with
    blocks.
    """

    def __init__(self, memory: DmaMemory) -> None:
        self._memory = memory
        self._free = _Ranges()
        self._free.add(memory.base, memory.base + memory.size)
        self._dirty = _Ranges()  # freed memory, which must be zeroed before it is reused
        self._sizes: dict[int, int] = {}

    def allocate(self, size: int, *, kernel_mapped: bool, write_combined: bool) -> int | None:
        """Returns the allocation's physical address, or None if no free range is large enough."""
        size = round_up(max(size, 1), PAGE_SIZE)
        alignment = BLOCK_SIZE if size >= BLOCK_SIZE else PAGE_SIZE
        for start, end in self._free.pairs:
            address = round_up(start, alignment)
            if address + size <= end:
                break
        else:
            return None
        self._free.take(address, address + size)
        self._sizes[address] = size
        self._memory.allocated(address, size, kernel_mapped=kernel_mapped, write_combined=write_combined)
        for start, end in self._dirty.take(address, address + size):
            self._memory.zero(start, end - start)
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
