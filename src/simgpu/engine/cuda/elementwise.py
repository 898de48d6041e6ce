"""Evaluates a shader's epilogue, the elementwise program that follows its main op, for the cuda engine.

Each instruction is one or more PyTorch operations. The results must be the numpy engine's, so numpy's rules
of promotion decide the type in which an operation works. Operations on integers and booleans are in
`integers`.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from gpuspec.shaders import ITEM_SIZES, Instruction, Shape
from simgpu.engine.cuda import integers
from simgpu.engine.cuda.card import Card
from simgpu.engine.cuda.values import CudaValue, bitcast, cast, from_stored, ordered, require
from simgpu.engine.reference.elementwise import OPERATIONS

# PyTorch has these operations under the names that shaders give them.
_SAME_NAME = (
    *("exp", "expm1", "log", "log1p", "sqrt", "erf", "pow", "abs", "neg", "floor", "ceil", "round", "fmax"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "tanh", "asinh", "acosh", "atanh"),
    *("add", "sub", "mul", "div"),
)
_ON_FLOATS: dict[str, Callable[..., Tensor]] = {name: getattr(torch, name) for name in _SAME_NAME}
_ON_FLOATS |= {"max": torch.maximum, "min": torch.minimum}
_COMPARISONS = {"equal": torch.eq, "less": torch.lt, "less_equal": torch.le}


def _fmod(a: Tensor, b: Tensor) -> Tensor:
    """Returns fmod(a, b), in stages, since PyTorch's CPU kernel fails if the quotient overflows."""
    multiple = b * 2.0**700
    return a.fmod(multiple * 2.0**700).fmod(multiple).fmod(b)


def _mod(a: Tensor, b: Tensor) -> Tensor:
    rest = _fmod(a, b)
    return torch.where((rest != 0) & ((rest < 0) != (b < 0)), rest + b, rest).copysign(b)


# PyTorch's single precision overflows too early in these.
_IN_DOUBLE = {"mod": _mod, "fmod": _fmod, "sinh": torch.sinh, "cosh": torch.cosh}


def evaluate(
    program: Sequence[Instruction],
    main_result: CudaValue | None,
    inputs: Sequence[CudaValue],
    shape: Shape,
    card: Card,
    out: Tensor | None,
) -> CudaValue:
    """Runs the program and returns its last value, which broadcasts to `shape`.

    If `out` is given, the last operation may write straight into it.
    """
    last_use = {arg: position for position, step in enumerate(program) for arg in step.args}
    values: dict[int, CudaValue] = {}
    for position, step in enumerate(program):
        require(step.dtype in ITEM_SIZES)
        args = [values[arg] for arg in step.args]
        if step.op == "head" and main_result:  # the stored name for the main op's result
            value = main_result
        elif step.op == "load":
            value = inputs[int(step.immediate)]
        elif step.op == "constant":
            value = _constant(step, card)
        elif step.op == "index":
            axis = int(step.immediate)
            counts = torch.arange(shape[axis], device=card.device)
            value = CudaValue(counts.reshape(shape[axis], *[1] * (len(shape) - axis - 1)), "int64")
        elif step.op == "bitcast":
            value = bitcast(args[0], step.dtype)
        elif step.op == "cast":
            (value,) = args
        else:
            value = _apply(step.op, args, out if position == len(program) - 1 else None)
        values[position] = cast(value, step.dtype)
        for arg in step.args:
            if last_use[arg] == position:
                values.pop(arg, None)
    return values[len(program) - 1]


def _constant(step: Instruction, card: Card) -> CudaValue:
    if step.dtype == "bfloat16":  # The caller rounds it.
        return _constant(Instruction(step.op, "float32", (), step.immediate), card)
    with np.errstate(all="ignore"):
        number = np.asarray(step.immediate).astype(step.dtype)
    if step.dtype == "bool":
        return CudaValue(card.constant(number), step.dtype)
    if step.dtype in ("uint16", "uint32", "uint64"):
        number = number.view(step.dtype.removeprefix("u"))
    return from_stored(card.constant(number), step.dtype)


@lru_cache(1024)
def _working_type(op: str, dtypes: tuple[str, ...]) -> str:
    """Returns the dtype in which numpy would compute this operation on arguments of these dtypes."""
    if op in _COMPARISONS:
        common = np.result_type(*dtypes)
        # int64 with uint64 promotes to a float, in which a comparison would not be exact.
        require(common.kind != "f" or any("float" in dtype for dtype in dtypes))
        return str(common)
    operation = OPERATIONS[op]
    require(len(dtypes) == getattr(operation, "nin", len(dtypes)))
    return str(np.asarray(operation(*(np.zeros(0, dtype) for dtype in dtypes))).dtype)


def _apply(op: str, args: Sequence[CudaValue], out: Tensor | None) -> CudaValue:
    args = [cast(arg, "float32") if arg.dtype == "bfloat16" else arg for arg in args]
    dtype = _working_type(op, tuple(arg.dtype for arg in args))
    if op == "where":
        condition, yes, no = map(cast, args, ("bool", dtype, dtype))
        return CudaValue(torch.where(condition.tensor, yes.tensor, no.tensor), dtype)
    if op == "pow" and not dtype.startswith("float"):
        return integers.power(*args)
    args = [cast(arg, dtype) for arg in args]
    if op in _COMPARISONS:
        return CudaValue(_COMPARISONS[op](*map(ordered, args)), "bool")
    if not dtype.startswith("float"):
        return integers.apply(op, *args)
    tensors = [arg.tensor for arg in args]
    if op in _IN_DOUBLE:
        return cast(CudaValue(_IN_DOUBLE[op](*(tensor.double() for tensor in tensors)), "float64"), dtype)
    if op == "pow" and tensors[1].numel() == 1 and dtype != "float16":
        # numpy takes a power of 0.5 as a square root, which differs from pow at -0 and -inf.
        base, exponent = tensors
        return CudaValue(torch.where(exponent == 0.5, base.sqrt(), base.pow(exponent)), dtype)
    if out is not None and dtype == "float32":
        return CudaValue(_ON_FLOATS[op](*(tensor.expand(out.shape) for tensor in tensors), out=out), dtype)
    return CudaValue(_ON_FLOATS[op](*tensors), dtype)
