"""Translates a shader's elementwise program for the C, which computes in floats and int32s."""

import ctypes
import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from gpuspec.shaders import Instruction
from simgpu.engine.cpu import abi
from simgpu.engine.cpu.address_spans import Unplanned, require

_UNARY = abi.OPS[abi.OPS.index("neg") : abi.OPS.index("from int32")]
_BINARY = (*abi.OPS[abi.OPS.index("add") : abi.OPS.index("add int32")], "and", "or")
_ARITIES = dict.fromkeys(_UNARY, 1) | dict.fromkeys(_BINARY, 2) | {"where": 3}
_COMPARISONS = ("equal", "less", "less_equal")
_LOGIC = {"and": "min", "or": "max"}
_EXACT = ("float32", "bool", "int8", "uint8")  # a float holds any value of these


class EpilogueStep(NamedTuple):
    op: str
    args: tuple[int, ...] = ()
    immediate: float = 0


class Epilogue(NamedTuple):
    steps: tuple[EpilogueStep, ...]  # the last gives the result
    code: ctypes.Array[abi.CInstruction]


def translate(
    program: tuple[Instruction, ...], inputs: tuple[str, ...], output: str, headed: bool
) -> Epilogue:
    """`inputs` and `output` are types. Whatever would not give the reference's result is unplanned."""
    return _translate(
        program, inputs, output, headed, tuple(math.copysign(1, it.immediate) for it in program)
    )


@lru_cache(1024)
def _translate(
    program: tuple[Instruction, ...], inputs: tuple[str, ...], output: str, headed: bool, _signs: object
) -> Epilogue:
    """The signs are for the cache, to which 0.0 and -0.0 are equal."""
    require(program and program[-1].dtype == output)
    steps: list[EpilogueStep] = []
    numbers: list[int] = []

    def emit(op: str, *args: int, immediate: float = 0) -> int:
        steps.append(EpilogueStep(op, args, immediate))
        return len(steps) - 1

    def cast(value: int, source: str, target: str) -> int:
        if source == target:
            return value
        # An int64 is loaded as a float, and an int32 loses bits in one.
        require(target in (*_EXACT, "int32") and (source not in ("int32", "int64") or target == "float32"))
        if source == "int32":
            return emit("from int32", value)
        if target == "bool":
            return emit("equal", emit("equal", value, zero := emit("constant")), zero)
        return value if target == "float32" else emit(f"to {target}", value)

    for position, it in enumerate(program):
        require(all(0 <= arg < position for arg in it.args))
        args, types = tuple(numbers[arg] for arg in it.args), [program[arg].dtype for arg in it.args]
        if it.op == "cast":
            require(len(args) == 1)
            numbers.append(cast(args[0], types[0], it.dtype))
        elif it.op == "not":
            require(types == ["bool"] and it.dtype == "bool")
            numbers.append(emit("equal", args[0], emit("constant")))
        else:
            step = _step(it, args, types, inputs, headed)
            numbers.append(emit(step.op, *step.args, immediate=step.immediate))
    require(numbers[-1] == len(steps) - 1 and len(steps) <= abi.MAX_VALUES and output in (*_EXACT, "int32"))
    return Epilogue(tuple(steps), _encode(steps))


def _step(
    it: Instruction, args: tuple[int, ...], types: list[str], inputs: tuple[str, ...], headed: bool
) -> EpilogueStep:
    if it.op == "head":
        require(headed and it.dtype == "float32")
        return EpilogueStep("head")
    if it.op == "load":
        require(it.immediate in range(len(inputs)) and inputs[int(it.immediate)] == it.dtype in abi.TYPES)
        return EpilogueStep("load", immediate=int(it.immediate))
    if it.op == "constant":
        require(it.dtype == "float32" or (it.dtype in _EXACT and it.immediate in (0, 1)))
        return EpilogueStep("constant", immediate=it.immediate)
    require(len(args) == _ARITIES.get(it.op))
    if it.op in _LOGIC:
        require({*types, it.dtype} == {"bool"})
    elif it.op in _COMPARISONS:
        require(it.dtype == "bool" and set(types) <= set(_EXACT))
    elif it.op == "where":
        require(types == ["bool", it.dtype, it.dtype] and it.dtype in (*_EXACT, "int32"))
    elif {*types, it.dtype} == {"int32"} and it.op in ("add", "sub", "mul"):
        return EpilogueStep(f"{it.op} int32", args)
    elif {*types, it.dtype} != {"float32"}:
        raise Unplanned
    return EpilogueStep(_LOGIC.get(it.op, it.op), args)


def _encode(steps: Sequence[EpilogueStep]) -> ctypes.Array[abi.CInstruction]:
    """Values that are no longer needed lend their room to later ones, which keeps all in the cache."""
    last_use = {arg: position for position, step in enumerate(steps) for arg in step.args}
    free = list(reversed(range(abi.MAX_VALUES)))
    code = (abi.CInstruction * len(steps))()
    for position, step in enumerate(steps):
        args = (
            (*step.args, *step.args[:1] * 2)[:3]
            if step.args
            else (int(step.op == "load" and step.immediate),)
        )
        code[position] = abi.CInstruction(abi.OPS.index(step.op), free.pop(), args, step.immediate)
        free += [code[arg].target for arg in set(step.args) if last_use[arg] == position]
    return code


_UNBOUNDED = (ctypes.c_float * 2)(-math.inf, math.inf)


def find_shortcut(program: Epilogue, views: ctypes.Array[abi.CView]) -> abi.CShortcut:
    """Matches head + bias + residual, clamped from below and then from above, backward from the result."""
    steps = program.steps
    shortcut = abi.CShortcut(low=ctypes.addressof(_UNBOUNDED), high=ctypes.addressof(_UNBOUNDED) + 4)
    parts = ["bias", "residual", "low", "high"]
    step = steps[-1]
    while step.op != "head":
        if step.op not in ("add", "max", "min"):
            return abi.CShortcut()
        inner, other = sorted(step.args, key=lambda arg: steps[arg].op in ("load", "constant"))
        part, address = _role(step.op, program, other, views)
        if part not in parts:
            return abi.CShortcut()
        setattr(shortcut, part, address)
        del parts[parts.index(part) :]
        step = steps[inner]
    shortcut.applies = True
    return shortcut


def _role(op: str, program: Epilogue, number: int, views: ctypes.Array[abi.CView]) -> tuple[str, int]:
    step, bound = program.steps[number], {"max": "low", "min": "high"}.get(op, "")
    if step.op == "constant":
        return bound, ctypes.addressof(program.code[number]) + abi.CInstruction.constant.offset
    if step.op != "load" or (view := views[int(step.immediate)]).type != abi.TYPES["float32"]:
        return "", 0
    if view.column_step != (not bound):
        return "", 0
    if not any(view.row_steps):
        return bound or "bias", view.data
    return "" if bound else "residual", ctypes.addressof(view)
