"""Translates an elementwise program with 64-bit integers into code for `kernels/wide.c`.

That kernel takes the programs that `epilogue` refuses, as long as they use only the types and the operations
of arithmetic on positions: no main op, and no float64.
"""

import ctypes
from collections.abc import Sequence
from typing import NamedTuple, cast

import numpy as np

from gpuspec.shaders import Instruction
from gpuspec.sizes import varies
from simgpu.engine.cpu import abi
from simgpu.engine.cpu.address_spans import require
from simgpu.engine.cpu.template import drafted
from simgpu.engine.reference.dtypes import converted

_INTEGERS = ("int32", "int64")
_NUMBERS = (*_INTEGERS, *abi.FLOAT_TYPES)
# Each operation's number of arguments, and the types that these may have.
_SIGNATURES: dict[str, tuple[int, Sequence[str]]] = {
    **dict.fromkeys(("add", "sub", "mul", "div", "max", "min"), (2, _NUMBERS)),
    **dict.fromkeys(("mod", "fmod"), (2, _INTEGERS)),
    **dict.fromkeys(("neg", "abs"), (1, _NUMBERS)),
    **dict.fromkeys(("equal", "less", "less_equal"), (2, abi.WIDE_TYPES)),
    **dict.fromkeys(("and", "or", "xor"), (2, ("bool", *_INTEGERS))),
    **dict.fromkeys(("floor", "ceil", "sqrt", "log"), (1, abi.FLOAT_TYPES)),
    "not": (1, ("bool", *_INTEGERS)),
    "cast": (1, abi.WIDE_TYPES),
}


class WideProgram(NamedTuple):
    """A translated program. After the shader's inputs, it reads one view for each of `index_axes`."""

    fields: abi.CWideProgram  # It keeps its steps alive.
    index_axes: list[int]


def translate_wide(
    program: Sequence[Instruction], inputs: Sequence[str], output: str, rank: int
) -> WideProgram:
    """Returns the program for the C, or raises `UnsupportedInC`. `inputs` and `output` are dtypes."""
    require(0 < len(program) <= abi.MAX_VALUES and program[-1].dtype == output)
    code = (abi.CWideInstruction * abi.MAX_STEPS)()
    numbers: list[int] = []  # of the step that gives each instruction's value
    index_axes: list[int] = []
    length = 0

    def emit(op: str, dtype: str, args: Sequence[int] = (), constant: int = 0) -> int:
        nonlocal length
        code[length] = abi.CWideInstruction(abi.WIDE_OPS.index(op), abi.WIDE_TYPES.index(dtype), tuple(args))
        if varies(constant):
            address = ctypes.addressof(code[length]) + abi.CWideInstruction.constant.offset
            drafted().blanks.append((address, constant))
        else:
            code[length].constant = constant
        length += 1
        return length - 1

    for position, step in enumerate(program):
        require(step.dtype in abi.WIDE_TYPES and all(0 <= arg < position for arg in step.args))
        immediate = cast(int, step.immediate)
        if step.op == "load":
            require(
                type(immediate) is int and 0 <= immediate < len(inputs) and inputs[immediate] == step.dtype
            )
            numbers.append(emit("load", step.dtype, [immediate]))
        elif step.op == "index":
            require(type(immediate) is int and 0 <= immediate < rank and step.dtype == "int64")
            numbers.append(emit("load", "int64", [len(inputs) + len(index_axes)]))
            index_axes.append(immediate)
        elif step.op == "constant" and varies(immediate):
            numbers.append(emit("cast", step.dtype, [emit("constant", "int64", constant=immediate)]))
        elif step.op == "constant":
            numbers.append(emit("constant", step.dtype, constant=_bits(immediate, step.dtype)))
        else:
            _check_types(step, [program[arg].dtype for arg in step.args])
            numbers.append(emit(step.op, step.dtype, [numbers[arg] for arg in step.args]))
    return WideProgram(abi.CWideProgram(length, code), index_axes)


def _check_types(step: Instruction, types: list[str]) -> None:
    if step.op == "where":
        require(types == ["bool", step.dtype, step.dtype])
        return
    arity, allowed = _SIGNATURES.get(step.op, (0, ()))
    require(arity and len(types) == arity and len(set(types)) == 1 and types[0] in allowed)
    is_comparison = step.op in ("equal", "less", "less_equal")
    require(step.op == "cast" or step.dtype == ("bool" if is_comparison else types[0]))


def _bits(number: float, dtype: str) -> int:
    """Returns a constant as the kernel holds it, after the cast that the numpy engine would give it."""
    with np.errstate(all="ignore"):
        value = converted(np.asarray(number), dtype)
    return int(value.astype(np.float32).view(np.uint32) if dtype in abi.FLOAT_TYPES else value)
