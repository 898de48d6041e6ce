"""Sorts the driver's allocations into metastate and program data, for `drivershim.memory_sync`.

*Metastate* is what controls the GPU: page tables, job descriptors and shaders. It is sent to the device and
recorded. Program data, such as weights and activations, is not.

"Safe and Practical GPU Computation in TrustZone" finds metastate by the executable bit of its page-table
entry. On a real Mali the job descriptors are not executable, so the flags of each allocation count too.
"""

import bisect
from dataclasses import dataclass

from gpuspec.pagetables import ADDRESS_MASK, ENTRY, EXECUTE_NEVER, grants_access


@dataclass
class Allocation:
    """A block of DMA memory, with the flags that it was allocated with and how the GPU has it mapped."""

    address: int
    size: int
    kernel_mapped: bool
    write_combined: bool
    gpu_mapped: bool = False
    executable: bool = False

    @property
    def is_metastate(self) -> bool:
        return self.kernel_mapped or self.write_combined or self.executable

    @property
    def takes_write_backs(self) -> bool:
        """True for metastate that the GPU may write to, such as a job descriptor's status."""
        return self.is_metastate and self.gpu_mapped and not self.executable


class Allocations:
    """The driver's live allocations, which can be looked up by any address inside them."""

    def __init__(self) -> None:
        self._starts: list[int] = []
        self._by_start: dict[int, Allocation] = {}

    def add(self, allocation: Allocation) -> None:
        bisect.insort(self._starts, allocation.address)
        self._by_start[allocation.address] = allocation

    def remove(self, address: int) -> None:
        self._starts.remove(address)
        del self._by_start[address]

    def holding(self, address: int) -> Allocation | None:
        """Returns the allocation that contains `address`, or None."""
        if index := bisect.bisect_right(self._starts, address):
            allocation = self._by_start[self._starts[index - 1]]
            if address < allocation.address + allocation.size:
                return allocation
        return None

    def write_back_ranges(self) -> tuple[tuple[int, int], ...]:
        """Returns the (address, size) of every allocation that takes write-backs."""
        return tuple(
            (allocation.address, allocation.size)
            for allocation in self._by_start.values()
            if allocation.takes_write_backs
        )

    def learn_from_page_table(self, entries: bytes) -> None:
        """Marks the allocations that these page-table entries map, and those that they make executable."""
        for (entry,) in ENTRY.iter_unpack(entries):
            if grants_access(entry) and (target := self.holding(entry & ADDRESS_MASK)):
                target.gpu_mapped = True
                target.executable |= not entry & EXECUTE_NEVER
