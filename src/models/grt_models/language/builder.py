"""Writes text generation as one ONNX model with two stages.

*prefill* takes the prompt, a chunk at a time: `tokens`, their `count`, the `budget` of new ones, and the
`sampling` settings with their `seed`. *decode* takes nothing, and gives one `token` each time until it is
`done`, when `ending` says why. They share the weights and the state: the caches of keys and values, the
position, the next token, and what is left of the budget. Work follows the count and the position.

A model for hosting also has the entry point of `grt_models.language.batch`, with caches of its own.
"""

import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx

from grt_models.language import definitions
from grt_models.language.batch import write_batch
from grt_models.language.cached_pass import CachedPass
from grt_models.language.decoding import StageRun
from grt_models.language.low_rank import AnyAdapter
from grt_models.language.settings import UnsupportedModel
from grt_models.language.sources import Network, open_network
from grt_models.onnx_writer import LazyModel, OnnxWriter

CHUNK = 32  # of a model that is exported
LARGE_CHUNK = 256
DEFAULT_CONTEXT = 256
CACHE_TYPES = ("float32", "float16")
MAX_EXPORT = 2000 << 20  # An ONNX model in one piece holds 2 GiB.

_STAGES = ("prefill", "decode")
_ENDINGS = ("stop", "length", "context")  # what the values of `ending` mean, from 1


def build_lazily(
    source: Path,
    context: int = DEFAULT_CONTEXT,
    *,
    quantise: str | None = None,
    cache: str | None = None,
    at_most: bool = False,
    stages: Sequence[str] = _STAGES,
    slots: int | None = 0,
    adapter: AnyAdapter | None = None,
) -> LazyModel:
    """Builds a model for grt, and reads no large weight. Raises UnsupportedModel.

    `source` is a folder or a GGUF file. `context` bounds the prompt and the answer together; with `at_most`,
    it is lowered to the model's own. The `cache` has half precision by default if the weights are quantised.
    A host can serve as many conversations at once as the model has `slots`; None chooses how many.
    An `adapter` is applied beside the weights. If it is only a shape, its values are an input of the model,
    which `grt_models.language.adapter_slots` describes.
    """
    graph = OnnxWriter("language model")
    network = open_network(graph, source, context, quantise, at_most, adapter)
    cache = _cache_type(network, cache)
    if stages:
        _StageWriter(graph, network, cache, LARGE_CHUNK, samples=True).write(stages)
    if slots != 0:
        write_batch(graph, network, cache, LARGE_CHUNK, slots)
    return graph.to_lazy()


def export(
    source: Path,
    context: int = DEFAULT_CONTEXT,
    stages: Sequence[str] = _STAGES,
    *,
    quantise: str | None = None,
    cache: str | None = None,
) -> OnnxWriter:
    """Builds a greedy model for one ONNX file. Unless its weights are quantised, any runtime can run it."""
    graph = OnnxWriter("language model")
    network = open_network(graph, source, context, quantise, at_most=False)
    _StageWriter(graph, network, _cache_type(network, cache), CHUNK, samples=False).write(stages)
    if graph.weight_bytes > MAX_EXPORT:
        raise UnsupportedModel(
            f"the weights are above {MAX_EXPORT >> 20} MiB, which is too much for an ONNX file; "
            "give the model itself to `grt generate` or `grt seal model`"
        )
    graph.functions += [definitions.remember(), definitions.attend()]
    return graph


def build(folder: Path, context: int = DEFAULT_CONTEXT, stages: Sequence[str] = _STAGES) -> onnx.ModelProto:
    """Returns the model that `export` builds, with its weights."""
    return export(folder, context, stages).to_proto()


def _cache_type(network: Network, chosen: str | None) -> str:
    if chosen and chosen not in CACHE_TYPES:
        raise UnsupportedModel(f"the cache must be {' or '.join(CACHE_TYPES)}, not {chosen!r}")
    return chosen or ("float16" if network.decoder.quantised else "float32")


class _StageWriter:
    def __init__(self, graph: OnnxWriter, network: Network, cache: str, chunk: int, samples: bool) -> None:
        self._g = graph
        self._decoder, self._decoding, self._answer_window, self._context = network
        self._pass = CachedPass(graph, self._decoder, cache, self._context)
        self._chunk, self._samples = min(chunk, self._context), samples
        self._position, self._next, self._left = (
            graph.input(name, np.int64, 1) for name in ("position", "next", "left")
        )

    def write(self, stages: Sequence[str]) -> None:
        writers = {"prefill": self._prefill, "decode": self._decode, "score": self._score}
        plan = [writers[stage]() for stage in stages]
        # A sealed job tests `ending`, and needs no receiver for `done`.
        self._g.metadata |= {"grt.stages": json.dumps(plan), "grt.unstaged_outputs": "done"}

    def _prefill(self) -> dict[str, object]:
        g = self._g
        step = self._chunk_of_prompt()
        x, state = self._forward(step)
        state |= self._choose(g("Gather", x, g("Sub", step.length, 1)), step)
        state["left"] = g.input("budget", np.int64, 1)
        inputs = ["tokens", "count", "budget", *(["sampling", "seed"] if self._samples else [])]
        return {"inputs": inputs, "state": self._outputs("prefill", state)}

    def _decode(self) -> dict[str, object]:
        """Writes the stage decode, which gives the token that it takes in, so that prefill gives none."""
        g = self._g
        step = StageRun(self._next, 1, self._position, in_prompt=False)
        x, state = self._forward(step)
        state |= self._choose(x, step) | {"left": g("Sub", self._left, 1)}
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

    def _score(self) -> dict[str, object]:
        """Writes a stage that gives the log-probability of the token in `targets` after each token."""
        g = self._g
        step = self._chunk_of_prompt()
        x, state = self._forward(step)
        targets = g("Unsqueeze", g("Slice", g.input("targets", np.int64, self._chunk), [0], step.length), [1])
        scores = g("GatherElements", g("LogSoftmax", self._decoder.logits(x)), targets, axis=1)
        outputs = [g.output("scores", g("Squeeze", scores, [1]))]
        return {
            "inputs": ["tokens", "count", "targets"],
            "outputs": outputs,
            "state": self._outputs("score", state | self._moved_on(step)),
        }

    def _chunk_of_prompt(self) -> StageRun:
        g = self._g
        tokens, count = g.input("tokens", np.int64, self._chunk), g.input("count", np.int64, 1)
        return StageRun(g("Slice", tokens, [0], count), count, self._position, in_prompt=True)

    def _outputs(self, stage: str, state: dict[str, str]) -> dict[str, str]:
        return {self._g.output(f"{stage}.{name}", value): name for name, value in state.items()}

    def _forward(self, step: StageRun) -> tuple[str, dict[str, str]]:
        """Returns the last layer's result for each token, and the new caches."""
        g = self._g
        offsets = g("Slice", np.arange(self._chunk), [0], step.length) if step.in_prompt else 0
        positions = g("Min", g("Add", self._position, offsets), self._context - 1)
        widest = self._context if step.in_prompt else self._answer_window

        def spans(window: int) -> str:
            return g("Max", g("Add", g("Unsqueeze", positions, [1]), [1 - window, 1]), 0)

        return self._pass.write(step.tokens, positions, positions, spans, widest)

    def _choose(self, x: str, step: StageRun) -> dict[str, str]:
        """Returns the state that follows from the last token's result, with the next token."""
        choose = self._decoding.sample if self._samples else self._decoding.choose_greedily
        return choose(self._g, self._decoder.logits(x), self._decoder.words, step) | self._moved_on(step)

    def _moved_on(self, step: StageRun) -> dict[str, str]:
        return {"position": self._g("Add", self._position, step.length)}
