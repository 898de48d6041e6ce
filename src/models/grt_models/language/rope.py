"""Rotary positions: how fast each pair of a head's values turns, under each kind of scaling."""

import math

import numpy as np
from numpy.typing import NDArray

from grt_models.language.settings import ModelSettings

Floats = NDArray[np.float32]

_KINDS = ("default", "linear", "dynamic", "llama3", "yarn")


class Rope:
    def __init__(self, config: ModelSettings, head_size: int, longest: int) -> None:
        # Each of these has an older and a newer name or place. The precedence is that of transformers.
        rope = config.section("rope_scaling" if config.get("rope_scaling") else "rope_parameters")
        kind = rope.choice("rope_type" if "rope_type" in rope.values else "type", "default", _KINDS)
        base = rope.positive("rope_theta", config.positive("rope_theta", 10_000))
        original = "original_max_position_embeddings"
        trained_length = config.integer(original, rope.integer(original, longest))

        for settings in (config, rope):
            settings.require({"partial_rotary_factor": 1})
        for key, value in rope.values.items():
            if isinstance(value, dict) and kind == "default":
                raise rope.refusal(key, "use a model whose layers all have the same rope settings")
        if not {"rope_type", "type"} & rope.values.keys() and rope.get("factor", 1) != 1:
            raise rope.refusal("factor", "add the rope_type that it belongs to")

        exponents = np.arange(0, head_size, 2, dtype=np.float32) / head_size
        self._rates: Floats = (1 / np.float32(base) ** exponents).astype(np.float32)
        self._gain = 1.0
        # Dynamic scaling starts only beyond max_position_embeddings, which no context exceeds.
        if kind == "linear":
            self._slow_down(rope.positive("factor"), np.ones_like(self._rates))
        elif kind == "llama3":
            self._scale_as_llama3(rope, trained_length)
        elif kind == "yarn":
            self._scale_as_yarn(rope, base, trained_length, rope.positive("factor", longest / trained_length))

    def tables(self, context: int) -> tuple[Floats, Floats]:
        """The cosines and the sines of the angles, with a row for each position."""
        angles = np.outer(np.arange(context, dtype=np.float32), self._rates)
        cosines, sines = np.cos(angles) * self._gain, np.sin(angles) * self._gain
        return cosines.astype(np.float32), sines.astype(np.float32)

    def _slow_down(self, factor: float, shares: NDArray[np.floating]) -> None:
        """A pair with a share of 0 keeps its rate, and one with a share of 1 is slowed by the factor."""
        shares = np.clip(shares, 0, 1)
        self._rates = (self._rates * (1 - shares) + self._rates / factor * shares).astype(np.float32)

    def _scale_as_llama3(self, rope: ModelSettings, trained_length: int) -> None:
        """Pairs that turned few times over the length of training are slowed, and the others are kept."""
        few, many = rope.positive("low_freq_factor"), rope.positive("high_freq_factor")
        if many <= few:
            raise rope.invalid("high_freq_factor", "above low_freq_factor")
        turns = self._rates * trained_length / math.tau
        self._slow_down(rope.positive("factor"), (many - turns) / (many - few))

    def _scale_as_yarn(self, rope: ModelSettings, base: float, trained_length: int, factor: float) -> None:
        """Peng et al., "YaRN", 2023. The share rises with the pair's number, and attention is sharpened."""
        pairs = len(self._rates)

        def pair_that_turns(times: float) -> float:
            return pairs * math.log(trained_length / (times * math.tau), base)

        def gain(weight: float) -> float:
            return 1 + weight * math.log(max(factor, 1)) / 10

        if base <= 1:
            raise rope.invalid("rope_theta", "above 1")
        first = pair_that_turns(rope.positive("beta_fast", 32))
        last = pair_that_turns(rope.positive("beta_slow", 1))
        if rope.flag("truncate", True):
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, 2 * pairs - 1)
        self._slow_down(factor, (np.arange(pairs) - first) / (last - first or 1e-3))

        usual = gain(1)
        if rope.get("mscale") and rope.get("mscale_all_dim"):
            usual = gain(rope.positive("mscale")) / gain(rope.positive("mscale_all_dim"))
        self._gain = rope.positive("attention_factor", usual)
