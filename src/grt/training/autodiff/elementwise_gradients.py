"""Holds the gradient rules of powers, casts, trigonometry and the rarer activations.

Where a function has a corner, its gradient there is the one that PyTorch gives.
"""

import functools
from collections.abc import Callable

from gpustack.compiler.operators.activations import ACTIVATIONS
from grt.training.autodiff.forward_node import ForwardNode, Gradients, Rule
from grt.training.autodiff.symbols import Symbol


def _power(node: ForwardNode, g: Symbol) -> Gradients:
    x, exponent = node.x, node.input(1).cast(node.x.dtype)
    stored = exponent.known_number()
    if stored in (1, 2, 3):  # as in a norm or a Gelu that is written out; products are much quicker than Pow
        of_base = g * stored * (1, x, x * x)[int(stored) - 1]
    else:
        of_base = exponent.op("Equal", 0).where(0, g * exponent * x.op("Pow", exponent - 1))
    if not node.needs_gradient(1):
        return [of_base.summed_to(x.shape)]
    at_zero = x.op("Equal", 0).op("And", exponent.op("GreaterOrEqual", 0))
    of_exponent = at_zero.where(0, g * node.y * x.op("Log")).cast(node.input(1).dtype)
    return [of_base.summed_to(x.shape), of_exponent.summed_to(exponent.shape)]


def _extreme(node: ForwardNode, g: Symbol) -> Gradients:
    """Returns the gradients of Min or Max. Inputs that are equal to the result share it."""
    inputs = [node.input(position) for position in range(len(node.inputs))]
    chosen = [each.op("Equal", node.y) for each in inputs]
    share = g / functools.reduce(Symbol.__add__, (mask.cast(g.dtype) for mask in chosen))
    return [mask.where(share).summed_to(each.shape) for each, mask in zip(inputs, chosen, strict=True)]


def _mean(node: ForwardNode, g: Symbol) -> Gradients:
    count = len(node.inputs)
    return [g.summed_to(node.input(position).shape) / count for position in range(count)]


def _remainder(node: ForwardNode, g: Symbol) -> Gradients:
    divisor = node.input(1)
    quotient = ((node.x - node.y) / divisor).op("Round")
    return [g.summed_to(node.x.shape), (-g * quotient).summed_to(divisor.shape)]


def _setting(node: ForwardNode, name: str) -> float:
    return node.call.number(name, ACTIVATIONS[node.op].defaults[name])


def _selu(node: ForwardNode, g: Symbol) -> Symbol:
    gamma = _setting(node, "gamma")
    return (node.x > 0).where(g * gamma, g * (node.y + _setting(node, "alpha") * gamma))


def _mish(node: ForwardNode, g: Symbol) -> Symbol:
    curve = node.x.op("Softplus").op("Tanh")
    return g * (curve + node.x * node.x.op("Sigmoid") * (1 - curve * curve))


def _squared(x: Symbol) -> Symbol:
    return x * x


_OF_ONLY_INPUT: dict[str, Callable[[ForwardNode, Symbol], Symbol]] = {
    "Cast": lambda node, g: g.cast(node.x.dtype),
    "Abs": lambda node, g: g * node.x.op("Sign"),
    "Sqrt": lambda node, g: g * 0.5 / node.y,
    "Reciprocal": lambda node, g: -g * node.y * node.y,
    "Exp": lambda node, g: g * node.y,
    "Log": lambda node, g: g / node.x,
    "Sin": lambda node, g: g * node.x.op("Cos"),
    "Cos": lambda node, g: -g * node.x.op("Sin"),
    "Tan": lambda node, g: g * (_squared(node.y) + 1),
    "Asin": lambda node, g: g / (1 - _squared(node.x)).op("Sqrt"),
    "Acos": lambda node, g: -g / (1 - _squared(node.x)).op("Sqrt"),
    "Atan": lambda node, g: g / (_squared(node.x) + 1),
    "Sinh": lambda node, g: g * node.x.op("Cosh"),
    "Cosh": lambda node, g: g * node.x.op("Sinh"),
    "Asinh": lambda node, g: g / (_squared(node.x) + 1).op("Sqrt"),
    "Acosh": lambda node, g: g / (_squared(node.x) - 1).op("Sqrt"),
    "Atanh": lambda node, g: g / (1 - _squared(node.x)),
    "Selu": _selu,
    "Celu": lambda node, g: (node.x > 0).where(g, g * (node.y / _setting(node, "alpha") + 1)),
    "Mish": _mish,
    "Softsign": lambda node, g: g / _squared(node.x.op("Abs") + 1),
    "ThresholdedRelu": lambda node, g: (node.x > _setting(node, "alpha")).where(g),
    "Shrink": lambda node, g: (node.x.op("Abs") > node.call.number("lambd", 0.5)).where(g),
}

RULES: dict[str, Rule] = {
    "Pow": _power,
    "Min": _extreme,
    "Max": _extreme,
    "Mean": _mean,
    "Mod": _remainder,
    "CastLike": lambda node, g: [g.cast(node.x.dtype), None],
    **dict.fromkeys(_OF_ONLY_INPUT, lambda node, g: [_OF_ONLY_INPUT[node.op](node, g)]),
    # These are flat between their steps.
    **dict.fromkeys(("Floor", "Ceil", "Round", "Sign", "Hardmax"), lambda node, g: [None]),
}
