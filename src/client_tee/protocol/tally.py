"""Defines the numbers that training reports to its receivers, which checkpoints keep too."""

import math
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from grt_trust.jobs.manifest import Recipe
from grt_trust.jobs.training_manifest import SCORE_NAMES, TrainingManifest


class HeldOutScore(NamedTuple):
    """How the model does on all the held-out examples. Both are NaN if every label is ignored."""

    loss: float  # the mean over the labels or targets
    accuracy: float | None  # the share of them that it gets right; None for squared error


class Tally:
    """`numbers` is the stored form, and the other arrays are views of it."""

    def __init__(self, epochs: int, has_held_out: bool) -> None:
        evaluations = epochs + 1 if has_held_out else 0
        self.numbers = np.zeros(epochs + 1 + evaluations * len(SCORE_NAMES), "<f8")
        self.losses = self.numbers[:epochs]  # each epoch's sum of its steps' losses
        self.bad_steps = self.numbers[epochs : epochs + 1]  # how many steps met a bad index
        self._scores = self.numbers[epochs + 1 :].reshape(evaluations, len(SCORE_NAMES))

    @classmethod
    def of(cls, manifest: TrainingManifest) -> Self:
        return cls(manifest.plan.epochs, manifest.held_out > 0)

    def read(self, stored: bytes | bytearray) -> int:
        """Takes the numbers from the start of `stored`, and returns their size."""
        self.numbers[:] = np.frombuffer(stored, "<f8", len(self.numbers))
        return self.numbers.nbytes

    def add_scores(self, epochs_done: int, scores: NDArray[np.float32]) -> None:
        """Adds the scores of some held-out examples, which have a row each."""
        with np.errstate(all="ignore"):  # A warning would tell the host of the data.
            self._scores[epochs_done] += scores.sum(0, np.float64)

    def held_out(self, recipe: Recipe | None) -> tuple[HeldOutScore, ...]:
        """Returns the scores before training and after each epoch, or nothing if no data is held out."""
        has_accuracy = recipe is not None and recipe.loss != "squared-error"
        return tuple(
            HeldOutScore(loss / (count or math.nan), correct / (count or math.nan) if has_accuracy else None)
            for loss, correct, count in self._scores.tolist()
        )
