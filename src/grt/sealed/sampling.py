"""Defines `Sampling`, which says how the TEE chooses each token of a language model's answer."""

import secrets
from dataclasses import dataclass
from numbers import Integral, Real

import numpy as np

from grt.errors import InputError
from grt.tensors.arrays import Array

_LIMITS = {
    "temperature": (0, 100),
    "top_k": (0, 1 << 24),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "repetition_penalty": (0.01, 100),
    "presence_penalty": (-100, 100),
    "frequency_penalty": (-100, 100),
    "seed": (-(1 << 63), (1 << 64) - 1),
}
_OPTIONAL = ("temperature", "repetition_penalty", "seed")
_WHOLE = ("top_k", "seed")
_LEAST = float(np.finfo(np.float32).tiny)  # The model takes a top-p of 0 to mean that there is none.


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """How each token of an answer is chosen, inside the TEE. A value out of range raises InputError.

    The penalties apply first, and then `temperature`, `top_k`, `top_p` and `min_p`. A temperature of 0 takes
    the likeliest token. That is the default, unless one of those three filters is set, when it is 1.
    `repetition_penalty` replaces the model's own, and counts the prompt too; the other two penalties count
    only the answer. Without a `seed`, each request draws a secret one.
    """

    temperature: float | None = None
    top_k: int = 0
    top_p: float = 1
    min_p: float = 0
    repetition_penalty: float | None = None
    presence_penalty: float = 0
    frequency_penalty: float = 0
    seed: int | None = None

    def __post_init__(self) -> None:
        for name, (low, high) in _LIMITS.items():
            value = getattr(self, name)
            kind, noun = (Integral, "a whole number") if name in _WHOLE else (Real, "a number")
            left_out = value is None and name in _OPTIONAL
            if not left_out and not (isinstance(value, kind) and low <= value <= high):  # type: ignore[operator]
                raise InputError(f"{name} must be {noun} from {low:,} to {high:,}, not {value!r:.40}")

    @property
    def effective_temperature(self) -> float:
        """The temperature, or its default if none is given."""
        has_filter = bool(self.top_k or self.top_p < 1 or self.min_p)
        return float(has_filter) if self.temperature is None else self.temperature

    def inputs(self) -> dict[str, Array]:
        """Returns the settings as a language model's inputs `sampling` and `seed`. Greedy ones are zeros."""
        filters = [self.top_k, max(self.top_p, _LEAST) if self.top_p < 1 else 0, self.min_p]
        temperature = self.effective_temperature
        penalties = [self.repetition_penalty or 0, self.presence_penalty, self.frequency_penalty]
        settings = [temperature, *(filters if temperature else [0, 0, 0]), *penalties]
        seed = secrets.randbits(64) if self.seed is None else int(self.seed) % (1 << 64)
        return {
            "sampling": np.array([settings], np.float32),
            "seed": np.array([seed], np.uint64).view(np.int64),
        }
