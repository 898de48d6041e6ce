"""Gives the numpy engine the types that shaders name.

numpy has no bfloat16. ml_dtypes adds it, and is imported only once a shader needs it, so that a TEE starts
without. That type only stores numbers here: all arithmetic on it, and each cast, goes through float32.
"""

import functools
import importlib
from typing import Any

import numpy as np
from numpy.typing import NDArray


@functools.cache
def numpy_type(dtype: str) -> np.dtype[Any]:
    if dtype == "bfloat16":
        importlib.import_module("ml_dtypes")  # This teaches numpy the name.
    return np.dtype(dtype)


def computable(array: NDArray[Any]) -> NDArray[Any]:
    """Converts bfloat16 to float32. Other types stay as they are."""
    return array.astype(np.float32) if array.dtype.type.__name__ == "bfloat16" else array


def converted(array: NDArray[Any], dtype: str) -> NDArray[Any]:
    """Returns the array in a shader's type, as the `cast` instruction does."""
    wanted = numpy_type(dtype)
    if array.dtype == wanted:
        return array
    source = array.astype(np.float32, copy=False) if dtype == "bfloat16" else computable(array)
    return source.astype(wanted, copy=False)
