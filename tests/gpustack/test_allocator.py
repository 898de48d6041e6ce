from hypothesis import given, settings
from hypothesis import strategies as st

from gpuspec.pagetables import PAGE_SIZE
from gpustack.kernel.allocator import BLOCK_SIZE, PhysicalAllocator


def pages(address, size):
    return set(range(address, address + size, PAGE_SIZE))


class Ledger:
    """Follows which pages are in use, and which may hold something."""

    base, size = 0x8000_0000, 8 * BLOCK_SIZE

    def __init__(self):
        self.used, self.dirty = set(), set()

    def allocated(self, address, size, **_):
        assert self.base <= address <= address + size <= self.base + self.size
        assert not self.used & pages(address, size)
        self.used |= pages(address, size)

    def freed(self, address, size):
        self.used -= pages(address, size)
        self.dirty |= pages(address, size)

    def zero(self, address, size):
        assert pages(address, size) <= self.dirty & self.used
        self.dirty -= pages(address, size)


@settings(derandomize=True, deadline=None, database=None, max_examples=60)
@given(st.lists(st.integers(-8, -1) | st.integers(1, 20_000) | st.integers(BLOCK_SIZE - 1, 3 * BLOCK_SIZE)))
def test_allocations_are_disjoint_aligned_and_zeroed_only_when_reused(steps):
    ledger, live = Ledger(), []
    allocator = PhysicalAllocator(ledger)
    for step in steps:
        if step < 0 and live:
            assert allocator.free(live.pop(step % len(live)))
        elif step > 0 and (address := allocator.allocate(step, kernel_mapped=False, write_combined=False)):
            assert address % (BLOCK_SIZE if step >= BLOCK_SIZE else PAGE_SIZE) == 0
            assert pages(address, step) <= ledger.used - ledger.dirty
            live.append(address)
    assert all(map(allocator.free, live))
    assert allocator.allocate(ledger.size + 1, kernel_mapped=False, write_combined=False) is None
    assert allocator.allocate(ledger.size, kernel_mapped=False, write_combined=False) == ledger.base
