"""Joins the runs of an epilogue's steps that quantise or dequantise, since each step is a pass over memory.

A joined step gives exactly the values of those that it replaces.
"""

from collections.abc import Sequence
from typing import NamedTuple

_BYTE_RANGES = {"to uint8": (0, 255), "to int8": (-128, 127)}


class EpilogueStep(NamedTuple):
    """One operation of the C. `op` is from `abi.OPS`, and `args` are the numbers of earlier steps."""

    op: str
    args: tuple[int, ...] = ()
    immediate: float = 0


def fuse_steps(steps: Sequence[EpilogueStep]) -> list[EpilogueStep]:
    """Returns steps that give the same result, without those that it then does not need."""
    joined = [_quantising(step, steps) or _dequantising(step, steps) or step for step in steps]
    needed = {len(steps) - 1}
    for number in reversed(range(len(steps))):
        if number in needed:
            needed.update(joined[number].args)
    numbers = {old: new for new, old in enumerate(sorted(needed))}
    return [joined[old]._replace(args=tuple(numbers[arg] for arg in joined[old].args)) for old in numbers]


def _quantising(step: EpilogueStep, steps: Sequence[EpilogueStep]) -> EpilogueStep | None:
    """Matches a cast to bytes of min(fmax(round(x) + zero, least), greatest), where x may be a quotient."""
    if step.op not in _BYTE_RANGES:
        return None
    least, greatest = _BYTE_RANGES[step.op]
    inner = steps[step.args[0]]
    for op, bound in (("min", greatest), ("fmax", least)):
        if inner.op != op or steps[inner.args[1]] != EpilogueStep("constant", (), bound):
            return None
        inner = steps[inner.args[0]]
    if inner.op != "add" or steps[inner.args[0]].op != "round":
        return None
    (x,), zero = steps[inner.args[0]].args, inner.args[1]
    if steps[x].op == "div":
        return EpilogueStep("quantise", (*steps[x].args, zero), least)
    return EpilogueStep("saturate", (x, zero), least)


def _dequantising(step: EpilogueStep, steps: Sequence[EpilogueStep]) -> EpilogueStep | None:
    """Matches a difference or an int32, times a scale."""
    if step.op != "mul":
        return None
    inner = steps[step.args[0]]
    op = {"sub": "dequantise", "from int32": "scale int32"}.get(inner.op)
    return EpilogueStep(op, (*inner.args, step.args[1])) if op else None
