"""Maps byte offsets to tensors, for tensors that travel end to end through the shared window.

The host and the TEE both use it to cut a chunk into the pieces of the tensors that it covers.
"""

import bisect
import itertools
from collections.abc import Iterable
from typing import NamedTuple


class Piece(NamedTuple):
    """A part of one tensor, and its place in the window."""

    tensor: int
    start: int
    size: int
    window: slice


class TensorLayout:
    """Tensors of these sizes in bytes, addressed as one run of bytes."""

    def __init__(self, sizes: Iterable[int]) -> None:
        self._starts = [0, *itertools.accumulate(sizes)]
        self.size = self._starts[-1]

    def pieces(self, offset: int, size: int) -> list[Piece]:
        """Returns the pieces that make up the chunk of `size` bytes at `offset`."""
        if not 0 <= offset <= offset + size <= self.size:
            raise IndexError(f"{size} bytes at {offset} are outside {self.size} bytes of tensors")
        pieces = []
        done = 0
        number = bisect.bisect_right(self._starts, offset) - 1
        while done < size:
            taken = min(size - done, self._starts[number + 1] - offset - done)
            pieces.append(
                Piece(number, offset + done - self._starts[number], taken, slice(done, done + taken))
            )
            number += 1
            done += taken
        return pieces
