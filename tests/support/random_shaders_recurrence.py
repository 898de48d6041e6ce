"""Random recurrent layers."""

import numpy as np

from gpuspec import shaders
from support.random_shaders_main_ops import RandomMainOp, sizes

# The numbers of gates, of states and of functions.
_CELLS = {
    "rnn": (1, 1, 1),
    "gru": (3, 1, 2),
    "gru_linear_first": (3, 1, 2),
    "lstm": (4, 2, 3),
    "lstm_coupled": (4, 2, 3),
}
_FUNCTIONS = {
    **dict.fromkeys(("relu", "tanh", "sigmoid", "softsign", "softplus"), ()),
    **dict.fromkeys(("affine", "hardsigmoid"), (0.3, 0.4)),
    **dict.fromkeys(("leakyrelu", "elu"), (0.6,)),
    "scaledtanh": (0.5, 2.5),
    "thresholdedrelu": (0.0,),  # Any other threshold is a step, which would magnify a rounding error.
}


def recurrence(draft, budget):
    def real(*shape, scale=0.3, dtype=np.float32):
        return (scale * draft.numbers.standard_normal(shape)).astype(dtype)

    def dense():
        return "dense" if draft.chance(0.95) else None

    cell = draft.choice(list(_CELLS))
    gates, states, count = _CELLS[cell]
    (hidden,) = sizes(draft, 1, 1.2 * budget**0.5)
    (batch,) = sizes(draft, 1, min(33, 4 * budget / hidden**2 + 1)) if draft.chance(0.7) else (1,)
    directions, quantises = draft.randint(1, 2), states == 2 and draft.chance(0.2)
    steps = 1 if quantises else draft.randint(1, 4)  # The rounding of a later state is a step too.
    names = draft.choices(list(_FUNCTIONS), k=count)
    clip = draft.choice((None, None, 0.5, 3.0))
    functions = tuple(shaders.GateFunction(name, _FUNCTIONS[name], clip) for name in names)
    rows = real(
        directions, gates * hidden, hidden, scale=0.3 * hidden**-0.5, dtype=draft.choice(("f2", "f4"))
    )
    weights = draft.holding(rows, dense())
    (d, r, c), (by_d, by_r, by_c) = weights.shape, weights.strides
    operands = [
        draft.holding(real(steps, directions, batch, gates * hidden), dense()),
        shaders.View(weights.buffer, weights.dtype, weights.offset, (d, c, r), (by_d, by_c, by_r)),
        draft.holding(real(states, directions, batch, hidden)),
        draft.holding(draft.numbers.random((steps, directions, batch, 1)) < draft.choice((0.7, 1))),
    ]
    if cell not in ("rnn", "gru") and draft.chance(0.5):
        operands.append(draft.holding(real(directions, 1, 3 * hidden), dense()))
    shape = (steps + states, directions, batch, hidden)
    layer = shaders.Recurrence(cell, functions, quantises)
    return RandomMainOp(layer, tuple(operands), "float32", shape, column=3, error=200)
