"""Defines the order in which training takes its examples.

Each epoch shuffles all the parties' examples together, by a keyed permutation that needs no table, so any
step's batch can be computed alone. The order is public and protects nothing. Checkpoints rely on it, so it
can never change.
"""

import hashlib
import itertools
import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

_Numbers = NDArray[np.uint64]


class Shuffle:
    """The batches of data sets of these sizes. An epoch leaves out examples that do not fill a batch."""

    def __init__(self, sizes: Sequence[int], batch: int, seed: int) -> None:
        self._starts = np.array([0, *itertools.accumulate(sizes)], np.uint64)
        self._count = sum(sizes)
        self._batch = batch
        self._seed = seed
        self._rows = math.isqrt(self._count - 1) + 1
        self._columns = (self._count + self._rows - 1) // self._rows
        self.epoch_steps = self._count // batch

    def examples(self, step: int) -> list[tuple[int, int]]:
        """Returns a step's batch. Each example is the index of a data set, and a position in that set."""
        epoch, within = divmod(step, self.epoch_steps)
        keys = np.frombuffer(hashlib.sha512(b"grt order: %d %d" % (self._seed, epoch)).digest(), "<u8")
        places = np.arange(within * self._batch, (within + 1) * self._batch, dtype=np.uint64)
        numbers = self._shuffled(places, keys)
        while (outside := numbers >= self._count).any():  # The grid has a few more cells than examples.
            numbers[outside] = self._shuffled(numbers[outside], keys)
        sets = np.searchsorted(self._starts, numbers, "right") - 1
        return list(zip(sets.tolist(), (numbers - self._starts[sets]).tolist(), strict=True))

    def _shuffled(self, cells: _Numbers, keys: _Numbers) -> _Numbers:
        """Permutes a grid's cells by a Feistel network, whose rounds rotate the columns and then the rows."""
        row, column = np.divmod(cells, self._columns)
        for down, across in keys.reshape(-1, 2):
            row = (row + _mixed(column ^ down)) % self._rows
            column = (column + _mixed(row ^ across)) % self._columns
        return np.asarray(row * self._columns + column, np.uint64)


def _mixed(x: _Numbers) -> _Numbers:
    """Hashes with SplitMix64's constants. The result has 48 bits, so that a sum with it cannot wrap."""
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        x = (x ^ (x >> np.uint64(shift))) * np.uint64(factor)
    return x >> np.uint64(16)
