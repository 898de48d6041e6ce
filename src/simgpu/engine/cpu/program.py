"""Translates a shader's elementwise program for the C, in which every value is a float."""

import ctypes
import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from gpuspec.shaders import Instruction
from simgpu.engine.cpu import abi
from simgpu.engine.cpu.spans import Unplanned, require

_ARITIES = {op: 3 if op == "where" else 2 if n < abi.OPS.index("neg") else 1 for n, op in enumerate(abi.OPS)}
_COMPARISONS = ("equal", "less", "less_equal")
_LOGIC = {"and": "min", "or": "max"}
_EXACT = ("float32", "bool", "int8", "uint8")  # a float holds any value of these


class Step(NamedTuple):
    op: str
    args: tuple[int, ...] = ()
    immediate: float = 0


class Program(NamedTuple):
    steps: tuple[Step, ...]  # the last gives the result
    code: ctypes.Array[abi.Instruction]


@lru_cache(1024)
def translate(
    program: tuple[Instruction, ...], inputs: tuple[str, ...], output: str, headed: bool
) -> Program:
    """`inputs` and `output` are types. Whatever would not give the reference's result is unplanned."""
    require(program and program[-1].dtype == output)
    steps: list[Step] = []
    numbers: list[int] = []

    def emit(*step: Step) -> int:
        steps.extend(step)
        return len(steps) - 1

    for position, it in enumerate(program):
        require(all(0 <= arg < position for arg in it.args))
        args, types = tuple(numbers[arg] for arg in it.args), [program[arg].dtype for arg in it.args]
        if it.op == "cast":
            require(len(args) == 1 and _is_free(program, position))
            numbers.append(args[0])
        elif it.op == "not":
            require(types == ["bool"] and it.dtype == "bool")
            numbers.append(emit(Step("constant"), Step("equal", (args[0], len(steps)))))
        else:
            numbers.append(emit(_step(it, args, types, inputs, headed)))
    require(numbers[-1] == len(steps) - 1 and len(steps) <= abi.MAX_VALUES and output in abi.TYPES[:-1])
    require(
        output in _EXACT or (program[-1].op == "cast" and program[program[-1].args[0]].dtype == "float32")
    )
    return Program(tuple(steps), _encode(steps))


def _is_free(program: Sequence[Instruction], position: int) -> bool:
    """Whether a cast changes no value, or is done by the load before it or the store after it."""
    source, target = program[program[position].args[0]].dtype, program[position].dtype
    if source == target or target == "float32" or source == "bool":
        return target in abi.TYPES and (source != "bool" or target in _EXACT)
    return position == len(program) - 1 and source in _EXACT


def _step(
    it: Instruction, args: tuple[int, ...], types: list[str], inputs: tuple[str, ...], headed: bool
) -> Step:
    if it.op == "head":
        require(headed and it.dtype == "float32")
        return Step("head")
    if it.op == "load":
        require(it.immediate in range(len(inputs)) and inputs[int(it.immediate)] == it.dtype in abi.TYPES)
        return Step("load", immediate=int(it.immediate))
    if it.op == "constant":
        require(it.dtype == "float32" or (it.dtype in _EXACT and it.immediate in (0, 1)))
        return Step("constant", immediate=it.immediate)
    require(len(args) == _ARITIES.get(_LOGIC.get(it.op, it.op)))
    if it.op in _LOGIC:
        require({*types, it.dtype} == {"bool"})
    elif it.op in _COMPARISONS:
        require(it.dtype == "bool" and set(types) <= set(_EXACT))
    elif it.op == "where":
        require(types == ["bool", it.dtype, it.dtype] and it.dtype in _EXACT)
    elif {*types, it.dtype} != {"float32"}:
        raise Unplanned
    return Step(_LOGIC.get(it.op, it.op), args)


def _encode(steps: Sequence[Step]) -> ctypes.Array[abi.Instruction]:
    """Values that are no longer needed lend their room to later ones, which keeps all in the cache."""
    last_use = {arg: position for position, step in enumerate(steps) for arg in step.args}
    free = list(reversed(range(abi.MAX_VALUES)))
    code = (abi.Instruction * len(steps))()
    for position, step in enumerate(steps):
        args = (
            (*step.args, *step.args[:1] * 2)[:3]
            if step.args
            else (int(step.op == "load" and step.immediate),)
        )
        code[position] = abi.Instruction(abi.OPS.index(step.op), free.pop(), args, step.immediate)
        free += [code[arg].target for arg in set(step.args) if last_use[arg] == position]
    return code


_UNBOUNDED = (ctypes.c_float * 2)(-math.inf, math.inf)


def find_shortcut(program: Program, views: ctypes.Array[abi.View]) -> abi.Shortcut:
    """Matches head + bias + residual, clamped from below and then from above, backward from the result."""
    steps = program.steps
    shortcut = abi.Shortcut(low=ctypes.addressof(_UNBOUNDED), high=ctypes.addressof(_UNBOUNDED) + 4)
    parts = ["bias", "residual", "low", "high"]
    step = steps[-1]
    while step.op != "head":
        if step.op not in ("add", "max", "min"):
            return abi.Shortcut()
        inner, other = sorted(step.args, key=lambda arg: steps[arg].op in ("load", "constant"))
        part, address = _role(step.op, program, other, views)
        if part not in parts:
            return abi.Shortcut()
        setattr(shortcut, part, address)
        del parts[parts.index(part) :]
        step = steps[inner]
    shortcut.applies = True
    return shortcut


def _role(op: str, program: Program, number: int, views: ctypes.Array[abi.View]) -> tuple[str, int]:
    step, bound = program.steps[number], {"max": "low", "min": "high"}.get(op, "")
    if step.op == "constant":
        return bound, ctypes.addressof(program.code[number]) + abi.Instruction.constant.offset
    if step.op != "load" or abi.TYPES[(view := views[int(step.immediate)]).type] != "float32":
        return "", 0
    if view.column_step != (not bound):
        return "", 0
    if not any(view.row_steps):
        return bound or "bias", view.data
    return "" if bound else "residual", ctypes.addressof(view)
