"""The cuda engine's main op that steps an RNN, a GRU or an LSTM through a sequence.

Within a step, tensors are [directions, batch, columns]. cuDNN's layers lack most of ONNX's options, so each
step is a few operations of PyTorch's.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from gpuspec.shaders import GateFunction, Recurrence, Shape
from simgpu.engine.cuda.values import CudaValue, cast, require
from simgpu.engine.recurrent_cells import Cells

_FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    "relu": lambda x: x.clamp(min=0),
    "tanh": lambda x: x.tanh(),
    "sigmoid": lambda x: x.sigmoid(),
    "affine": lambda x, alpha, beta: x * alpha + beta,
    "leakyrelu": lambda x, alpha: torch.where(x < 0, x * alpha, x),
    "thresholdedrelu": lambda x, alpha: x.masked_fill(~(x > alpha), 0),
    "scaledtanh": lambda x, alpha, beta: (x * beta).tanh() * alpha,
    "hardsigmoid": lambda x, alpha, beta: (x * alpha + beta).clamp(0, 1),
    "elu": lambda x, alpha: torch.where(x < 0, x.expm1() * alpha, x),
    "softsign": lambda x: x / (x.abs() + 1),
    "softplus": lambda x: x.logaddexp(torch.zeros_like(x)),
}


def run_recurrence(
    main_op: Recurrence,
    inputs: CudaValue,
    weights: CudaValue,
    initial: CudaValue,
    active: CudaValue,
    extra: CudaValue | None = None,
    *,
    shape: Shape,
) -> CudaValue:
    """Returns the hidden state after each step, and then the final states."""
    dtype, steps = inputs.dtype, len(inputs.tensor)
    require(shape == (steps + len(initial.tensor), *initial.tensor.shape[1:]))
    require(dtype in ("float32", "float64") and weights.dtype in (dtype, "float16"))
    require((initial.dtype, (extra or initial).dtype, active.dtype) == (dtype, dtype, "bool"))
    result = inputs.tensor.new_empty(shape)
    if not result.numel():
        return CudaValue(result, dtype)
    advance, matrices, idle = _CELLS.step, cast(weights, dtype).tensor, ~active.tensor
    states: Sequence[Tensor] = initial.tensor.unbind()
    for step in range(steps):
        advanced = advance(main_op, inputs.tensor[step], matrices, extra.tensor if extra else None, states)
        states = [torch.where(idle[step], *pair) for pair in zip(states, advanced, strict=True)]
        result[step].copy_(states[0].masked_fill(idle[step], 0))
    result[steps:].copy_(torch.stack(list(states)))
    return CudaValue(result, dtype)


def _activate(function: GateFunction, x: Tensor, clipped: bool = True) -> Tensor:
    if clipped and function.clip is not None:
        x = x.clamp(-function.clip, function.clip)
    return _FUNCTIONS[function.name](x, *function.parameters)


def _quantised(hidden: Tensor) -> Tensor:
    """Rounds each direction's state as ONNX's DynamicQuantizeLinear and then DequantizeLinear would."""
    least = hidden.amin((1, 2), keepdim=True).clamp(max=0)
    span = hidden.amax((1, 2), keepdim=True).clamp(min=0) - least
    # A card divides by a plain number through its reciprocal, which rounds twice.
    scale = (span / torch.full_like(span, 255)).masked_fill(span == 0, 1)
    zero = (-least / scale).round()
    return (((hidden / scale).round() + zero).clamp(0, 255) - zero) * scale


_CELLS = Cells(_activate, _quantised)
