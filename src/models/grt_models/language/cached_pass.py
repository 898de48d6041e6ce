"""Writes one pass of some tokens through a model's layers, with the caches of their keys and values."""

import functools
from collections.abc import Callable
from typing import NamedTuple

from grt_models.language.decoder import Decoder
from grt_models.onnx_writer import OnnxWriter


class CachedPass(NamedTuple):
    """Each cache is an input with room for `capacity` tokens, whose name starts with `prefix`."""

    graph: OnnxWriter
    decoder: Decoder
    cache_type: str
    capacity: int
    prefix: str = ""

    def write(
        self, tokens: str, positions: str, places: str, spans: Callable[[int], str], widest: int
    ) -> tuple[str, dict[str, str]]:
        """Returns the last layer's result for each token, and the new value of each cache.

        A token has one of the `positions` in its text, and one of the `places` in the caches. Given a window
        of up to `widest` tokens, `spans` returns the first place that each sees, and the one after its last.
        """
        g, decoder = self.graph, self.decoder
        spans = functools.cache(spans)
        state = {}

        def attend(number: int, queries: str, keys: str, values: str) -> str:
            visible = spans(min(decoder.window(number) or widest, widest))
            names = f"{self.prefix}key.{number}", f"{self.prefix}value.{number}"
            for name, new in zip(names, (keys, values), strict=True):
                cache = g.input(name, self.cache_type, decoder.kept_heads, self.capacity, decoder.head_size)
                state[name] = g("ai.grt.Remember", cache, new, places)
            caches = (state[name] for name in names)
            mixed = g("ai.grt.Attend", queries, *caches, visible, scale=decoder.attention_scale(number))
            return g("Reshape", mixed, [0, decoder.heads * decoder.head_size])

        x = decoder.embed(tokens, positions)
        for number in range(decoder.layers):
            x = decoder.layer(number, x, functools.partial(attend, number))
        return x, state
