"""The card's copy of the secure memory that jobs have named, and which side is newer, byte by byte."""

import warnings
from bisect import bisect_left, bisect_right
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from operator import attrgetter

import torch
from torch import Tensor

from simgpu.engine.cuda.address_ranges import Range, Ranges

_ALIGNMENT = 256  # an address on the card is as aligned as the one that it stands for
_START, _END = attrgetter("start"), attrgetter("end")


@dataclass
class _Segment:
    """Buffers that overlap lie in one allocation."""

    start: int
    end: int
    storage: Tensor
    hosts: dict[tuple[int, int, bool], Tensor] = field(default_factory=dict)  # by range and writability

    def part(self, start: int, end: int) -> Tensor:
        origin = self.start - self.start % _ALIGNMENT
        return self.storage[start - origin : end - origin]


@dataclass
class Derived:
    """Something made from a range. It keeps its address on the card when it is made again."""

    source: Range
    tensor: Tensor | None = None
    fresh: bool = False


def on_host(data: memoryview) -> Tensor:
    with warnings.catch_warnings(action="ignore"):  # PyTorch has no read-only tensors, and says so
        return torch.frombuffer(data, dtype=torch.uint8)


class Mirror:
    def __init__(self, device: torch.device) -> None:
        self.moves = 0  # a graph that was captured at another count may hold dead addresses
        self._device = device
        self._segments: list[_Segment] = []
        self._placed = Ranges()
        self._behind = Ranges()
        self._ahead = Ranges()
        self._derived: dict[Hashable, Derived] = {}
        self._watched = Ranges()  # at least the sources of all that is derived and fresh

    def place(self, start: int, data: memoryview) -> None:
        end = start + len(data)
        met = self._met(start, end)
        old = self._segments[met]
        if len(old) != 1 or start < old[0].start or old[0].end < end:
            first, last = min([start, *map(_START, old)]), max([end, *map(_END, old)])
            storage = torch.zeros(last - first + first % _ALIGNMENT, dtype=torch.uint8, device=self._device)
            merged = _Segment(first, last, storage)
            self._absorb(merged, old)
            self._segments[met] = [merged]
            self._placed.add(first, last)
        self._segments[met.start].hosts[start, end, not data.readonly] = on_host(data)

    def on_card(self, start: int, end: int) -> Tensor:
        """Of a buffer that has been placed."""
        return self._segments[bisect_right(self._segments, start, key=_END)].part(start, end)

    def upload(self, needed: Ranges) -> None:
        for stale in self._behind.shared_with(needed):
            for card, host in self._pairs(*stale, writing=False):
                card.copy_(host)
            self._behind.remove(*stale)

    def note_written(self, written: Ranges) -> None:
        for each in written:
            self._ahead.add(*each)
            self._behind.remove(*each)
            self._outdate(*each)

    def release(self, start: int, end: int) -> None:
        if not self._placed.overlaps(start, end):
            return
        for newer in self._ahead.within(start, end):
            for card, host in self._pairs(*newer, writing=True):
                host.copy_(card)
        self._ahead.remove(start, end)
        for each in self._placed.within(start, end):
            self._behind.add(*each)
        self._outdate(start, end)

    def derived(self, source: Range, recipe: Hashable) -> Derived:
        return self._derived.setdefault((source, recipe), Derived(source))

    def refresh(self, derived: Derived, tensor: Tensor) -> None:
        derived.tensor = tensor.clone() if derived.tensor is None else derived.tensor.copy_(tensor)
        derived.fresh = True
        self._watched.add(*derived.source)

    def scrub(self) -> None:
        for segment in self._segments:
            segment.storage.zero_()
        for derived in self._derived.values():
            if derived.tensor is not None:
                derived.tensor.zero_()
            derived.tensor, derived.fresh = None, False
        self._segments, self._derived = [], {}
        self._placed, self._behind, self._ahead, self._watched = Ranges(), Ranges(), Ranges(), Ranges()

    def _met(self, start: int, end: int) -> slice:
        return slice(
            bisect_right(self._segments, start, key=_END), bisect_left(self._segments, end, key=_START)
        )

    def _absorb(self, merged: _Segment, old: list[_Segment]) -> None:
        position = merged.start
        for segment in old:
            self._behind.add(position, segment.start)
            merged.part(segment.start, segment.end).copy_(segment.part(segment.start, segment.end))
            segment.storage.zero_()
            merged.hosts |= segment.hosts
            position = segment.end
        self._behind.add(position, merged.end)
        self.moves += len(old)

    def _pairs(self, start: int, end: int, writing: bool) -> Iterator[tuple[Tensor, Tensor]]:
        """The range in pieces, each on the card and on the host."""
        left = Ranges([(start, end)])
        for segment in self._segments[self._met(start, end)]:
            for (origin, limit, writable), host in segment.hosts.items():
                for first, last in left.within(origin, limit) if writable or not writing else ():
                    yield segment.part(first, last), host[first - origin : last - origin]
                    left.remove(first, last)

    def _outdate(self, start: int, end: int) -> None:
        if self._watched.overlaps(start, end):
            self._watched.remove(start, end)
            for derived in self._derived.values():
                derived.fresh &= derived.source[1] <= start or end <= derived.source[0]
