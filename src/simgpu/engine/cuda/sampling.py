"""The cuda engine's choice of a token from logits, as `gpuspec.shaders.Sample` defines it.

The settings are data, so every filter is computed for every row, and a mask says where it applies.
"""

import math

import torch
from torch import Tensor

from simgpu.engine.cuda.values import CudaValue, require
from simgpu.engine.reference.sampling import SPLIT_MIX_INCREMENT, SPLIT_MIX_ROUNDS


def sample(logits: CudaValue, settings: CudaValue, draws: CudaValue) -> CudaValue:
    rows, words = logits.tensor.shape
    require((settings.tensor.shape, draws.tensor.shape) == ((rows, 4), (rows, 2)))
    require((logits.dtype, settings.dtype, draws.dtype) == ("float32", "float32", "int64"))
    temperature, top_k, top_p, min_p = settings.tensor.split(1, 1)
    scores = logits.tensor.masked_fill(logits.tensor.isnan(), -math.inf)
    best = scores.argmax(1, keepdim=True)
    peak = scores.gather(1, best)
    odds = ((scores - peak) / temperature).exp().nan_to_num()  # The best token's are 1.

    ranked, order = scores.sort(descending=True)
    count = top_k.masked_fill(~((top_k >= 1) & (top_k < words)), words).long().clamp(max=words)
    odds = odds.masked_fill(scores < ranked.gather(1, count - 1), 0)

    falling = odds.gather(1, order)
    totals = falling.cumsum(1, dtype=torch.float64)
    last = (totals[:, :-1] < top_p * totals[:, -1:]).sum(1, keepdim=True)
    odds = odds.masked_fill((odds < falling.gather(1, last)) & (top_p > 0) & (top_p < 1), 0)
    odds = odds.masked_fill(odds < min_p.clamp(max=1), 0)

    totals = odds.cumsum(1, dtype=torch.float64)
    drawn = (totals[:, :-1] <= _uniform(*draws.tensor.split(1, 1)) * totals[:, -1:]).sum(1, keepdim=True)
    return CudaValue(torch.where((temperature > 0) & peak.isfinite(), drawn, best)[:, 0], "int64")


def _uniform(seeds: Tensor, counters: Tensor) -> Tensor:
    """Returns numbers from 0 to below 1."""
    return _shifted(_split_mix(_split_mix(seeds, 1), counters), 11).double() * 2.0**-53


def _split_mix(states: Tensor, steps: Tensor | int) -> Tensor:
    bits = states + steps * _signed(SPLIT_MIX_INCREMENT)
    for shift, multiplier in SPLIT_MIX_ROUNDS:
        bits = (bits ^ _shifted(bits, shift)) * _signed(multiplier)
    return bits ^ _shifted(bits, 31)


def _shifted(bits: Tensor, count: int) -> Tensor:
    """Shifts right the uint64s that these int64s hold."""
    return (bits >> count) & ((1 << 64 - count) - 1)


def _signed(number: int) -> int:
    """Returns the int64 that has the bits of a uint64."""
    return number - (number >> 63 << 64)
