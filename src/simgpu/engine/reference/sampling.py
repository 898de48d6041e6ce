"""The numpy engine's choice of a token from logits, as `gpuspec.shaders.Sample` defines it."""

import numpy as np

from simgpu.engine.reference.elementwise import Array

_MASK = (1 << 64) - 1
SPLIT_MIX_INCREMENT = 0x9E3779B97F4A7C15  # This and the multipliers are Steele, Lea and Flood's.
SPLIT_MIX_ROUNDS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB))


def sample(logits: Array, settings: Array, draws: Array) -> Array:
    rows, _ = logits.shape
    if (settings.shape, draws.shape) != ((rows, 4), (rows, 2)):
        raise ValueError("each row of logits needs four settings, a seed and a counter")
    if [array.dtype.name for array in (logits, settings, draws)] != ["float32", "float32", "int64"]:
        raise TypeError("sampling takes float32 logits and settings, and int64 seeds")
    return np.array(list(map(_choose, logits, settings, draws.tolist())), np.int64)


def uniform(seed: int, counter: int) -> float:
    """Returns a number from 0 to below 1."""
    return (_split_mix(_split_mix(seed, 1), counter) >> 11) / (1 << 53)


def _split_mix(state: int, steps: int) -> int:
    bits = (state + steps * SPLIT_MIX_INCREMENT) & _MASK
    for shift, multiplier in SPLIT_MIX_ROUNDS:
        bits = (bits ^ bits >> shift) * multiplier & _MASK
    return bits ^ bits >> 31


def _choose(logits: Array, settings: Array, draw: list[int]) -> int:
    temperature, top_k, top_p, min_p = settings
    logits = np.where(np.isnan(logits), -np.inf, logits)
    best = int(logits.argmax())
    if not (temperature > 0 and np.isfinite(logits[best])):
        return best
    odds = np.nan_to_num(np.exp((logits - logits[best]) / temperature))  # The best token's are 1.
    if 1 <= top_k < len(odds):
        odds[logits < np.sort(logits)[-int(top_k)]] = 0
    if 0 < top_p < 1:
        falling = np.sort(odds)[::-1]
        totals = falling.cumsum(dtype=np.float64)
        odds[odds < falling[totals.searchsorted(top_p * totals[-1])]] = 0
    odds[odds < min(min_p, 1)] = 0
    totals = odds.cumsum(dtype=np.float64)
    return int(totals.searchsorted(uniform(*draw) * totals[-1], "right"))
