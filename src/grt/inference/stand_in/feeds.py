"""Converts the inputs that onnxruntime takes besides arrays: `OrtValue`s and Python lists."""

import contextlib
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from grt.errors import InputError
from grt.inference.stand_in.library import is_onnxruntimes
from grt.tensors.arrays import Array, as_array, canonical, is_float


def to_feed(name: str, value: Any, dtype: str | None) -> ArrayLike:
    """Returns the value for the input `name`, whose type is `dtype`, or None if there is no such input."""
    if is_onnxruntimes(value, "OrtValue"):
        if not value.is_tensor():
            raise InputError(f"the OrtValue for input {name!r} is not a dense tensor; give it as an array")
        return as_array(name, value.numpy())
    if dtype and type(value) in (list, tuple, bool, int, float):
        return _from_python(name, value, dtype)
    return as_array(name, value)


def _from_python(name: str, value: Any, dtype: str) -> Array:
    """Converts Python's numbers to an input's type. Floats may be rounded, and nothing else may change."""
    given = as_array(name, value)
    if given.dtype == dtype:
        return given
    if is_float(given.dtype) and "float" in dtype:
        rounded = canonical(given, dtype)
        if np.array_equal(np.isfinite(given), np.isfinite(rounded)):
            return rounded
    else:
        # In a list with floats, numpy has rounded large integers. Python's own numbers compare exactly.
        exact = np.array(value, object)
        with contextlib.suppress(OverflowError, ValueError):
            converted = canonical(exact, dtype)
            if np.array_equal(exact, converted.astype(object)):
                return converted
    raise InputError(
        f"input {name!r} is {dtype}, which cannot hold all the numbers that it was given; "
        "convert them yourself, and give an array"
    )
