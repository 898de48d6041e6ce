"""The numpy engine's exact product of matrices of bytes."""

import numpy as np

from gpuspec.shaders import IntegerProduct, Shape
from simgpu.engine.reference.elementwise import Array


def product(
    main_op: IntegerProduct, a: Array, b: Array, a_zero: Array, b_zero: Array, *, shape: Shape
) -> Array:
    """Multiplies in double precision, which is exact for any depth that fits in memory."""
    if not all(operand.dtype in (np.int8, np.uint8) for operand in (a, b, a_zero, b_zero)):
        raise TypeError("an integer product takes bytes")
    if main_op.packed:
        panels, words, panel, word = b.shape
        b = b.transpose(1, 3, 0, 2).reshape(words * word, panels * panel)[: a.shape[-1], : shape[-1]]
    sums = (a.astype(np.float64) - a_zero) @ (b.astype(np.float64) - b_zero)
    return np.asarray(sums.astype(np.int64).astype(np.int32))
