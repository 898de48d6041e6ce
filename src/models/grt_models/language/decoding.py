"""Chooses the next token from the logits, by the model's generation settings and the request's."""

from typing import NamedTuple

import numpy as np

from grt_models.language.settings import ModelSettings
from grt_models.onnx_writer import OnnxWriter, Operand

# What would change a greedy answer and is not built, each with the value at which it does nothing.
_NOT_BUILT: dict[str, object] = {
    "assistant_ensemble_weight": None,
    "constraints": None,
    "dola_layers": None,
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "exponential_decay_length_penalty": None,
    "force_bos_token_to_be_generated": False,
    "force_words_ids": None,
    "forced_bos_token_id": None,
    "forced_decoder_ids": [],
    "forced_eos_token_id": None,
    "guidance_scale": 1,
    "max_time": None,
    "no_repeat_ngram_size": 0,
    "num_beams": 1,
    "penalty_alpha": 0,
    "remove_invalid_values": False,
    "sequence_bias": [],
    "stop_strings": [],
    "token_healing": False,
    "watermarking_config": None,
}
WAY_OUT = "to generate without it, remove it from that file in a folder that holds the model"


class StageRun(NamedTuple):
    """One run of a stage, which takes `length` tokens at `position`."""

    tokens: str
    length: str | int
    position: str
    in_prompt: bool


class Draws(NamedTuple):
    """The tokens that one run of a batch chooses. Each tensor has a row for each."""

    settings: str  # as `Decoding.sample` takes them
    seeds: str  # and counters, as `ai.grt.Sample` takes them
    length: str  # of the prompt and the answer so far
    answered: str  # the length of the answer so far
    seen: str  # not zero for each token of the prompt and the answer
    uses: str  # how often the answer has each token


class Decoding:
    """Applies the generation settings to the logits. A setting that is absent adds nothing to the graph."""

    def __init__(self, settings: ModelSettings) -> None:
        settings.require(_NOT_BUILT, WAY_OUT)
        if settings.get("cache_implementation") == "quantized":
            raise settings.refusal("cache_implementation", WAY_OUT)
        self.end_tokens = settings.tokens("eos_token_id")
        self._penalty = settings.positive("repetition_penalty", 1)
        self._never = settings.tokens("suppress_tokens") + self._bad_words(settings)
        self._not_first = settings.tokens("begin_suppress_tokens")
        self._least_new = settings.integer("min_new_tokens", 0, least=0)
        overridden = "min_new_tokens" in settings.values
        self._least_total = 0 if overridden else settings.integer("min_length", 0, least=0)

    def choose_greedily(self, g: OnnxWriter, logits: str, words: int, step: StageRun) -> dict[str, str]:
        """Returns the likeliest token as `next`, and the new values of the state that choosing it needs."""
        state: dict[str, str] = {}
        if self._penalty != 1:
            state["seen"] = _counted(g, "seen", words, step)
            logits = _with_repetition_penalty(g, logits, state["seen"], self._penalty)
        logits = self._with_bans(g, logits, words, step, state)
        return state | {"next": g("ArgMax", logits, axis=1, keepdims=0)}

    def sample(self, g: OnnxWriter, logits: str, words: int, step: StageRun) -> dict[str, str]:
        """Does as `choose_greedily` does, but by the request's inputs `sampling` and `seed`.

        The first holds temperature, top-k, top-p and min-p, and then the penalties for repetition, presence
        and frequency. A zero turns each off, or leaves the model's own penalty for repetition.
        """
        settings, seed = g.input("sampling", np.float32, 1, 7), g.input("seed", np.int64, 1)
        state = {"seen": _counted(g, "seen", words, step)}
        logits = _with_repetition_penalty(g, logits, state["seen"], self._repetition_penalty(g, settings))
        if not step.in_prompt:  # These two count the answer's tokens alone.
            state["uses"] = _counted(g, "uses", words, step)
            logits = _with_fines(g, logits, state["uses"], settings)
        logits = self._with_bans(g, logits, words, step, state)
        draw = g("Unsqueeze", g("Concat", seed, g("Add", step.position, step.length), axis=0), [0])
        return state | {"next": g("ai.grt.Sample", logits, g("Slice", settings, [0], [4], [1]), draw)}

    def sample_each(self, g: OnnxWriter, logits: str, words: int, draws: Draws) -> str:
        """Returns a token for each row of logits, as `sample` would choose it for that row alone."""
        logits = _with_repetition_penalty(g, logits, draws.seen, self._repetition_penalty(g, draws.settings))
        logits = _with_fines(g, logits, draws.uses, draws.settings)
        if self._never:
            logits = _without(g, logits, words, self._never)
        for banned, count, least in (
            (self._not_first, draws.answered, 1),
            (self.end_tokens, draws.answered, self._least_new),
            (self.end_tokens, draws.length, self._least_total),
        ):
            if banned and least:
                logits = g("Where", g("Less", count, least), _without(g, logits, words, banned), logits)
        return g("ai.grt.Sample", logits, g("Slice", draws.settings, [0], [4], [1]), draws.seeds)

    def _repetition_penalty(self, g: OnnxWriter, settings: str) -> str:
        requested = g("Slice", settings, [4], [5], [1])
        return g("Where", g("Greater", requested, 0.0), requested, self._penalty)

    def _with_bans(
        self, g: OnnxWriter, logits: str, words: int, step: StageRun, state: dict[str, str]
    ) -> str:
        """Sets the logit of each token that may not come next to minus infinity, and adds to `state`."""

        def without(banned: list[int]) -> str:
            return _without(g, logits, words, banned)

        banned = list(self._never)
        if step.in_prompt:
            banned += self._not_first + (self.end_tokens if self._least_new else [])
        if banned:
            logits = without(banned)
        if self._least_total and self.end_tokens:
            too_soon = g("Less", g("Add", step.position, step.length), self._least_total)
            logits = g("Where", too_soon, without(self.end_tokens), logits)
        if self._least_new > 1 and self.end_tokens and not step.in_prompt:
            state["given"] = g("Add", g.input("given", np.int64, 1), 1)
            logits = g("Where", g("Less", state["given"], self._least_new), without(self.end_tokens), logits)
        return logits

    def _bad_words(self, settings: ModelSettings) -> list[int]:
        words = settings.get("bad_words_ids", [])
        if not isinstance(words, list):
            raise settings.invalid("bad_words_ids", "a list of lists of token numbers")
        banned = []
        for word in words:
            match word:
                case [int(token)]:
                    banned.append(token)
                case _:
                    raise settings.refusal("bad_words_ids", "keep only the entries that have one token")
        # transformers does not let this setting ban an end token.
        return [token for token in banned if token not in self.end_tokens]


def _without(g: OnnxWriter, logits: str, words: int, banned: list[int]) -> str:
    return g("Add", logits, np.where(np.isin(np.arange(words), banned), -np.inf, 0).astype(np.float32))


def _with_fines(g: OnnxWriter, logits: str, uses: str, settings: str) -> str:
    """Applies the penalties for presence and frequency."""
    presence, frequency = (g("Slice", settings, [n], [n + 1], [1]) for n in (5, 6))
    return g("Sub", logits, g("Add", g("Mul", g("Min", uses, 1.0), presence), g("Mul", uses, frequency)))


def _with_repetition_penalty(g: OnnxWriter, logits: str, seen: str, penalty: Operand) -> str:
    """Lowers the logit of each token that the prompt or the answer has so far."""
    lowered = g("Where", g("Less", logits, 0.0), g("Mul", logits, penalty), g("Div", logits, penalty))
    return g("Where", g("Greater", seen, 0.0), lowered, logits)


def _counted(g: OnnxWriter, name: str, words: int, step: StageRun) -> str:
    """Returns the state `name`, which has a count for each token, with the step's tokens added."""
    tokens = g("Unsqueeze", step.tokens, [0])
    ones = g("Expand", 1.0, g("Shape", tokens))
    return g("ScatterElements", g.input(name, np.float32, 1, words), tokens, ones, axis=1, reduction="add")
