"""The training loop: which examples each step takes, with what settings, and when held-out ones are scored.

The TEE runs this loop on sealed data, and `grt.training.Trainer` on plain data. They differ only in how an
example reaches the GPU, which is why they give the same weights, bit for bit.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from client_tee.protocol.shuffle import Shuffle
from grt_trust.jobs.training_manifest import Plan, TrainingManifest

Vector = NDArray[np.float32]


class Batch(NamedTuple):
    """The examples of one run of the model."""

    number: int  # It is unique in the job, and chooses the run's random numbers.
    examples: list[tuple[int, int]]  # Each is the index of a data set, and a position in that set.
    counted: int  # Any examples after so many only fill the last batch of held-out ones.


class Round(NamedTuple):
    """Batches that run on the same weights: a step's shares, or at most as many held-out batches."""

    step: int  # It counts from 0 across all epochs.
    epoch: int  # The number of epochs that are done.
    batches: list[Batch]
    settings: Vector | None  # The optimiser's inputs, or None if the batches are to be scored.
    ends_step: bool  # An epoch's last step ends only after its scores, so that a checkpoint has them.


class TrainingLoop:
    def __init__(self, plan: Plan, trained_on: Sequence[int], batch_size: int, sizes: Sequence[int]) -> None:
        """Of each data set, whose `sizes` are given, the first `trained_on` examples are not held out."""
        self._plan, self._batch_size = plan, batch_size
        self._shuffle = Shuffle(trained_on, batch_size * plan.share_count, plan.seed)
        self._held_out = list(itertools.starmap(range, zip(trained_on, sizes, strict=True)))
        self._held_out_batches = -(-sum(map(len, self._held_out)) // batch_size)
        self.epoch_steps = self._shuffle.epoch_steps
        self.steps = plan.epochs * self.epoch_steps

    @classmethod
    def of(cls, manifest: TrainingManifest) -> Self:
        data = manifest.data
        return cls(
            manifest.plan,
            [card.trained_on for card in data],
            manifest.batch,
            [card.examples for card in data],
        )

    def rounds_from(self, first: int) -> Iterator[Round]:
        """Yields the rounds that are left. A step depends only on its number, so a run can resume at any."""
        plan, size = self._plan, self._batch_size
        if first == 0:
            yield from self._evaluation(0, 0)
        for step in range(first, self.steps):
            examples = self._shuffle.examples(step)
            batches = [
                Batch(step * plan.share_count + share, examples[share * size : (share + 1) * size], size)
                for share in range(plan.share_count)
            ]
            settings = np.array([*plan.settings(step, self.epoch_steps), plan.clip_norm or math.inf], "<f4")
            epoch = step // self.epoch_steps
            scores_follow = self._held_out_batches > 0 and (step + 1) % self.epoch_steps == 0
            yield Round(step, epoch, batches, settings, not scores_follow)
            if scores_follow:
                yield from self._evaluation(step, epoch + 1)

    def _evaluation(self, step: int, epochs_done: int) -> Iterator[Round]:
        size, shares, count = self._batch_size, self._plan.share_count, self._held_out_batches
        first_number = self.steps * shares + epochs_done * count
        examples = ((dataset, position) for dataset, part in enumerate(self._held_out) for position in part)
        for start in range(0, count, shares):
            batches = []
            for index in range(start, min(start + shares, count)):
                taken = list(itertools.islice(examples, size))
                batches.append(
                    Batch(first_number + index, taken + taken[:1] * (size - len(taken)), len(taken))
                )
            yield Round(step, epochs_done, batches, None, epochs_done > 0 and start + shares >= count)


def add_in_order(total: Vector | None, share: Vector) -> Vector:
    """Adds the next share to the total, in place. Floats round, so the order matters."""
    if total is None:
        return share
    with np.errstate(all="ignore"):  # A warning would tell the host of the data.
        return np.add(total, share, out=total)
