"""The order of the examples: for each epoch, a shuffle of all the parties' that needs no table.

It is public, and protects nothing. Checkpoints rely on it, so it can never change.
"""

import hashlib
import itertools
import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

_Numbers = NDArray[np.uint64]


class Shuffle:
    """The examples that do not fill a last batch are left out; they are others in each epoch."""

    def __init__(self, sizes: Sequence[int], batch: int, seed: int) -> None:
        self._starts = np.array([0, *itertools.accumulate(sizes)], np.uint64)
        self._count, self._batch, self._seed = sum(sizes), batch, seed
        self._rows = math.isqrt(self._count - 1) + 1
        self._columns = -(-self._count // self._rows)
        self.epoch_steps = self._count // batch

    def examples(self, step: int) -> list[tuple[int, int]]:
        """One batch, each by its data set and its position there."""
        epoch, within = divmod(step, self.epoch_steps)
        keys = np.frombuffer(hashlib.sha512(b"grt order: %d %d" % (self._seed, epoch)).digest(), "<u8")
        places = np.arange(within * self._batch, (within + 1) * self._batch, dtype=np.uint64)
        numbers = self._shuffled(places, keys)
        while (outside := numbers >= self._count).any():  # the grid has a few more cells than examples
            numbers[outside] = self._shuffled(numbers[outside], keys)
        sets = np.searchsorted(self._starts, numbers, "right") - 1
        return list(zip(sets.tolist(), (numbers - self._starts[sets]).tolist(), strict=True))

    def _shuffled(self, cells: _Numbers, keys: _Numbers) -> _Numbers:
        """A Feistel network: each column of the grid is rotated by its own amount, and then each row."""
        row, column = np.divmod(cells, self._columns)
        for down, across in keys.reshape(-1, 2):
            row = (row + _mixed(column ^ down)) % self._rows
            column = (column + _mixed(row ^ across)) % self._columns
        return np.asarray(row * self._columns + column, np.uint64)


def _mixed(x: _Numbers) -> _Numbers:
    """With SplitMix64's constants. It gives 48 bits, so that a sum with it cannot wrap."""
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        x = (x ^ x >> np.uint64(shift)) * np.uint64(factor)
    return x >> np.uint64(16)
