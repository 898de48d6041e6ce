"""Lowers ONNX's comparisons, its boolean and bitwise operators, and Where to elementwise expressions."""

import math
from collections.abc import Set
from functools import partial
from typing import Literal

from gpustack.compiler.call import Call
from gpustack.compiler.dtypes import ANY, BOOLEANS, FLOATS, INTEGERS, NUMBERS
from gpustack.compiler.ir import Value, apply, compare, constant, where
from gpustack.compiler.operators.elementwise import lower_directly
from gpustack.compiler.table import operator
from gpustack.skeleton import SkeletonError

for _name, _arity in (("And", 2), ("Or", 2), ("Xor", 2), ("Not", 1)):
    operator(_name)(partial(lower_directly, _name.lower(), _arity, BOOLEANS))
    operator(f"Bitwise{_name}")(partial(lower_directly, _name.lower(), _arity, INTEGERS))


def _lower_comparison(
    op: Literal["equal", "less", "less_equal"], left: int, types: Set[str], call: Call
) -> Value:
    """Compares the two inputs, with input number `left` on the left, so that Greater can use "less"."""
    return compare(op, call.input(left, types), call.input(1 - left, types))


operator("Equal")(partial(_lower_comparison, "equal", 0, ANY))
operator("Less")(partial(_lower_comparison, "less", 0, NUMBERS))
operator("LessOrEqual")(partial(_lower_comparison, "less_equal", 0, NUMBERS))
operator("Greater")(partial(_lower_comparison, "less", 1, NUMBERS))
operator("GreaterOrEqual")(partial(_lower_comparison, "less_equal", 1, NUMBERS))


@operator("IsNaN")
def is_nan(call: Call) -> Value:
    x = call.input(0, FLOATS)
    return apply("not", compare("equal", x, x))


@operator("IsInf")
def is_infinite(call: Call) -> Value:
    x = call.input(0, FLOATS)
    negative = call.flag("detect_negative", True)
    positive = call.flag("detect_positive", True)
    if negative and positive:
        return compare("equal", apply("abs", x), math.inf)
    if negative or positive:
        return compare("equal", x, math.inf if positive else -math.inf)
    return constant("bool", 0, x.shape)


@operator("Where")
def choose(call: Call) -> Value:
    return where(call.input(0, BOOLEANS), call.input(1), call.input(2))


@operator("BitShift")
def bit_shift(call: Call) -> Value:
    direction = call.choice("direction", "", "LEFT", "RIGHT")
    if not direction:
        raise SkeletonError("attribute direction must be LEFT or RIGHT")
    return lower_directly(f"shift_{direction.lower()}", 2, INTEGERS, call)
