"""Converts users' values to arrays, and describes arrays in messages."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from grt.errors import InputError

Array = NDArray[Any]

_NAMES_SHOWN = 12


def listing(names: Iterable[str]) -> str:
    """Names for a one-line message."""
    quoted = [repr(name) for name in names]
    more = f" and {len(quoted) - _NAMES_SHOWN} more" if len(quoted) > _NAMES_SHOWN else ""
    return (", ".join(quoted[:_NAMES_SHOWN]) or "none") + more


def shape_text(shape: Sequence[int | str | None]) -> str:
    """As `--shape` spells it."""
    sizes = ("?" if size is None else repr(size) if isinstance(size, str) else str(size) for size in shape)
    return "x".join(sizes) or "scalar"


def as_array(name: str, value: ArrayLike) -> Array:
    try:
        array = np.asarray(value)
    except (ValueError, TypeError):
        raise InputError(f"input {name!r} is not a rectangular array") from None
    if array.dtype.kind not in "biuf":
        raise InputError(f"input {name!r} must be an array of numbers, not of {array.dtype.name}")
    return array


def canonical(array: Array, dtype: str) -> Array:
    """As the GPU takes it: little-endian, in C order."""
    with np.errstate(all="ignore"):
        return np.asarray(array, little_endian(dtype), order="C")


@functools.cache
def little_endian(dtype: str) -> np.dtype[Any]:
    return np.dtype(dtype).newbyteorder("<")
