"""Chooses the records of a data set that are scored, and not trained on.

The records are cut into runs of equal length, and one of each run is held out, so a sorted file gives up the
same share of each class. Its place in the run moves by the golden ratio from one run to the next, so a file
whose classes take turns does too. The choice depends on nothing but the share and a record's number.
"""

import contextlib
from fractions import Fraction

import numpy as np

from grt.errors import InputError
from grt.tensors.arrays import Array

_MAX_DENOMINATOR = 1_000_000
_GOLDEN, _ROOT_TWO = 0x9E3779B9, 0x6A09E667  # their fractional parts, times 2 ** 32

Share = float | str  # such as 0.1 or "10%"


def parse_share(share: Share) -> Fraction:
    """Returns the share as a fraction, from 0 up to but not including 1."""
    text = str(share).strip().replace(",", ".")
    with contextlib.suppress(ValueError, OverflowError):
        value = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
        fraction = Fraction(value).limit_denominator(_MAX_DENOMINATOR)
        if value == 0 or 0 < fraction < 1:
            return fraction
    raise InputError(f"the share to hold out must lie between 0 and 1, such as 0.1 or 10%, not {share!r}")


def is_held_out(records: Array, share: Fraction) -> Array:
    """Returns, for each of these records' numbers, whether that record is held out."""
    if not share:
        return np.zeros(len(records), bool)
    held, of = share.numerator, share.denominator
    records = records.astype(np.int64)
    if held > 1:  # Runs then differ in length, so each group of `of` records is rotated to even that out.
        group = records // of
        records = group * of + (records + _spread(group, _ROOT_TWO, of)) % of
    run = records * held // of
    start, end = -(-run * of // held), -(-(run + 1) * of // held)
    return np.asarray(records == start + _spread(run + 1, _GOLDEN, end - start))


def _spread(numbers: Array, step: int, limit: Array | int) -> Array:
    """Returns a place below `limit` for each number. Those of successive numbers cover the range evenly."""
    phase = numbers.astype(np.uint32) * np.uint32(step)
    return np.asarray(phase.astype(np.int64) * limit >> 32)
