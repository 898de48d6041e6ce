"""Greedy text generation for the GPT-2 and Llama families, as one ONNX model with two stages.

*prefill* takes the prompt, a chunk at a time: `tokens`, their `count`, and the `budget` of new ones.
*decode* takes nothing, and gives one `token` each time until it is `done`, when `ending` says why. They
share the weights and the state: the caches of keys and values, the position, the next token, and what is left
of the budget.
"""

import json
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx

from grt_models.language.checkpoint import Checkpoint, Find, check_size, weight_files
from grt_models.language.decoding import WAY_OUT, Decoding
from grt_models.language.families import FAMILIES, Family
from grt_models.language.settings import ModelSettings, UnsupportedModel, shown
from grt_models.onnx_writer import OnnxWriter

CHUNK = 32
DEFAULT_CONTEXT = 256

_LEAST_CONTEXT = 2
_ENDINGS = ("stop", "length", "context")  # what the values of `ending` mean, from 1


class _Parts(NamedTuple):
    family: Family
    decoding: Decoding
    window: int
    weights: list[Path]


def _gather(find: Find, context: int = _LEAST_CONTEXT) -> _Parts:
    """Asks for the weights last, so that a model which cannot be built is refused before they download."""
    if not (path := find("config.json")):
        raise UnsupportedModel("the model has no config.json; check its name or its folder")
    config = ModelSettings.read(path)
    if (kind := config.get("model_type")) not in tuple(FAMILIES):
        raise UnsupportedModel(
            f"models of type {shown(kind)} are not supported, only {' and '.join(FAMILIES)}"
        )
    family = FAMILIES[kind](config)
    check_size(4 * family.least_weights())
    # transformers takes all generation settings from one file, and never mixes the two.
    generation = ModelSettings.read(path) if (path := find("generation_config.json")) else config
    decoding, window = Decoding(generation), _window(config, generation, context)
    if find("adapter_config.json"):
        raise UnsupportedModel(
            "the model has an adapter (adapter_config.json), which is not supported; "
            "merge it into the weights, and save the result in a new folder"
        )
    return _Parts(family, decoding, window, weight_files(find, config))


def find_files(find: Find) -> None:
    """Calls `find` for each file that `build` will read, so that a downloader can fetch just those.

    Raises UnsupportedModel, before any weights are asked for, if the settings rule the model out.
    """
    _gather(find)


def _window(config: ModelSettings, generation: ModelSettings, context: int) -> int:
    """How many of the latest tokens a new one attends to.

    In these families transformers applies a sliding window through its cache, and so not within the prompt.
    """
    kinds = config.get("layer_types", ["sliding_attention"])
    if not isinstance(kinds, list) or set(map(str, kinds)) not in ({"full_attention"}, {"sliding_attention"}):
        raise config.refusal("layer_types", "use a model whose layers are all of one type")
    if (
        kinds[0] == "full_attention"
        or not config.get("sliding_window")
        or not generation.get("use_cache", True)
    ):
        return context
    if (window := config.integer("sliding_window", least=2)) < context:
        # With these, transformers would apply the window to the prompt too, or to parts of it.
        generation.require({"cache_implementation": "dynamic", "prefill_chunk_size": None}, WAY_OUT)
        # Speculative decoding checks several tokens in one pass, and those would see beyond the window.
        speculation = {"prompt_lookup_num_tokens": None, "assistant_early_exit": None, "use_mtp": False}
        generation.require(speculation, WAY_OUT)
    return min(window, context)


def build(
    folder: Path, context: int = DEFAULT_CONTEXT, stages: Sequence[str] = ("prefill", "decode")
) -> onnx.ModelProto:
    """`context` bounds the prompt and the answer together. Raises Unsupported."""
    parts = _gather(lambda name: folder / name if (folder / name).is_file() else None, context)
    graph = OnnxWriter("language model")
    parts.family.load(graph, Checkpoint(parts.weights), context)
    if not _LEAST_CONTEXT <= context <= parts.family.longest:
        raise UnsupportedModel(
            f"this model's context is from {_LEAST_CONTEXT} to {parts.family.longest} tokens, not {context}"
        )
    builder = _Stages(graph, parts, context)
    plan = [{"prefill": builder.prefill, "decode": builder.decode}[stage]() for stage in stages]
    model = graph.to_proto()
    # A sealed job tests `ending`, and needs no receiver for `done`.
    onnx.helper.set_model_props(model, {"grt.stages": json.dumps(plan), "grt.unstaged_outputs": "done"})
    return model


class _Stages:
    def __init__(self, graph: OnnxWriter, parts: _Parts, context: int) -> None:
        self._g, self._family, self._decoding, self._context = graph, parts.family, parts.decoding, context
        self._window = parts.window
        self._position, self._next, self._left = (
            self._g.input(name, np.int64, 1) for name in ("position", "next", "left")
        )

    def prefill(self) -> dict[str, object]:
        g, length = self._g, min(CHUNK, self._context)
        tokens, count = g.input("tokens", np.int64, length), self._g.input("count", np.int64, 1)
        state = self._forward(tokens, length, count) | {"left": self._g.input("budget", np.int64, 1)}
        return {"inputs": ["tokens", "count", "budget"], "state": self._outputs("prefill", state)}

    def decode(self) -> dict[str, object]:
        """It gives the token that it takes in, so that prefill gives none."""
        g = self._g
        state = self._forward(self._next, 1, None) | {"left": g("Sub", self._left, 1)}
        stop, length, context = range(1, len(_ENDINGS) + 1)
        # The budget never exceeds the room in the context, so it runs out in both cases.
        limit = g("Where", g("Less", self._position, self._context - 1), length, context)
        ending = g("Where", g("Less", self._left, 2), limit, 0)
        for end_token in self._decoding.end_tokens:
            ending = g("Where", g("Equal", self._next, end_token), stop, ending)
        token = g.output("token", self._next)
        g.output("done", g("Greater", ending, 0))
        feedback = self._outputs("decode", state)
        until = g.output("ending", ending)  # Programs may take outputs by position, so this one comes last.
        return {"outputs": [token], "until": until, "endings": _ENDINGS, "state": feedback}

    def _outputs(self, stage: str, state: dict[str, str]) -> dict[str, str]:
        return {self._g.output(f"{stage}.{name}", value): name for name, value in state.items()}

    def _forward(self, tokens: str, length: int, count: str | None) -> dict[str, str]:
        """The new state. Without `count` there is one token."""
        g, family, state = self._g, self._family, {}
        positions = g("Min", g("Add", self._position, np.arange(length)), self._context - 1)
        slots = np.arange(self._context)
        visible = g("LessOrEqual", slots, g("Reshape", positions, [-1, 1]))
        if self._window < self._context and not count:
            visible = g("And", visible, g("Greater", slots, g("Sub", positions, self._window)))
        mask = g("Where", visible, 0.0, -np.inf)
        offsets = g("Sub", slots, self._position)
        fresh = g(
            "Reshape", g("And", g("GreaterOrEqual", offsets, 0), g("Less", offsets, count or 1)), [-1, 1]
        )
        sources = g("Clip", offsets, 0, length - 1) if count else None

        def remember(name: str, new: str) -> str:
            cache = g.input(name, np.float32, family.kept_heads, self._context, family.head_size)
            state[name] = g("Where", fresh, g("Gather", new, sources, axis=1) if sources else new, cache)
            return g("Unsqueeze", state[name], [1])

        def attend(number: int, queries: str, keys: str, values: str) -> str:
            keys, values = remember(f"key.{number}", keys), remember(f"value.{number}", values)
            grouped = g("Reshape", queries, [family.kept_heads, -1, length, family.head_size])
            scores = g(
                "Mul",
                g("MatMul", grouped, g("Transpose", keys, perm=[0, 1, 3, 2])),
                family.attention_scale(number),
            )
            mixed = g("MatMul", g("Softmax", g("Add", scores, mask)), values)
            return g("Reshape", g("Transpose", mixed, perm=[2, 0, 1, 3]), [length, -1])

        x = family.embed(tokens, positions)
        for number in range(family.layers):
            x = family.layer(number, x, partial(attend, number))
        last = g("Gather", x, g("Sub", count, 1)) if count else x
        logits, kept = self._decoding.adjust(
            g, family.logits(last), family.words, tokens, length, count, self._position
        )
        best = g("ArgMax", logits, axis=1, keepdims=0)
        return state | kept | {"next": best, "position": g("Add", self._position, count or 1)}
