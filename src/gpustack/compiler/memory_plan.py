"""Gives every buffer its place."""

import bisect
from collections.abc import Iterable, Sequence, Set

from gpustack.compiler.emit import UnplacedJob
from gpustack.compiler.ir import BAD_INDEX, Buffer
from gpustack.program import Place, Region

ALIGNMENT = 64
_HOLES_TRIED = 64  # keeps planning linear, however fragmented the arena


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


class Layout:
    def __init__(self) -> None:
        self.places = {BAD_INDEX.buffer: Place(Region.STATUS, 0, BAD_INDEX.buffer.size)}
        self.sizes = dict.fromkeys(Region, 0) | {Region.STATUS: BAD_INDEX.buffer.size}

    def pack(self, region: Region, buffers: Iterable[Buffer]) -> None:
        """One after another, for good."""
        for buffer in buffers:
            self.places[buffer] = Place(region, self.sizes[region], buffer.size)
            self.sizes[region] += aligned(buffer.size)

    def share_weights(
        self, weights: Sequence[Buffer], setup: Sequence[UnplacedJob], steps: Sequence[UnplacedJob]
    ) -> None:
        """What the set-up makes takes the room of the weights that it has used up."""
        lasting = {buffer for step in steps for buffer in step.buffers}
        arena = _Arena()
        # Those that will go lie together, so that their holes join.
        for buffer in sorted(weights, key=lambda weight: weight not in lasting):
            self.places[buffer] = Place(Region.WEIGHTS, arena.take(aligned(buffer.size)), buffer.size)
        self._share(Region.WEIGHTS, arena, setup, lasting)

    def share_arena(self, steps: Sequence[UnplacedJob]) -> None:
        self._share(Region.ARENA, _Arena(), steps, set(self.places))

    def _share(
        self, region: Region, arena: "_Arena", steps: Sequence[UnplacedJob], lasting: Set[Buffer]
    ) -> None:
        """A buffer with no place gets one at its first step. Unless it lasts, it gives it up at its last."""
        last_step = {buffer: step for step in steps for buffer in step.buffers if buffer not in lasting}
        for step in steps:
            for buffer in step.buffers:
                if buffer not in self.places:
                    self.places[buffer] = Place(region, arena.take(aligned(buffer.size)), buffer.size)
            for buffer in step.buffers:
                if last_step.get(buffer) is step:
                    arena.release(self.places[buffer].offset, aligned(buffer.size))
        self.sizes[region] = arena.size


class _Arena:
    """First fit."""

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
