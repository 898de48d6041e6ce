"""Tells the GPU's metastate (page tables, commands, shaders) from program data, which is never synced.

The paper finds metastate by the executable bit. On a real Mali the job descriptors are not executable,
so the flags of each allocation count too.
"""

import bisect
from dataclasses import dataclass

from gpuspec.pagetables import ADDRESS_MASK, ENTRY, EXECUTE_NEVER, grants_access


@dataclass
class Allocation:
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
        return self.is_metastate and self.gpu_mapped and not self.executable


class Allocations:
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
        if index := bisect.bisect_right(self._starts, address):
            allocation = self._by_start[self._starts[index - 1]]
            if address < allocation.address + allocation.size:
                return allocation
        return None

    def write_back_ranges(self) -> tuple[tuple[int, int], ...]:
        return tuple((each.address, each.size) for each in self._by_start.values() if each.takes_write_backs)

    def note_page_table_entries(self, entries: bytes) -> None:
        for (entry,) in ENTRY.iter_unpack(entries):
            if grants_access(entry) and (target := self.holding(entry & ADDRESS_MASK)):
                target.gpu_mapped = True
                target.executable |= not entry & EXECUTE_NEVER
