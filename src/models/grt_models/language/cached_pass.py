"""Writes one pass of some tokens through a model's layers, with the caches of their keys and values."""

import functools
from collections.abc import Callable
from typing import NamedTuple

from grt_models.language.decoder import Decoder
from grt_models.onnx_writer import OnnxWriter


class CachedPass(NamedTuple):
    """Each cache is an input with room for `capacity` tokens, whose name starts with `prefix`."""

    graph: OnnxWriter
    family: Decoder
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
        g, family = self.graph, self.family
        spans = functools.cache(spans)
        state = {}

        def attend(number: int, queries: str, keys: str, values: str) -> str:
            visible = spans(min(family.window(number) or widest, widest))
            names = f"{self.prefix}key.{number}", f"{self.prefix}value.{number}"
            for name, new in zip(names, (keys, values), strict=True):
                cache = g.input(name, self.cache_type, family.kept_heads, self.capacity, family.head_size)
                state[name] = g("ai.grt.Remember", cache, new, places)
            caches = (state[name] for name in names)
            mixed = g("ai.grt.Attend", queries, *caches, visible, scale=family.attention_scale(number))
            return g("Reshape", mixed, [0, family.heads * family.head_size])

        x = family.embed(tokens, positions)
        for number in range(family.layers):
            x = family.layer(number, x, functools.partial(attend, number))
        return x, state
