"""Greedy text generation for the GPT-2 and Llama families, as one ONNX model with two stages.

*prefill* takes the prompt, a chunk at a time: `tokens`, their `count`, and the `budget` of new ones.
*decode* takes nothing, and gives one `token` each time until it is `done`. They share the weights and the
state: the caches of keys and values, the position, the next token, and what is left of the budget.
"""

import json
from collections.abc import Sequence
from functools import partial, reduce
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto

from models.language.checkpoint import FILES, Checkpoint, Unsupported
from models.language.families import FAMILIES, Family
from models.language.graph import Graph

__all__ = ["CHUNK", "DEFAULT_CONTEXT", "FILES", "Unsupported", "build"]

CHUNK = 32
DEFAULT_CONTEXT = 256


def build(
    folder: Path, context: int = DEFAULT_CONTEXT, stages: Sequence[str] = ("prefill", "decode")
) -> onnx.ModelProto:
    """`context` bounds the prompt and the answer together. Raises Unsupported."""
    graph, checkpoint = Graph(), Checkpoint(folder)
    if (kind := checkpoint.config.get("model_type")) not in tuple(FAMILIES):
        raise Unsupported(f"models of type {kind!a:.80} are not supported, only {' and '.join(FAMILIES)}")
    try:
        family = FAMILIES[kind](graph, checkpoint, context)
        if not 2 <= context <= family.longest:
            raise Unsupported(f"this model's context is from 2 to {family.longest} tokens, not {context}")
        builder = _Stages(graph, family, context, checkpoint.end_tokens)
        plan = [{"prefill": builder.prefill, "decode": builder.decode}[stage]() for stage in stages]
    except (KeyError, TypeError, ValueError, AttributeError, ZeroDivisionError) as error:
        raise Unsupported(f"the model's config.json lacks or misstates {error}; get a fresh copy") from None
    onnx.helper.set_model_props(graph.model, {"grt.stages": json.dumps(plan)})
    return graph.model


class _Stages:
    def __init__(self, graph: Graph, family: Family, context: int, end_tokens: Sequence[int]) -> None:
        self._g, self._family, self._context, self._end_tokens = graph, family, context, end_tokens
        self._position, self._next, self._left = (
            self._counter(name) for name in ("position", "next", "left")
        )

    def prefill(self) -> dict[str, object]:
        g, length = self._g, min(CHUNK, self._context)
        tokens, count = g.input("tokens", TensorProto.INT64, length), self._counter("count")
        state = self._forward(tokens, length, count) | {"left": self._counter("budget")}
        return {"inputs": ["tokens", "count", "budget"], "state": self._outputs("prefill", state)}

    def decode(self) -> dict[str, object]:
        """It gives the token that it takes in, so that prefill gives none."""
        g = self._g
        state = self._forward(self._next, 1, None) | {"left": g("Sub", self._left, 1)}
        ends = [g("Less", self._left, 2), *(g("Equal", self._next, token) for token in self._end_tokens)]
        token, done = g.output("token", self._next), g.output("done", reduce(partial(g, "Or"), ends))
        return {"outputs": [token], "state": self._outputs("decode", state), "until": done}

    def _counter(self, name: str) -> str:
        return self._g.input(name, TensorProto.INT64, 1)

    def _outputs(self, stage: str, state: dict[str, str]) -> dict[str, str]:
        return {self._g.output(f"{stage}.{name}", value): name for name, value in state.items()}

    def _forward(self, tokens: str, length: int, count: str | None) -> dict[str, str]:
        """The new state. Without `count` there is one token."""
        g, family, state = self._g, self._family, {}
        positions = g("Min", g("Add", self._position, np.arange(length)), self._context - 1)
        slots = np.arange(self._context)
        mask = g("Where", g("LessOrEqual", slots, g("Reshape", positions, [-1, 1])), 0.0, -np.inf)
        offsets = g("Sub", slots, self._position)
        fresh = g(
            "Reshape", g("And", g("GreaterOrEqual", offsets, 0), g("Less", offsets, count or 1)), [-1, 1]
        )
        sources = g("Clip", offsets, 0, length - 1) if count else None

        def remember(name: str, new: str) -> str:
            cache = g.input(name, TensorProto.FLOAT, family.kept_heads, self._context, family.head_size)
            state[name] = g("Where", fresh, g("Gather", new, sources, axis=1) if sources else new, cache)
            return g("Unsqueeze", state[name], [1])

        def attend(number: int, queries: str, keys: str, values: str) -> str:
            keys, values = remember(f"key.{number}", keys), remember(f"value.{number}", values)
            grouped = g("Reshape", queries, [family.kept_heads, -1, length, family.head_size])
            scores = g(
                "Mul", g("MatMul", grouped, g("Transpose", keys, perm=[0, 1, 3, 2])), family.head_size**-0.5
            )
            mixed = g("MatMul", g("Softmax", g("Add", scores, mask)), values)
            return g("Reshape", g("Transpose", mixed, perm=[2, 0, 1, 3]), [length, -1])

        x = family.embed(tokens, positions)
        for number in range(family.layers):
            x = family.layer(number, x, partial(attend, number))
        last = g("Gather", x, g("Sub", count, 1)) if count else x
        best = g("ArgMax", family.logits(last), axis=1, keepdims=0)
        return state | {"next": best, "position": g("Add", self._position, count or 1)}
