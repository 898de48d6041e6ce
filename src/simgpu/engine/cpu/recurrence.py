"""Plans a recurrent layer for `kernels/recurrence.c`."""

import math
from collections.abc import Sequence
from ctypes import c_float, c_int64, c_void_p

from gpuspec.filter_packing import PANEL
from gpuspec.shaders import GateFunction, Recurrence, Shape
from gpuspec.sizes import varies
from simgpu.engine.cpu.abi import CKind, CStructure, MainOpPlan, int64_fields
from simgpu.engine.cpu.address_spans import AddressSpan, require, require_at_most

_MAX_STATE = 1 << 26  # elements; the kernel allocates four floats for each

# `enum cell`, with each cell's numbers of gates, of states and of functions.
_CELLS = {
    "rnn": (1, 1, 1),
    "gru": (3, 1, 2),
    "gru_linear_first": (3, 1, 2),
    "lstm": (4, 2, 3),
    "lstm_coupled": (4, 2, 3),
}
# `enum activation`, with the number of parameters of each.
_ACTIVATIONS = {
    "relu": 0,
    "tanh": 0,
    "sigmoid": 0,
    "affine": 2,
    "leakyrelu": 1,
    "thresholdedrelu": 1,
    "scaledtanh": 2,
    "hardsigmoid": 2,
    "elu": 1,
    "softsign": 0,
    "softplus": 0,
}


class CGateFunction(CStructure):
    """An activation. Each float has a word to itself, since a pair could look like a template's blank."""

    _fields_ = (("activation", c_int64), *((name, c_float * 2) for name in ("alpha", "beta", "clip")))


class COperand(CStructure):
    """A tensor of up to four axes."""

    _fields_ = (("data", c_void_p), ("steps", c_int64 * 4))


class CRecurrence(CStructure):
    """All the steps of a recurrent layer."""

    _fields_ = (
        *((name, COperand) for name in ("inputs", "weights", "initial", "active", "extra")),
        *int64_fields("cell gates states steps directions batch hidden halves quantises_state"),
        ("functions", CGateFunction * 3),
    )


def describe(main_op: Recurrence, operands: Sequence[AddressSpan], shape: Shape) -> MainOpPlan:
    require(len(operands) in (4, 5) and len(operands[0].shape) == len(shape) == 4)
    inputs, weights, initial, active, *extra = operands
    gates, states, functions = _CELLS[main_op.cell]
    steps, (_, directions, batch, hidden) = inputs.shape[0], shape
    require(not varies(directions, hidden) and shape[0] == steps + states)
    require_at_most(directions * batch * (hidden + -hidden % PANEL), _MAX_STATE)
    require((inputs.dtype, inputs.shape) == ("float32", (steps, directions, batch, gates * hidden)))
    require(weights.dtype in ("float16", "float32") and weights.shape == (directions, hidden, gates * hidden))
    require((initial.dtype, initial.shape) == ("float32", (states, *shape[1:])))
    require((active.dtype, active.shape) == ("bool", (steps, directions, batch, 1)))
    require(inputs.is_dense_along(3) and weights.is_dense_along(1))
    for row in extra:
        require(main_op.cell not in ("rnn", "gru"))
        require((row.dtype, row.shape) == ("float32", (directions, 1, 3 * hidden)) and row.is_dense_along(2))
    require(len(main_op.functions) == functions and (states == 2 or not main_op.quantises_state))
    fields = CRecurrence(
        *(COperand(operand.address, operand.strides) for operand in operands),
        cell=list(_CELLS).index(main_op.cell),
        gates=gates,
        states=states,
        steps=steps,
        directions=directions,
        batch=batch,
        hidden=hidden,
        halves=weights.dtype == "float16",
        quantises_state=main_op.quantises_state,
        functions=tuple(map(_describe_function, main_op.functions)),
    )
    return MainOpPlan(CKind.RECURRENCE, fields, 3)


def _describe_function(function: GateFunction) -> CGateFunction:
    clip = math.inf if function.clip is None else function.clip
    require(_ACTIVATIONS.get(function.name) == len(function.parameters) and clip > 0)
    alpha, beta, *_ = (*function.parameters, 0, 0)
    return CGateFunction(list(_ACTIVATIONS).index(function.name), (alpha,), (beta,), (clip,))
