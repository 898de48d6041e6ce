"""Writes the activation functions of a recurrent layer's gates, with slopes, for `recurrent_gradients`."""

from collections.abc import Callable
from typing import NamedTuple

from gpuspec.shaders import GateFunction
from grt.training.autodiff.symbols import Symbol


class Gate(NamedTuple):
    """An activation function's value at some argument, and its derivative there."""

    value: Symbol
    slope: Symbol


def _sigmoid(x: Symbol) -> Gate:
    y = x.op("Sigmoid")
    return Gate(y, y * (1 - y))


def _scaled_tanh(x: Symbol, alpha: float = 1, beta: float = 1) -> Gate:
    y = (x * beta).op("Tanh")
    return Gate(y * alpha, (1 - y * y) * (alpha * beta))


def _hard_sigmoid(x: Symbol, alpha: float, beta: float) -> Gate:
    y = (x * alpha + beta).op("Clip", 0, 1)
    return Gate(y, (y > 0).op("And", y < 1).where(alpha))


def _elu(x: Symbol, alpha: float) -> Gate:
    y = x.op("Elu", alpha=alpha)
    return Gate(y, (x > 0).where(1, y + alpha))


def _softsign(x: Symbol) -> Gate:
    divisor = x.op("Abs") + 1
    return Gate(x / divisor, (divisor * divisor).op("Reciprocal"))


# Each takes the argument, and then the alpha and beta that the function has.
_FUNCTIONS: dict[str, Callable[..., Gate]] = {
    "relu": lambda x: Gate(x.op("Relu"), (x > 0).where(1)),
    "tanh": _scaled_tanh,
    "sigmoid": _sigmoid,
    "affine": lambda x, alpha, beta: Gate(x * alpha + beta, x.constant(alpha).expand(x.shape)),
    "leakyrelu": lambda x, alpha: Gate(x.op("LeakyRelu", alpha=alpha), (x > 0).where(1, alpha)),
    "thresholdedrelu": lambda x, alpha: Gate((x > alpha).where(x), (x > alpha).where(1)),
    "scaledtanh": _scaled_tanh,
    "hardsigmoid": _hard_sigmoid,
    "elu": _elu,
    "softsign": _softsign,
    "softplus": lambda x: Gate(x.op("Softplus"), x.op("Sigmoid")),
}


def activate(function: GateFunction, x: Symbol, clipped: bool = True) -> Gate:
    """Applies a gate's function to `x`, which is first clipped if the function and `clipped` both say so."""
    if function.clip is None or not clipped:
        return _FUNCTIONS[function.name](x, *function.parameters)
    value, slope = activate(function, x.op("Clip", -function.clip, function.clip), clipped=False)
    return Gate(value, (x.op("Abs") < function.clip).where(slope))
