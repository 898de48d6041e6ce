"""How the next token is chosen from the logits, by the model's generation settings."""

import numpy as np

from grt_models.language.settings import ModelSettings
from grt_models.onnx_writer import OnnxWriter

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

    def adjust(
        self,
        g: OnnxWriter,
        logits: str,
        words: int,
        tokens: str,
        length: int,
        count: str | None,
        position: str,
    ) -> tuple[str, dict[str, str]]:
        """Returns the logits after penalties and bans, and the new values of the state that these need.

        The stage has taken `count` of `length` tokens at `position`. Decode takes one, and has no `count`.
        """
        state, vocabulary = {}, np.arange(words)
        if self._penalty != 1:
            if count:
                tokens = g("Where", g("Less", np.arange(length), count), tokens, -1)
            matches = g("Where", g("Equal", g("Reshape", tokens, [-1, 1]), vocabulary), 1.0, 0.0)
            state["seen"] = g("Max", g.input("seen", np.float32, 1, words), g("ReduceMax", matches, axes=[0]))
            lowered = g(
                "Where",
                g("Less", logits, 0.0),
                g("Mul", logits, self._penalty),
                g("Div", logits, self._penalty),
            )
            logits = g("Where", g("Greater", state["seen"], 0.0), lowered, logits)

        def without(banned: list[int]) -> str:
            return g("Add", logits, np.where(np.isin(vocabulary, banned), -np.inf, 0).astype(np.float32))

        banned = list(self._never)
        if count:
            banned += self._not_first + (self.end_tokens if self._least_new else [])
        if banned:
            logits = without(banned)
        if self._least_total and self.end_tokens:
            too_soon = g("Less", g("Add", position, count or 1), self._least_total)
            logits = g("Where", too_soon, without(self.end_tokens), logits)
        if self._least_new > 1 and self.end_tokens and not count:
            state["given"] = g("Add", g.input("given", np.int64, 1), 1)
            logits = g("Where", g("Less", state["given"], self._least_new), without(self.end_tokens), logits)
        return logits, state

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
