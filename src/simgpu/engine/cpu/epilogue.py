"""Translates a shader's epilogue (its elementwise program) into code for `kernels/epilogue.c`.

A shader's instructions have many types, but the C computes only in floats and int32s. A program is translated
only if that gives the numpy engine's result. So an instruction on floats of 16 bits is computed in single
precision, and then rounded. The planner also asks here whether a program fits the C's fast path.
"""

import ctypes
import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from gpuspec.shaders import NARROW_FLOATS, Instruction
from gpuspec.sizes import varies
from simgpu.engine.cpu import abi
from simgpu.engine.cpu.address_spans import UnsupportedInC, require
from simgpu.engine.cpu.fused_steps import EpilogueStep, fuse_steps
from simgpu.engine.reference.dtypes import converted

_UNARY = abi.OPS[abi.OPS.index("neg") : abi.OPS.index("from int32")]
_BINARY = (*abi.OPS[abi.OPS.index("add") : abi.OPS.index("add int32")], "and", "or")
_ARITIES = dict.fromkeys(_UNARY, 1) | dict.fromkeys(_BINARY, 2) | {"where": 3}
_COMPARISONS = ("equal", "less", "less_equal")
_LOGIC = {"and": "min", "or": "max"}  # the C holds booleans as the floats 0 and 1
_EXACT = (*abi.FLOAT_TYPES, "bool", "int8", "uint8")  # a float holds any value of these
# Given values that 16 bits can hold, these give another.
_NEVER_ROUNDED = ("load", "where", "max", "min", "fmax", "neg", "abs", "floor", "ceil", "round")


class Epilogue(NamedTuple):
    """A translated program, as steps for the planner to inspect and as code for the C."""

    steps: tuple[EpilogueStep, ...]  # the last gives the result
    code: ctypes.Array[abi.CInstruction]


def translate(
    program: tuple[Instruction, ...], inputs: tuple[str, ...], output: str, head: str | None
) -> Epilogue:
    """Returns the program for the C, or raises `UnsupportedInC`.

    `inputs` and `output` are dtypes, and so is `head`, of the main op's result, if there is one.
    """
    signs = tuple(math.copysign(1, step.immediate) for step in program if step.immediate == 0)
    return _translate(program, inputs, output, head, signs)


@lru_cache(1024)
def _translate(
    program: tuple[Instruction, ...], inputs: tuple[str, ...], output: str, head: str | None, _signs: object
) -> Epilogue:
    """Does the work of `translate`. `_signs` only extends the cache's key, in which 0.0 equals -0.0."""
    require(program and program[-1].dtype == output)
    steps: list[EpilogueStep] = []
    step_numbers: list[int] = []  # the step that gives each instruction's value

    def emit(op: str, *args: int, immediate: float = 0) -> int:
        steps.append(EpilogueStep(op, args, immediate))
        return len(steps) - 1

    def cast(value: int, source: str, target: str) -> int:
        if source == target:
            return value
        # An int64 is loaded as a float, and an int32 loses bits in one.
        require(
            target in (*_EXACT, "int32") and (source not in ("int32", "int64") or target in abi.FLOAT_TYPES)
        )
        if source == "int32":
            value = emit("from int32", value)
        if target == "bool":
            zero = emit("constant")
            return emit("equal", emit("equal", value, zero), zero)
        return value if target == "float32" else emit(f"to {target}", value)

    for position, instruction in enumerate(program):
        require(all(0 <= arg < position for arg in instruction.args))
        args = tuple(step_numbers[arg] for arg in instruction.args)
        types = [program[arg].dtype for arg in instruction.args]
        if instruction.op == "cast":
            require(len(args) == 1)
            step_numbers.append(cast(args[0], types[0], instruction.dtype))
        elif instruction.op == "not":
            require(types == ["bool"] and instruction.dtype == "bool")
            step_numbers.append(emit("equal", args[0], emit("constant")))
        else:
            step = _translate_instruction(instruction, args, types, inputs, head)
            value = emit(step.op, *step.args, immediate=step.immediate)
            if instruction.dtype in NARROW_FLOATS and not _is_rounded(step):
                value = emit(f"to {instruction.dtype}", value)
            step_numbers.append(value)
    require(step_numbers[-1] == len(steps) - 1 and output in (*_EXACT, "int32"))
    if output in NARROW_FLOATS and steps[-1] == EpilogueStep(f"to {output}", (len(steps) - 2,)):
        steps.pop()  # The store rounds.
    require(len(steps) <= abi.MAX_STEPS)
    steps = fuse_steps(steps)
    return Epilogue(tuple(steps), _encode(steps))


def forget_programs() -> None:
    """Empties the cache of translations, whose constants may be the sizes of a run."""
    _translate.cache_clear()


def _is_rounded(step: EpilogueStep) -> bool:
    """Returns whether the step for an instruction on floats of 16 bits gives a value that they can hold."""
    if step.op == "constant":
        return not varies(step.immediate)
    return step.op in _NEVER_ROUNDED


def _translate_instruction(
    instruction: Instruction,
    args: tuple[int, ...],
    types: list[str],
    inputs: tuple[str, ...],
    head: str | None,
) -> EpilogueStep:
    """Returns the one step that does what the instruction does, given its arguments' steps and dtypes."""
    op, dtype, immediate = instruction.op, instruction.dtype, instruction.immediate
    if op == "head":  # the stored name for the main op's result
        require(dtype == head or (head == "float32" and dtype in NARROW_FLOATS))
        return EpilogueStep("head")
    if op == "load":
        require(immediate in range(len(inputs)) and inputs[int(immediate)] == dtype and dtype in abi.TYPES)
        return EpilogueStep("load", immediate=int(immediate))
    if op == "constant":
        require(dtype in abi.FLOAT_TYPES or (dtype in _EXACT and immediate in (0, 1)))
        if dtype in NARROW_FLOATS and not varies(immediate):
            with np.errstate(over="ignore"):
                immediate = float(converted(np.asarray(immediate), dtype))
        return EpilogueStep("constant", immediate=immediate)
    require(len(args) == _ARITIES.get(op))
    if op in _LOGIC:
        require({*types, dtype} == {"bool"})
    elif op in _COMPARISONS:
        require(dtype == "bool" and set(types) <= set(_EXACT))
    elif op == "where":
        require(types == ["bool", dtype, dtype] and dtype in (*_EXACT, "int32"))
    elif op == "pow":  # The exponent takes the base's type. The compiler widens a base of 16 bits.
        require(types[0] == dtype == "float32" and types[1] in (*_EXACT, "int64"))
    elif {*types, dtype} == {"int32"} and op in ("add", "sub", "mul"):
        return EpilogueStep(f"{op} int32", args)
    elif set(types) != {dtype} or dtype not in abi.FLOAT_TYPES:
        raise UnsupportedInC
    return EpilogueStep(_LOGIC.get(op, op), args)


def _encode(steps: Sequence[EpilogueStep]) -> ctypes.Array[abi.CInstruction]:
    """Returns the steps as C instructions, each with a buffer for its value.

    A buffer is reused once its value is no longer needed, which keeps them all in the cache.
    """
    last_use = {arg: position for position, step in enumerate(steps) for arg in step.args}
    free = list(reversed(range(abi.MAX_VALUES)))
    code = (abi.CInstruction * len(steps))()
    for position, step in enumerate(steps):
        if step.args:  # the C always reads three, so the first fills the unused places
            args = (*step.args, step.args[0], step.args[0])[:3]
        elif step.op == "load":
            args = (int(step.immediate),)
        else:
            args = (0,)
        require(free)
        constant = 0 if varies(step.immediate) else step.immediate  # A template fills in a size.
        code[position] = abi.CInstruction(abi.OPS.index(step.op), free.pop(), args, constant)
        free += [code[arg].target for arg in set(step.args) if last_use[arg] == position]
    return code


_UNBOUNDED = (ctypes.c_float * 2)(-math.inf, math.inf)


def find_fast_path(program: Epilogue, views: ctypes.Array[abi.CView]) -> abi.CFastPath:
    """Returns the parts of a program that is min(max(main op + bias + residual, low), high).

    Any of the four parts may be absent. The match runs backward from the last step. For a program of another
    form, the result's `applies` is false.
    """
    steps = program.steps
    unbounded = ctypes.addressof(_UNBOUNDED)
    fast_path = abi.CFastPath(low=unbounded, high=unbounded + ctypes.sizeof(ctypes.c_float))
    parts = ["bias", "residual", "low", "high"]
    step = steps[-1]
    while step.op != "head":
        if step.op not in ("add", "max", "min"):
            return abi.CFastPath()
        inner, other = sorted(step.args, key=lambda arg: steps[arg].op in ("load", "constant"))
        part, address = _fast_path_part(step.op, program, other, views)
        if part not in parts:
            return abi.CFastPath()
        setattr(fast_path, part, address)
        del parts[parts.index(part) :]  # only earlier parts may come before this one
        step = steps[inner]
    fast_path.applies = True
    return fast_path


def _fast_path_part(
    op: str, program: Epilogue, number: int, views: ctypes.Array[abi.CView]
) -> tuple[str, int]:
    """Returns which field of the fast path step `number` fills as an argument of `op`, and its pointer.

    The field's name is empty if it can fill none.
    """
    step = program.steps[number]
    bound = {"max": "low", "min": "high"}.get(op, "")
    if step.op == "constant":
        return bound, ctypes.addressof(program.code[number]) + abi.CInstruction.constant.offset
    if step.op != "load":
        return "", 0
    view = views[int(step.immediate)]
    needed_step = 0 if bound else 1  # a bound is a single number, and an addend has dense rows
    if view.type != abi.TYPES["float32"] or view.column_step != needed_step:
        return "", 0
    if not any(view.row_steps):
        return bound or "bias", view.data
    if bound:
        return "", 0
    return "residual", ctypes.addressof(view)
