"""Gives every buffer a place in GPU memory, and reuses the space of buffers that are no longer needed.

This is the compiler's last pass. A place is an offset in one of the regions of `gpustack.program`.
"""

import bisect
from collections.abc import Iterable, Sequence, Set

from gpuspec.size_table import CELL_SIZE
from gpustack.compiler.emit import UnplacedJob
from gpustack.compiler.ir import BAD_INDEX, Buffer
from gpustack.program import Place, Region

ALIGNMENT = 64
_HOLES_TRIED = 64  # keeps planning linear, however fragmented the arena


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


class MemoryPlan:
    """The places of the buffers so far, and the size in bytes that each region needs."""

    def __init__(self) -> None:
        self.places = {BAD_INDEX.buffer: Place(Region.STATUS, 0, BAD_INDEX.buffer.size)}
        self.sizes = dict.fromkeys(Region, 0) | {Region.STATUS: BAD_INDEX.buffer.size}

    def pack(self, region: Region, buffers: Iterable[Buffer]) -> None:
        """Places the buffers one after another in `region`. Their space is never reused."""
        for buffer in buffers:
            self.places[buffer] = Place(region, self.sizes[region], buffer.size)
            self.sizes[region] += aligned(buffer.size)

    def place_size_table(self, cells: int, aliases: Iterable[Buffer]) -> Place:
        """Places the size table after the status flag. Each of the `aliases` is that table."""
        place = Place(Region.STATUS, ALIGNMENT, cells * CELL_SIZE)
        self.sizes[Region.STATUS] = place.offset + place.size
        self.places |= dict.fromkeys(aliases, place)
        return place

    def place_weights(
        self, weights: Sequence[Buffer], setup: Sequence[UnplacedJob], inference: Sequence[UnplacedJob]
    ) -> None:
        """Places the weights, and the buffers that the set-up jobs compute from them.

        The latter reuse the space of weights that no later job reads.
        """
        lasting = {buffer for job in inference for buffer in job.buffers}
        arena = _Arena()
        # The weights that will be freed lie together, so that their holes join.
        for buffer in sorted(weights, key=lambda weight: weight not in lasting):
            self.places[buffer] = Place(Region.WEIGHTS, arena.take(aligned(buffer.size)), buffer.size)
        self._place_with_reuse(Region.WEIGHTS, arena, setup, lasting)

    def place_intermediates(self, inference: Sequence[UnplacedJob]) -> None:
        """Places the intermediate results of the inference jobs in the arena."""
        self._place_with_reuse(Region.ARENA, _Arena(), inference, set(self.places))

    def _place_with_reuse(
        self, region: Region, arena: "_Arena", jobs: Sequence[UnplacedJob], lasting: Set[Buffer]
    ) -> None:
        """Places each new buffer at its first job, and frees it after its last unless it is in `lasting`."""
        last_job = {buffer: job for job in jobs for buffer in job.buffers if buffer not in lasting}
        for job in jobs:
            for buffer in job.buffers:
                if buffer not in self.places:
                    self.places[buffer] = Place(region, arena.take(aligned(buffer.size)), buffer.size)
            for buffer in job.buffers:
                if last_job.get(buffer) is job:
                    arena.release(self.places[buffer].offset, aligned(buffer.size))
        self.sizes[region] = arena.size


class _Arena:
    """A first-fit allocator of offsets, which grows when no hole is large enough."""

    def __init__(self) -> None:
        self.size = 0
        self._holes: list[tuple[int, int]] = []  # start and end, in order, never touching

    def take(self, size: int) -> int:
        for position, (start, end) in enumerate(self._holes[:_HOLES_TRIED]):
            if end - start >= size:
                self._holes[position : position + 1] = [(start + size, end)] if end - start > size else []
                return start
        start = self._holes.pop()[0] if self._holes and self._holes[-1][1] == self.size else self.size
        if start + size < self.size:
            self._holes.append((start + size, self.size))
        self.size = max(self.size, start + size)
        return start

    def release(self, start: int, size: int) -> None:
        end = start + size
        position = bisect.bisect(self._holes, (start, end))
        if position < len(self._holes) and self._holes[position][0] == end:
            end = self._holes.pop(position)[1]
        if position and self._holes[position - 1][1] == start:
            position -= 1
            start = self._holes.pop(position)[0]
        self._holes.insert(position, (start, end))
