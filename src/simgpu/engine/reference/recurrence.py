"""The numpy engine's main op that steps an RNN, a GRU or an LSTM through a sequence.

Within a step, arrays are [directions, batch, columns].
"""

from collections.abc import Callable, Sequence

import numpy as np

from gpuspec.shaders import GateFunction, Recurrence, Shape
from simgpu.engine.recurrent_cells import Cells
from simgpu.engine.reference.elementwise import Array

_FUNCTIONS: dict[str, Callable[..., Array]] = {
    "relu": lambda x: np.maximum(x, 0),
    "tanh": lambda x: np.tanh(x),
    "sigmoid": lambda x: 1 / (np.exp(-x) + 1),
    "affine": lambda x, alpha, beta: x * alpha + beta,
    "leakyrelu": lambda x, alpha: np.where(x < 0, x * alpha, x),
    "thresholdedrelu": lambda x, alpha: np.where(alpha < x, x, 0),
    "scaledtanh": lambda x, alpha, beta: np.tanh(x * beta) * alpha,
    "hardsigmoid": lambda x, alpha, beta: np.clip(x * alpha + beta, 0, 1),
    "elu": lambda x, alpha: np.where(x < 0, np.expm1(x) * alpha, x),
    "softsign": lambda x: x / (np.abs(x) + 1),
    "softplus": lambda x: np.logaddexp(x, 0),
}


def run_recurrence(
    main_op: Recurrence,
    inputs: Array,
    weights: Array,
    initial: Array,
    active: Array,
    extra: Array | None = None,
    *,
    shape: Shape,
) -> Array:
    """Returns the hidden state after each step, and then the final states."""
    steps = len(inputs)
    if shape != (steps + len(initial), *initial.shape[1:]):
        raise ValueError("the result does not fit the operands")
    result = np.empty(shape, inputs.dtype)
    if not result.size:
        return result
    advance = _CELLS.step
    if weights.dtype == np.float16:
        weights = weights.astype(inputs.dtype)
    states: Sequence[Array] = list(initial)
    all_active = active.all()
    for step in range(steps):
        advanced = advance(main_op, inputs[step], weights, extra, states)
        if not all_active:
            advanced = [np.where(active[step], *pair) for pair in zip(advanced, states, strict=True)]
        states = advanced
        result[step] = states[0] if all_active else np.where(active[step], states[0], 0)
    result[steps:] = states
    return result


def _activate(function: GateFunction, x: Array, clipped: bool = True) -> Array:
    if clipped and function.clip is not None:
        x = np.clip(x, -function.clip, function.clip)
    return _FUNCTIONS[function.name](x, *function.parameters)


def _quantised(hidden: Array) -> Array:
    """Rounds each direction's state as ONNX's DynamicQuantizeLinear and then DequantizeLinear would."""
    least = hidden.min((1, 2), keepdims=True, initial=0)
    span = hidden.max((1, 2), keepdims=True, initial=0) - least
    scale = np.where(span == 0, 1, span / 255)
    zero = np.rint(-least / scale)
    return np.asarray((np.clip(np.rint(hidden / scale) + zero, 0, 255) - zero) * scale)


_CELLS = Cells(_activate, _quantised)
