"""Lowers ONNX's activation operators, such as Relu, Sigmoid and Gelu, to elementwise expressions.

The functions on values compute in their argument's type, and no intermediate value overflows where the result
would not. The operators compute float16 in float32, and round once at the end.
"""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

from gpustack.compiler.assumptions import same_shape
from gpustack.compiler.call import Call
from gpustack.compiler.dtypes import FLOATS, NUMBERS
from gpustack.compiler.ir import Value, apply, cast, compare, same_type, where, widened
from gpustack.compiler.table import operator
from gpustack.compiler.views import broadcasts_to
from gpustack.skeleton import SkeletonError


def relu(x: Value) -> Value:
    return apply("max", x, 0)


def tanh(x: Value) -> Value:
    return apply("tanh", x)


def sigmoid(x: Value) -> Value:
    return apply("div", 1, apply("exp", apply("neg", x)) + 1)


def hard_sigmoid(x: Value, alpha: float, beta: float) -> Value:
    return apply("min", relu(x * alpha + beta), 1)


def hard_swish(x: Value) -> Value:
    return x * hard_sigmoid(x, 1 / 6, 0.5)


def leaky_relu(x: Value, alpha: float | Value) -> Value:
    if not isinstance(alpha, Value) and 0 < alpha <= 1:  # `max` is cheaper than `where`
        return apply("max", x, x * alpha)
    return where(compare("less", x, 0), x * alpha, x)


def thresholded_relu(x: Value, alpha: float) -> Value:
    return where(compare("less", alpha, x), x, 0)


def elu(x: Value, alpha: float) -> Value:
    return relu(x) + apply("expm1", apply("min", x, 0)) * alpha


def selu(x: Value, alpha: float, gamma: float) -> Value:
    return elu(x, alpha) * gamma


def celu(x: Value, alpha: float) -> Value:
    return relu(x) + apply("min", apply("expm1", x / alpha) * alpha, 0)


def softplus(x: Value) -> Value:
    return relu(x) + apply("log1p", apply("exp", apply("neg", apply("abs", x))))


def softsign(x: Value) -> Value:
    return x / (apply("abs", x) + 1)


def mish(x: Value) -> Value:
    return x * tanh(softplus(x))


def swish(x: Value, alpha: float) -> Value:
    return x * sigmoid(x if alpha == 1 else x * alpha)


class Activation(NamedTuple):
    """An activation function, with the names and defaults of its operator's attributes."""

    function: Callable[..., Value]
    defaults: Mapping[str, float]  # of the arguments after the first, in order


ACTIVATIONS = {
    "Tanh": Activation(tanh, {}),
    "Sigmoid": Activation(sigmoid, {}),
    "HardSigmoid": Activation(hard_sigmoid, {"alpha": 0.2, "beta": 0.5}),
    "HardSwish": Activation(hard_swish, {}),
    "LeakyRelu": Activation(leaky_relu, {"alpha": 0.01}),
    "ThresholdedRelu": Activation(thresholded_relu, {"alpha": 1.0}),
    "Elu": Activation(elu, {"alpha": 1.0}),
    "Selu": Activation(selu, {"alpha": 1.6732631921768188, "gamma": 1.0507010221481323}),
    "Celu": Activation(celu, {"alpha": 1.0}),
    "Softplus": Activation(softplus, {}),
    "Softsign": Activation(softsign, {}),
    "Mish": Activation(mish, {}),
    "Swish": Activation(swish, {"alpha": 1.0}),
}


def _lower_activation(activation: Activation, call: Call) -> Value:
    x = call.input(0, FLOATS)
    settings = (call.number(name, default) for name, default in activation.defaults.items())
    return cast(activation.function(widened(x), *settings), x.dtype)


for _name, _activation in ACTIVATIONS.items():
    operator(_name)(partial(_lower_activation, _activation))


@operator("Relu")
def rectify(call: Call) -> Value:
    return relu(call.input(0, NUMBERS))


@operator("PRelu")
def parametric_relu(call: Call) -> Value:
    x = call.input(0, NUMBERS)
    slope = call.input(1)
    if not broadcasts_to(slope.shape, x.shape):
        raise SkeletonError(f"a slope of shape {list(slope.shape)} does not fit shape {list(x.shape)}")
    return leaky_relu(x, slope)


@operator("Shrink")
def shrink(call: Call) -> Value:
    given = call.input(0, NUMBERS)
    x = widened(given) if given.dtype in FLOATS else cast(given, "float64")
    bias = call.number("bias", 0.0)
    threshold = call.number("lambd", 0.5)
    above = where(compare("less", threshold, x), x - bias, 0)
    return cast(where(compare("less", x, -threshold), x + bias, above), given.dtype)


def _gelu(call: Call, x: Value) -> Value:
    """Returns GELU of `x`, in the exact or the approximate form as the node's attribute says."""
    if call.choice("approximate", "none", "tanh") == "none":
        curve: Value = apply("erf", x * math.sqrt(0.5))
    else:
        curve = tanh((x * x * 0.044715 + 1) * x * math.sqrt(2 / math.pi))
    return x * 0.5 * (curve + 1)


@operator("Gelu")
def gelu(call: Call) -> Value:
    x = call.input(0, FLOATS)
    return cast(_gelu(call, widened(x)), x.dtype)


def _lower_gated_unit(call: Call, activate: Callable[[Value], Value]) -> Value:
    """Lowers a gated linear unit: the activation of input 0, times input 1."""
    gate = call.input(0, FLOATS)
    linear = call.input(1)
    if not same_shape(gate.shape, linear.shape):
        raise SkeletonError(f"its inputs differ in shape, {list(gate.shape)} and {list(linear.shape)}")
    return cast(activate(widened(gate)) * widened(linear), same_type(gate, linear))


@operator("GeGLU")
def gelu_gate(call: Call) -> Value:
    return _lower_gated_unit(call, partial(_gelu, call))


@operator("SwiGLU")
def swish_gate(call: Call) -> Value:
    return _lower_gated_unit(call, partial(swish, alpha=call.number("alpha", 1.0)))
