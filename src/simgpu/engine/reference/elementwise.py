"""Evaluates a shader's epilogue, the elementwise program that follows its main op, for the numpy engine.

Each instruction is one numpy operation on whole arrays, whose result is cast to the instruction's dtype.
`OPERATIONS` defines what the operations mean, for every engine.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpuspec.shaders import ITEM_SIZES, Instruction, Shape
from simgpu.engine.reference.dtypes import computable, converted, numpy_type

Array = NDArray[Any]

# erf(x) = tanh(x * P(x * x)), with P's coefficients, highest first, fitted for the least relative error
# on [0, 4]. Beyond that P only grows, so the result stays at 1. In single precision the error is below 3e-7.
_ERF_COEFFICIENTS = (
    1.41996541e-07,
    -5.67041012e-06,
    8.76462417e-05,
    -6.19801840e-04,
    -1.91817397e-04,
    1.02769052e-01,
    1.12837927,
)


def _erf(x: Array) -> Array:
    if x.dtype == np.float64:  # the formula is good only for single precision
        return np.asarray(np.vectorize(math.erf, otypes=[np.float64])(x))
    x = x.astype(np.float32, copy=False)
    square = x * x
    series = _ERF_COEFFICIENTS[0] * square
    for coefficient in _ERF_COEFFICIENTS[1:-1]:
        series += coefficient
        series *= square
    series += _ERF_COEFFICIENTS[-1]
    series *= x
    return np.asarray(np.tanh(series))


def _divide(a: Array, b: Array) -> Array:
    """Returns a / b. Integers round toward zero, and an integer divided by zero gives zero."""
    return np.asarray(a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b)


def _power(base: Array, exponent: Array) -> Array:
    if base.dtype.kind == "f":
        if exponent.size == 1 and exponent.item() == 3:  # as in Gelu; numpy is slow on negative bases
            return np.asarray(base * base * base)
        return np.asarray(base ** exponent.astype(base.dtype, copy=False))
    if exponent.dtype.kind == "f":
        return np.asarray(base**exponent)
    # numpy refuses an integer to a negative power, which is zero unless the base is 1 or -1.
    # uint64 wraps as any narrower type would, and also holds the magnitude of the most negative exponent.
    magnitude = (base.astype(np.uint64) ** np.abs(exponent).astype(np.uint64)).astype(base.dtype)
    return np.where((exponent < 0) & (np.abs(base) != 1), 0, magnitude)


OPERATIONS: dict[str, Callable[..., Any]] = {
    "cast": lambda x: x,
    "exp": np.exp,
    "sqrt": np.sqrt,
    "tanh": np.tanh,
    "erf": _erf,
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": _divide,
    "pow": _power,
    "max": np.maximum,
    "min": np.minimum,
    "abs": np.abs,
    "neg": np.negative,
    "log": np.log,
    "floor": np.floor,
    "ceil": np.ceil,
    "round": np.rint,
    "equal": np.equal,
    "less": np.less,
    "less_equal": np.less_equal,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "not": np.invert,
    "where": np.where,
    "xor": np.bitwise_xor,
    "shift_left": np.left_shift,  # a negative or too large count shifts every bit out
    "shift_right": np.right_shift,
    "fmax": np.fmax,  # unlike `max`, it ignores a NaN
    "mod": np.mod,  # has the divisor's sign
    "fmod": np.fmod,  # has the dividend's sign
    "expm1": np.expm1,
    "log1p": np.log1p,
    "sin": np.sin,
    "cos": np.cos,
    "tan": np.tan,
    "asin": np.arcsin,
    "acos": np.arccos,
    "atan": np.arctan,
    "sinh": np.sinh,
    "cosh": np.cosh,
    "asinh": np.arcsinh,
    "acosh": np.arccosh,
    "atanh": np.arctanh,
}


def evaluate(
    program: Sequence[Instruction], main_result: Array | None, inputs: Sequence[Array], shape: Shape
) -> Array:
    """Runs the program and returns its last value, which broadcasts to `shape`."""
    last_use = {arg: position for position, step in enumerate(program) for arg in step.args}
    values: dict[int, Array] = {}
    for position, step in enumerate(program):
        if step.dtype not in ITEM_SIZES:
            raise ValueError(f"no such type: {step.dtype}")
        if step.op == "head" and main_result is not None:  # the stored name for the main op's result
            value = main_result
        elif step.op == "load":
            value = _unbroadcast(inputs[int(step.immediate)])
        elif step.op == "constant":
            value = np.asarray(step.immediate)
        elif step.op == "index":
            axis = int(step.immediate)
            value = np.arange(shape[axis]).reshape(-1, *[1] * (len(shape) - axis - 1))
        elif step.op == "bitcast":
            value = values[step.args[0]].view(numpy_type(step.dtype))
        else:
            operation = OPERATIONS[step.op]
            # A ufunc would take an extra argument for its output, and write to it.
            if len(step.args) > getattr(operation, "nin", len(step.args)):
                raise ValueError(f"too many arguments for {step.op}")
            value = operation(*(computable(values[arg]) for arg in step.args))
        values[position] = converted(np.asarray(value), step.dtype)
        for arg in step.args:
            if last_use[arg] == position:
                values.pop(arg, None)
    return values[len(program) - 1]


def _unbroadcast(array: Array) -> Array:
    """Shrinks repeated axes to size 1, so that work on a bias is done once per channel."""
    slices = [slice(None) if stride else slice(1) for stride in array.strides]
    return array[(*slices, ...)]  # the ellipsis keeps a result of rank 0 an array
