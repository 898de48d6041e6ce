"""Sets of address ranges, for the kernel's allocator and for the cuda engine's mirror of memory."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator

Range = tuple[int, int]  # a start, and an end that is not included


class Ranges:
    """A set of addresses, held as sorted, disjoint ranges. Iteration and `len` are over those ranges."""

    def __init__(self, ranges: Iterable[Range] = ()) -> None:
        self._edges: list[int] = []  # starts and ends, sorted; an address after an odd count is inside
        for start, end in ranges:
            self.add(start, end)

    def __iter__(self) -> Iterator[Range]:
        return zip(self._edges[::2], self._edges[1::2], strict=True)

    def __len__(self) -> int:
        return len(self._edges) // 2

    def add(self, start: int, end: int) -> None:
        self._set(start, end, True)

    def remove(self, start: int, end: int) -> None:
        self._set(start, end, False)

    def overlaps(self, start: int, end: int) -> bool:
        first = bisect_right(self._edges, start)
        return start < end and (first % 2 == 1 or (first < len(self._edges) and self._edges[first] < end))

    def within(self, start: int, end: int) -> list[Range]:
        """Returns the parts of the set that lie between `start` and `end`."""
        if start >= end:
            return []
        first, last = bisect_right(self._edges, start), bisect_left(self._edges, end)
        edges = self._edges[first:last]
        if first % 2:
            edges.insert(0, start)
        if last % 2:
            edges.append(end)
        return list(zip(edges[::2], edges[1::2], strict=True))

    def shared_with(self, other: "Ranges") -> list[Range]:
        """Returns the intersection of the two sets."""
        fewer, more = (self, other) if len(self) < len(other) else (other, self)
        return [part for start, end in fewer for part in more.within(start, end)]

    def _set(self, start: int, end: int, inside: bool) -> None:
        """Puts a range inside the set or outside it."""
        if start >= end:
            return
        first, last = bisect_left(self._edges, start), bisect_right(self._edges, end)
        # An edge is needed only where the neighbouring addresses differ from the range.
        edges = []
        if bool(first % 2) != inside:
            edges.append(start)
        if bool(last % 2) != inside:
            edges.append(end)
        self._edges[first:last] = edges
