"""Sets of addresses."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator

Range = tuple[int, int]  # a start and an end


class Ranges:
    def __init__(self, ranges: Iterable[Range] = ()) -> None:
        self._edges: list[int] = []  # starts and ends by turns, so an odd position is inside
        for each in ranges:
            self.add(*each)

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
        if start >= end:
            return []
        first, last = bisect_right(self._edges, start), bisect_left(self._edges, end)
        edges = [start] * (first % 2) + self._edges[first:last] + [end] * (last % 2)
        return list(zip(edges[::2], edges[1::2], strict=True))

    def shared_with(self, other: "Ranges") -> list[Range]:
        fewer, more = (self, other) if len(self) < len(other) else (other, self)
        return [part for each in fewer for part in more.within(*each)]

    def _set(self, start: int, end: int, inside: bool) -> None:
        if start < end:
            first, last = bisect_left(self._edges, start), bisect_right(self._edges, end)
            self._edges[first:last] = [start] * (first % 2 != inside) + [end] * (last % 2 != inside)
