"""The numpy engine's attention, in which each token sees a span of the keys."""

import numpy as np

from simgpu.engine.reference.elementwise import Array


def attend(scale: float, queries: Array, keys: Array, values: Array, spans: Array) -> Array:
    tokens, heads, size = queries.shape
    groups, length, width = values.shape
    if keys.shape != (groups, length, size) or spans.shape != (tokens, 2) or spans.dtype != np.int64:
        raise ValueError("the operands of attention do not fit together")
    if (
        queries.dtype != np.float32
        or keys.dtype != values.dtype
        or keys.dtype not in (np.float16, np.float32)
    ):
        raise TypeError("attention takes float32, and keys and values of float16 too")
    grouped = queries.reshape(tokens, groups, heads // groups, size) * np.float32(scale)
    result = np.zeros((*grouped.shape[:-1], width), np.float32)
    for token, (first, end) in enumerate(spans.clip(0, length).tolist()):
        if first < end:
            scores = grouped[token] @ keys[:, first:end].astype(np.float32, copy=False).swapaxes(1, 2)
            powers = np.exp(scores - scores.max(-1, keepdims=True))
            mixed = powers @ values[:, first:end].astype(np.float32, copy=False)
            result[token] = mixed / powers.sum(-1, keepdims=True)
    return result.reshape(tokens, heads, width)
