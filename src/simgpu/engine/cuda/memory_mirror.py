"""Keeps the CUDA card's copy of the simulated GPU's secure memory coherent with the original.

The original is on the host, which here means the CPU's side of this process. Only the buffers that jobs have
named are mirrored, and the mirror knows for each byte which side is newer. Data is transferred lazily: up
when a job needs it, and down when anything else is about to use it. So weights and intermediate results stay
on the card.
"""

import warnings
from bisect import bisect_left, bisect_right
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from operator import attrgetter

import torch
from torch import Tensor

from gpuspec.address_ranges import Range, Ranges

_ALIGNMENT = 256  # an address on the card is as aligned as the one that it stands for
_START, _END = attrgetter("start"), attrgetter("end")


@dataclass
class _Allocation:
    """One block of the card's memory. Buffers that overlap lie in the same one."""

    start: int
    end: int
    storage: Tensor
    hosts: dict[tuple[int, int, bool], Tensor] = field(default_factory=dict)  # by start, end and writability

    def part(self, start: int, end: int) -> Tensor:
        origin = self.start - self.start % _ALIGNMENT
        return self.storage[start - origin : end - origin]


@dataclass
class DerivedTensor:
    """A tensor that is computed from a range of memory and cached, as unpacked filters are.

    It is `fresh` until its source changes. It keeps its address on the card when it is computed again, as
    graphs need.
    """

    source: Range
    tensor: Tensor | None = None
    fresh: bool = False


def on_host(data: memoryview) -> Tensor:
    """Returns a CPU tensor of bytes that shares the memory of `data`."""
    with warnings.catch_warnings(action="ignore"):  # PyTorch has no read-only tensors, and says so
        return torch.frombuffer(data, dtype=torch.uint8)


class Mirror:
    """The card's copies of the jobs' buffers, by their addresses in secure memory."""

    def __init__(self, device: torch.device) -> None:
        # How often an allocation has moved. A graph that was captured at another count may use freed memory.
        self.moves = 0
        self._device = device
        self._allocations: list[_Allocation] = []
        self._placed = Ranges()
        self._stale_on_card = Ranges()
        self._newer_on_card = Ranges()
        self._derived: dict[Hashable, DerivedTensor] = {}
        self._derived_sources = Ranges()  # covers the source of every derived tensor that is fresh

    def place(self, start: int, data: memoryview) -> None:
        """Makes room on the card for the buffer at `start`, merging the allocations that it overlaps."""
        end = start + len(data)
        overlapping = self._overlapping(start, end)
        old = self._allocations[overlapping]
        if len(old) != 1 or start < old[0].start or old[0].end < end:
            first = min([start, *map(_START, old)])
            last = max([end, *map(_END, old)])
            storage = torch.zeros(last - first + first % _ALIGNMENT, dtype=torch.uint8, device=self._device)
            merged = _Allocation(first, last, storage)
            self._absorb(merged, old)
            self._allocations[overlapping] = [merged]
            self._placed.add(first, last)
        self._allocations[overlapping.start].hosts[start, end, not data.readonly] = on_host(data)

    def on_card(self, start: int, end: int) -> Tensor:
        """Returns the card's bytes for a buffer that has been placed."""
        return self._allocations[bisect_right(self._allocations, start, key=_END)].part(start, end)

    def upload(self, needed: Ranges) -> None:
        """Copies to the card those of the needed addresses that are stale there."""
        for stale in self._stale_on_card.shared_with(needed):
            for card, host in self._card_and_host_pieces(*stale, writing=False):
                card.copy_(host)
            self._stale_on_card.remove(*stale)

    def mark_written(self, written: Ranges) -> None:
        """Records that the card has written these addresses, so that its copy is the newer."""
        for addresses in written:
            self._newer_on_card.add(*addresses)
            self._stale_on_card.remove(*addresses)
            self._invalidate_derived(*addresses)

    def release(self, start: int, end: int) -> None:
        """Hands a range to the host: downloads what is newer on the card, and marks the card's copy stale."""
        if not self._placed.overlaps(start, end):
            return
        for newer in self._newer_on_card.within(start, end):
            for card, host in self._card_and_host_pieces(*newer, writing=True):
                host.copy_(card)
        self._newer_on_card.remove(start, end)
        for addresses in self._placed.within(start, end):
            self._stale_on_card.add(*addresses)
        self._invalidate_derived(start, end)

    def derived(self, source: Range, recipe: Hashable) -> DerivedTensor:
        """Returns the cache's entry for what `recipe` makes from `source`. A new entry is empty."""
        return self._derived.setdefault((source, recipe), DerivedTensor(source))

    def refresh(self, derived: DerivedTensor, tensor: Tensor) -> None:
        """Stores a newly computed value in a derived tensor."""
        derived.tensor = tensor.clone() if derived.tensor is None else derived.tensor.copy_(tensor)
        derived.fresh = True
        self._derived_sources.add(*derived.source)

    def scrub(self) -> None:
        """Zeroes and forgets all that is mirrored or derived."""
        for allocation in self._allocations:
            allocation.storage.zero_()
        for derived in self._derived.values():
            if derived.tensor is not None:
                derived.tensor.zero_()
            derived.tensor = None
            derived.fresh = False
        self._allocations = []
        self._derived = {}
        self._placed = Ranges()
        self._stale_on_card = Ranges()
        self._newer_on_card = Ranges()
        self._derived_sources = Ranges()

    def _overlapping(self, start: int, end: int) -> slice:
        """Returns the slice of the allocations that overlap the range."""
        return slice(
            bisect_right(self._allocations, start, key=_END), bisect_left(self._allocations, end, key=_START)
        )

    def _absorb(self, merged: _Allocation, old: list[_Allocation]) -> None:
        """Moves old allocations into the one that replaces them, and zeroes them."""
        position = merged.start
        for allocation in old:
            self._stale_on_card.add(position, allocation.start)
            merged.part(allocation.start, allocation.end).copy_(
                allocation.part(allocation.start, allocation.end)
            )
            allocation.storage.zero_()
            merged.hosts |= allocation.hosts
            position = allocation.end
        self._stale_on_card.add(position, merged.end)
        self.moves += len(old)

    def _card_and_host_pieces(self, start: int, end: int, writing: bool) -> Iterator[tuple[Tensor, Tensor]]:
        """Yields the range in pieces, each as its bytes on the card and on the host."""
        remaining = Ranges([(start, end)])
        for allocation in self._allocations[self._overlapping(start, end)]:
            for (origin, limit, writable), host in allocation.hosts.items():
                if writing and not writable:
                    continue
                for first, last in remaining.within(origin, limit):
                    yield allocation.part(first, last), host[first - origin : last - origin]
                    remaining.remove(first, last)

    def _invalidate_derived(self, start: int, end: int) -> None:
        if self._derived_sources.overlaps(start, end):
            self._derived_sources.remove(start, end)
            for derived in self._derived.values():
                source_start, source_end = derived.source
                if start < source_end and source_start < end:
                    derived.fresh = False
