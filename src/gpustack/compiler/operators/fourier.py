"""Lowers ONNX's DFT and STFT operators to products with a matrix of sines and cosines.

The sums are in double precision, since they have many more terms than a fast Fourier transform's.
"""

import math

from gpuspec.sizes import minimum, upper
from gpustack.compiler.assumptions import at_most, require_fixed, same_shape
from gpustack.compiler.call import Call, one_axis
from gpustack.compiler.dtypes import FLOATS
from gpustack.compiler.ir import Tensor, Value, apply, cast, compare, index, remainder, stored, where
from gpustack.compiler.operators.matmul import product
from gpustack.compiler.spans import span
from gpustack.compiler.table import operator
from gpustack.compiler.views import reshape, select, transpose
from gpustack.skeleton import SkeletonError, UnsupportedOperator, tensor_size

MAX_LENGTH = 8192  # the matrix grows with its square
# The first and the middle bin of a real signal are real, so rounding errors would decide whether a negative
# one has the phase pi or -pi. Vocoders take that phase, and are trained with pi. Turning every result back by
# this much of a turn, far below single precision, settles it.
_LEAN = 2**-44


@operator("DFT", structural=(2,), sizes=(1,))
def fourier(call: Call) -> Value:
    x = call.input(0, FLOATS, min_rank=2)
    inverse = call.flag("inverse")
    onesided = call.flag("onesided")
    axis = one_axis(
        _read_integer(call, "axis", 2, -2) if call.opset >= 20 else call.integer("axis", 1), x.rank
    )
    require_fixed("the axis, and whether the signal is real or complex,", axis, x.shape[-1])
    if axis == x.rank - 1:
        raise SkeletonError("the last axis holds real and imaginary parts, and cannot be transformed")
    if onesided and x.shape[-1] != (2 if inverse else 1):
        raise UnsupportedOperator("with onesided=1, the signal must be real and its spectrum complex")
    size = x.shape[axis]
    length = _read_integer(call, "dft_length", 1, 2 * (size - 1) if inverse and onesided else size)
    order = [*range(axis), *range(axis + 1, x.rank - 1), axis, x.rank - 1]
    y = _transform(transpose(x, order), length, inverse, onesided, x.dtype)
    return transpose(y, [order.index(number) for number in range(x.rank)])


@operator("STFT", structural=(1,), sizes=(3,))
def short_time_fourier(call: Call) -> Value:
    x = call.input(0, FLOATS, min_rank=2)
    window = call.optional(2, FLOATS)
    onesided = call.flag("onesided", True)
    if x.rank == 2:  # PyTorch leaves out the last axis of a real signal
        x = reshape(x, (*x.shape, 1))
    require_fixed("whether the signal is real or complex", x.shape[-1])
    if x.rank != 3 or (onesided and x.shape[2] != 1):
        raise SkeletonError(f"a signal of shape {list(x.shape)} does not fit onesided={int(onesided)}")
    batch, samples, parts = x.shape
    step = _read_integer(call, "frame_step", 1, 0)
    length = _read_integer(call, "frame_length", 3, window.count if window else samples)
    require_fixed("frame_step", step)
    fits = at_most(1, length) and at_most(length, samples)
    if step < 1 or not fits or (window and not same_shape(window.shape, (length,))):
        raise SkeletonError(f"frames of {length}, {step} apart, do not fit the window or {samples} samples")
    shape = (batch, (samples - length) // step + 1, length, parts)
    tensor_size("float64", shape)  # refuses frames that are too large
    strides = (x.strides[0], x.strides[1] * min(step, upper(samples)), *x.strides[1:])
    frames = cast(Tensor(x.buffer, x.dtype, shape, strides, x.offset), "float64")
    if window:
        frames *= cast(reshape(window, (length, 1)), "float64")
    return _transform(frames, length, inverse=False, onesided=onesided, dtype=x.dtype)


def _read_integer(call: Call, name: str, position: int, default: int) -> int:
    """Takes a structural input that holds one integer."""
    given = call.size_list(name, position) or (default,)
    if len(given) != 1:
        raise SkeletonError(f"{name} must be one number")
    return given[0]


def _transform(x: Value, length: int, inverse: bool, onesided: bool, dtype: str) -> Value:
    """Returns the Fourier transform of `length` points along the second-last axis, as `dtype`.

    The last axis holds a real part, and for a complex signal an imaginary one.
    """
    if x.shape[-1] not in (1, 2) or not at_most(1, x.shape[-2]):
        raise SkeletonError(f"shape {list(x.shape)} is not that of a real or a complex signal")
    if not at_most(1, length) or upper(length) > MAX_LENGTH:
        raise SkeletonError(f"a transform must have from 1 to {MAX_LENGTH:,} points, not {length:,}")
    half = length // 2 + 1
    to_real = inverse and onesided
    taken = minimum(x.shape[-2], half if to_real else length)
    result_shape = (half if onesided and not inverse else length, 1 if to_real else 2)
    shape = (taken, x.shape[-1], *result_shape)
    source, source_part, target, target_part = (index(shape, axis) for axis in range(4))
    turns = cast(remainder(source * target, length), "float64") / (length if inverse else -length)
    if not inverse and dtype != "float64":
        turns -= _LEAN
    # Each of the four real factors of a complex product is a cosine, shifted by some quarter turns.
    matrix = apply("cos", (turns + cast(source_part - target_part, "float64") / 4) * math.tau)
    if to_real:  # a bin stands for its mirror image too, unless it is its own
        matrix = where(compare("equal", remainder(source * 2, length), 0), matrix, matrix * 2)
    rows = cast(select(x, x.rank - 2, span(0, taken)), "float64")
    flat = reshape(rows, (math.prod(x.shape[:-2]), taken * x.shape[-1]))
    y = product(flat, reshape(stored(matrix), (flat.shape[1], math.prod(result_shape))))
    return reshape(cast(y / length if inverse else y, dtype), (*x.shape[:-2], *result_shape))
