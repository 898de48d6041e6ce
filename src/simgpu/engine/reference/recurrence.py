"""The numpy engine's main op that steps an RNN, a GRU or an LSTM through a sequence.

Within a step, arrays are [directions, batch, columns].
"""

from collections.abc import Callable, Sequence

import numpy as np

from gpuspec.shaders import GateFunction, Recurrence, Shape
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
    advance = _CELLS[main_op.cell]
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


def _gates(x: Array, count: int) -> list[Array]:
    width = x.shape[-1] // count
    return [x[..., gate * width : (gate + 1) * width] for gate in range(count)]


def _rnn(op: Recurrence, x: Array, weights: Array, _: Array | None, states: Sequence[Array]) -> list[Array]:
    return [_activate(op.functions[0], states[0] @ weights + x)]


def _gru(
    op: Recurrence, x: Array, weights: Array, bias: Array | None, states: Sequence[Array]
) -> list[Array]:
    (f, g), (hidden,) = op.functions, states
    given, matrices = _gates(x, 3), _gates(weights, 3)
    if op.cell == "gru_linear_first":
        linear = _gates(hidden @ weights if bias is None else hidden @ weights + bias, 3)
        update = _activate(f, linear[0] + given[0])
        recalled = _activate(f, linear[1] + given[1]) * linear[2]
    else:
        update = _activate(f, hidden @ matrices[0] + given[0])
        recalled = (_activate(f, hidden @ matrices[1] + given[1]) * hidden) @ matrices[2]
    return [(1 - update) * _activate(g, recalled + given[2]) + update * hidden]


def _lstm(
    op: Recurrence, x: Array, weights: Array, peepholes: Array | None, states: Sequence[Array]
) -> list[Array]:
    (f, g, squash), (hidden, memory) = op.functions, states
    sums = _gates((_quantised(hidden) if op.quantises_state else hidden) @ weights + x, 4)

    def gate(number: int, seen: Array) -> Array:
        own = sums[number]
        return _activate(f, own if peepholes is None else own + _gates(peepholes, 3)[number] * seen)

    input_gate = gate(0, memory)
    forget_gate = 1 - input_gate if op.cell == "lstm_coupled" else gate(2, memory)
    memory = forget_gate * memory + input_gate * _activate(g, sums[3])
    return [gate(1, memory) * _activate(squash, memory, clipped=False), memory]


def _quantised(hidden: Array) -> Array:
    """Rounds each direction's state as ONNX's DynamicQuantizeLinear and then DequantizeLinear would."""
    least = hidden.min((1, 2), keepdims=True, initial=0)
    span = hidden.max((1, 2), keepdims=True, initial=0) - least
    scale = np.where(span == 0, 1, span / 255)
    zero = np.rint(-least / scale)
    return np.asarray((np.clip(np.rint(hidden / scale) + zero, 0, 255) - zero) * scale)


_CELLS = {"rnn": _rnn, "gru": _gru, "gru_linear_first": _gru, "lstm": _lstm, "lstm_coupled": _lstm}
