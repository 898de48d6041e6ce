"""Converts users' values to arrays, and describes arrays in messages."""

import functools
import importlib
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from grt.errors import InputError

Array = NDArray[Any]

_NAMES_SHOWN = 12


def listing(names: Iterable[str]) -> str:
    """Returns the names, quoted and separated by commas, and cut short to fit a one-line message."""
    quoted = [repr(name) for name in names]
    more = f" and {len(quoted) - _NAMES_SHOWN} more" if len(quoted) > _NAMES_SHOWN else ""
    return (", ".join(quoted[:_NAMES_SHOWN]) or "none") + more


def require_known(noun: str, names: Iterable[str], known: Collection[str]) -> None:
    """Refuses names that a model does not have. `noun` says what they name, such as "input"."""
    if unknown := [name for name in names if name not in known]:
        raise InputError(f"the model has no {noun} {listing(unknown)}; it has {listing(known)}")


def shape_text(shape: Sequence[object]) -> str:
    """Returns a shape as `--shape` spells it, such as 1x3x224x224. An unknown size is a question mark."""
    return "x".join(map(_size_text, shape)) or "scalar"


def _size_text(size: object) -> str:
    if size is None:
        return "?"
    return repr(size) if isinstance(size, str) else str(size)


def is_float(dtype: np.dtype[Any]) -> bool:
    """Returns whether a type is one of floats. numpy does not count bfloat16 among those."""
    return dtype.kind == "f" or dtype.name == "bfloat16"


def as_array(name: str, value: ArrayLike) -> Array:
    """Returns the value of the input `name` as an array, and refuses anything but numbers and booleans."""
    try:
        array = np.asarray(value)
    except (ValueError, TypeError):
        raise InputError(f"input {name!r} is not a rectangular array") from None
    if array.dtype.kind not in "biu" and not is_float(array.dtype):
        raise InputError(f"input {name!r} must be an array of numbers, not of {array.dtype.name}")
    return array


def canonical(array: Array, dtype: str) -> Array:
    """Returns the array as the GPU takes it: of type `dtype`, little-endian and in C order."""
    with np.errstate(all="ignore"):
        return np.asarray(array, little_endian(dtype), order="C")


@functools.cache
def little_endian(dtype: str) -> np.dtype[Any]:
    # Importing ml_dtypes teaches numpy this name, and takes time that most commands can save.
    if dtype == "bfloat16":
        importlib.import_module("ml_dtypes")
    return np.dtype(dtype).newbyteorder("<")
