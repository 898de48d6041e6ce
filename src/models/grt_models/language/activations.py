"""Writes the activation functions, under the names that config.json gives them."""

import math
from collections.abc import Callable

from grt_models.onnx_writer import OnnxWriter


def _gelu_by_tanh(g: OnnxWriter, x: str) -> str:
    cubic = g("Mul", x, g("Add", g("Mul", g("Mul", x, x), 0.044715), 1.0))
    gate = g("Add", g("Tanh", g("Mul", cubic, math.sqrt(2 / math.pi))), 1.0)
    return g("Mul", g("Mul", x, 0.5), gate)


def _gelu(g: OnnxWriter, x: str) -> str:
    gate = g("Add", g("Erf", g("Mul", x, math.sqrt(0.5))), 1.0)
    return g("Mul", g("Mul", x, 0.5), gate)


def _quick_gelu(g: OnnxWriter, x: str) -> str:
    return g("Mul", x, g("Sigmoid", g("Mul", x, 1.702)))


def _relu(g: OnnxWriter, x: str) -> str:
    return g("Relu", x)


def _silu(g: OnnxWriter, x: str) -> str:
    return g("Mul", x, g("Sigmoid", x))


ACTIVATIONS: dict[str, Callable[[OnnxWriter, str], str]] = {
    "gelu": _gelu,
    "gelu_accurate": _gelu_by_tanh,
    "gelu_fast": _gelu_by_tanh,
    "gelu_new": _gelu_by_tanh,
    "gelu_python": _gelu,
    "gelu_python_tanh": _gelu_by_tanh,
    "gelu_pytorch_tanh": _gelu_by_tanh,
    "quick_gelu": _quick_gelu,
    "relu": _relu,
    "silu": _silu,
    "swish": _silu,
}
