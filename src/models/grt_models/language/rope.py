"""Works out rotary positions: how fast each pair of a head's values turns, under each kind of scaling."""

import math

import numpy as np
from numpy.typing import NDArray

from grt_models.language.settings import ModelSettings

Floats = NDArray[np.float32]

DEFAULT_BASE = 10_000

_KINDS = ("default", "linear", "dynamic", "llama3", "yarn")
_LONG_KINDS = ("default", "longrope", "su", "yarn")  # In Phi-3, the last two are older names for longrope.
_TRAINED_LENGTH = "original_max_position_embeddings"
_PARTIAL = "partial_rotary_factor"


class Rope:
    """The rates at which the first `turning` values of a head turn, in pairs."""

    def __init__(self, base: float, head_size: int, turning: int | None = None) -> None:
        self._base, self._pairs, turning = base, head_size // 2, turning or head_size
        exponents = np.arange(0, turning, 2, dtype=np.float32) / turning
        self._rates: Floats = (1 / np.float32(base) ** exponents).astype(np.float32)
        self._long: tuple[int, Floats] | None = None  # the rates for a context above some length
        self.gain = 1.0

    def table(self, context: int) -> Floats:
        """Returns [positions, 2, pairs]: the cosines and the sines of the angles."""
        rates = self._long[1] if self._long and context > self._long[0] else self._rates
        table = np.zeros((context, 2, self._pairs), np.float32)
        table[:, 0] = 1
        cosines, sines = table[:, 0, : len(rates)], table[:, 1, : len(rates)]
        np.multiply(np.arange(context, dtype=np.float32)[:, None], rates, out=sines)
        np.cos(sines, out=cosines)
        np.sin(sines, out=sines)
        table[..., : len(rates)] *= self.gain
        return table

    def order(self, paired: bool) -> NDArray[np.intp] | None:
        """Returns the order of a head's values that puts each pair half a head apart, or None if they are so.

        The values that do not turn become pairs whose angle is zero. Attention's scores stay the same, since
        queries and keys are reordered alike.
        """
        turning, still = np.split(np.arange(2 * self._pairs), [2 * len(self._rates)])
        if not (paired or len(still)):
            return None
        halves = turning.reshape(-1, 2).T if paired else turning.reshape(2, -1)
        return np.hstack([halves, still.reshape(2, -1)]).ravel()

    def slow_down(self, factor: float | Floats, shares: float | NDArray[np.floating] = 1) -> None:
        """A pair with a share of 0 keeps its rate, and one with a share of 1 is slowed by the factor."""
        shares = np.clip(shares, 0, 1)
        self._rates = (self._rates * (1 - shares) + self._rates / factor * shares).astype(np.float32)

    def scale_as_llama3(self, factor: float, trained_length: int, few: float, many: float) -> None:
        """Pairs that turned few times over the length of training are slowed, and the others are kept."""
        turns = self._rates * trained_length / math.tau
        self.slow_down(factor, (many - turns) / (many - few))

    def scale_as_yarn(
        self, factor: float, trained_length: int, fast: float, slow: float, whole: bool
    ) -> None:
        """Peng et al., "YaRN", 2023. The share rises with the pair's number, and attention is sharpened."""
        pairs = len(self._rates)
        first, last = (pairs * math.log(trained_length / (n * math.tau), self._base) for n in (fast, slow))
        if whole:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, 2 * pairs - 1)
        self.slow_down(factor, (np.arange(pairs) - first) / (last - first or 1e-3))
        self.gain = _yarn_gain(factor, 1)

    def scale_by_context(self, trained_length: int, short: Floats, long: Floats) -> None:
        """Ding et al., "LongRoPE", 2024. Each pair has a factor for short texts, and one for long ones.

        The context chooses between them, as in llama.cpp, since keys stay in the cache as they were turned.
        """
        self._long = trained_length, self._rates / long
        self.slow_down(short)


def read_rope(config: ModelSettings, head_size: int, longest: int, long_or_partial: bool) -> Rope:
    """Each setting has an older and a newer name or place. The precedence is that of transformers."""
    rope = config.section("rope_scaling" if config.get("rope_scaling") else "rope_parameters")
    trained_length = config.integer(_TRAINED_LENGTH, rope.integer(_TRAINED_LENGTH, longest))
    base = rope.positive("rope_theta", config.positive("rope_theta", DEFAULT_BASE))
    if long_or_partial:
        return _read_long(
            rope if _PARTIAL in rope.values else config, rope, base, head_size, trained_length, longest
        )
    config.require({_PARTIAL: 1})
    return _read_scaled(rope, base, head_size, trained_length, longest)


def read_ropes_by_layer_type(config: ModelSettings, head_size: int, longest: int) -> tuple[Rope, Rope]:
    """Returns the ropes of the layers that see all tokens, and of those that have a window."""
    by_type = config.section("rope_parameters")
    by_type.require(
        {key: None for key in by_type.values if key not in ("full_attention", "sliding_attention")},
        "put it under full_attention or sliding_attention",
    )
    config.require({_PARTIAL: 1})
    full = by_type.section("full_attention")
    if config.get("rope_scaling"):
        older = config.section("rope_scaling")
        # transformers fills in the type before it adds these, so the older key "type" has no effect here.
        if "rope_type" not in older.values and (not by_type.values or "rope_type" in full.values):
            older.require({"type": "default"}, "name it rope_type")
        full = older.with_defaults(full.values)

    def read(rope: ModelSettings, base_key: str) -> Rope:
        base = rope.positive("rope_theta", config.positive(base_key))
        return _read_scaled(rope, base, head_size, rope.integer(_TRAINED_LENGTH, longest), longest)

    return read(full, "rope_theta"), read(by_type.section("sliding_attention"), "rope_local_base_freq")


def _kind(rope: ModelSettings, kinds: tuple[str, ...]) -> str:
    kind = rope.choice("rope_type" if "rope_type" in rope.values else "type", "default", kinds)
    for key, value in rope.values.items():
        if isinstance(value, dict) and kind == "default":
            raise rope.refusal(key, "use a model whose layers all have the same rope settings")
    if not {"rope_type", "type"} & rope.values.keys() and rope.get("factor", 1) != 1:
        raise rope.refusal("factor", "add the rope_type that it belongs to")
    return kind


def _read_scaled(rope: ModelSettings, base: float, head_size: int, trained_length: int, longest: int) -> Rope:
    kind, result = _kind(rope, _KINDS), Rope(base, head_size)
    rope.require({_PARTIAL: 1})
    # Dynamic scaling starts only beyond max_position_embeddings, which no context exceeds.
    if kind == "linear":
        result.slow_down(rope.positive("factor"))
    elif kind == "llama3":
        few, many = rope.positive("low_freq_factor"), rope.positive("high_freq_factor")
        if many <= few:
            raise rope.invalid("high_freq_factor", "above low_freq_factor")
        result.scale_as_llama3(rope.positive("factor"), trained_length, few, many)
    elif kind == "yarn":
        if base <= 1:
            raise rope.invalid("rope_theta", "above 1")
        factor = rope.positive("factor", longest / trained_length)
        fast, slow = rope.positive("beta_fast", 32), rope.positive("beta_slow", 1)
        result.scale_as_yarn(factor, trained_length, fast, slow, rope.flag("truncate", True))
        if rope.get("mscale") and rope.get("mscale_all_dim"):
            own, overall = (_yarn_gain(factor, rope.positive(key)) for key in ("mscale", "mscale_all_dim"))
            result.gain = own / overall
        result.gain = rope.positive("attention_factor", result.gain)
    return result


def _read_long(
    with_share: ModelSettings,
    rope: ModelSettings,
    base: float,
    head_size: int,
    trained_length: int,
    longest: int,
) -> Rope:
    share = with_share.positive(_PARTIAL, 1)
    turning = int(head_size * min(share, 1))
    if share > 1 or turning % 2 or not turning:
        raise with_share.invalid(_PARTIAL, "a share of a head that is an even number of values")
    result = Rope(base, head_size, turning)
    if _kind(rope, _LONG_KINDS) == "default":
        return result

    def factors(key: str) -> Floats:
        values = rope.get(key)
        if (
            not isinstance(values, list)
            or len(values) != turning // 2
            or not all(type(it) in (int, float) and 1e-30 < it < 1e30 for it in values)
        ):
            raise rope.invalid(key, f"a list of {turning // 2} positive numbers")
        return np.array(values, np.float32)

    result.scale_by_context(trained_length, factors("short_factor"), factors("long_factor"))
    factor = rope.positive("factor", longest / trained_length)
    usual = math.sqrt(1 + math.log(max(factor, 1), max(trained_length, 2)))
    result.gain = rope.positive("attention_factor", usual)
    return result


def _yarn_gain(factor: float, weight: float) -> float:
    return 1 + weight * math.log(max(factor, 1)) / 10
