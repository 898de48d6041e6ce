"""Defines the size table: the 64-bit cells in GPU memory through which one recording serves many shapes.

Before each run the TEE clears the table, and writes the seed and the inputs' sizes. Jobs then write the sizes
that depend on data, and those of the outputs. A job that finds a size out of range fills the first four
cells, after which no job that uses the table runs.

Recordings depend on this layout.
"""

from typing import NamedTuple

import msgspec

CELL_SIZE = 8
MAX_CELLS = 8192

FAILED_CHECK = 0  # the number of the check that failed, or 0
FAILED_VALUE = 1  # the size that it found
FAILED_LOW = 2  # the least and the greatest size that it allows
FAILED_HIGH = 3
SEED = 4  # of the random numbers
RUN = 5  # counts the runs since the seed was set, so that each draws other numbers
FIRST_SIZE = 6

NO_LIMIT = (1 << 63) - 1  # the `high` of a check that has no upper end; its negative is the `low`


def clamp_to_cell(value: int) -> int:
    return max(-NO_LIMIT, min(value, NO_LIMIT))


class FailedCheck(NamedTuple):
    """The table's first four cells, after a check has failed."""

    number: int
    value: int
    low: int
    high: int


class TableLayout(msgspec.Struct, array_like=True, frozen=True, forbid_unknown_fields=True):
    """What the TEE must know of one program's table.

    In the shapes of the inputs and the outputs, -N stands for the size in cell N.
    """

    cells: int
    input_ranges: tuple[tuple[int, int], ...]  # the limits of each cell from `FIRST_SIZE` on
    inputs: tuple[tuple[int, ...], ...]
    outputs: tuple[tuple[int, ...], ...]

    def is_consistent(self) -> bool:
        """Returns whether every cell that it names exists, and each one of an input has a range."""
        first_other = FIRST_SIZE + len(self.input_ranges)
        return (
            first_other <= self.cells <= MAX_CELLS
            and all(0 <= low <= high <= NO_LIMIT for low, high in self.input_ranges)
            and all(axis >= 0 or FIRST_SIZE <= -axis < first_other for axes in self.inputs for axis in axes)
            and all(axis >= 0 or FIRST_SIZE <= -axis < self.cells for axes in self.outputs for axis in axes)
        )
