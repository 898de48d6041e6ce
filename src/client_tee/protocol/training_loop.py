"""The training loop: for each step, which examples it takes and with what settings it updates the weights.

The TEE runs this loop on sealed data, and `grt.training.Trainer` on plain data. They differ only in how an
example reaches the GPU, which is why they give the same weights, bit for bit.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from client_tee.protocol.shuffle import Shuffle
from grt_trust.jobs.training_manifest import Plan


class PlannedStep(NamedTuple):
    number: int  # It counts from 0 across all epochs.
    epoch: int
    examples: list[tuple[int, int]]  # Each is the index of a data set, and a position in that set.
    settings: NDArray[np.float32]  # The learning rate and the optimiser's other inputs.


class TrainingLoop:
    def __init__(self, plan: Plan, dataset_sizes: Sequence[int], batch_size: int) -> None:
        self._plan = plan
        self._shuffle = Shuffle(dataset_sizes, batch_size, plan.seed)
        self.steps = plan.epochs * self._shuffle.epoch_steps

    def steps_from(self, first: int) -> Iterator[PlannedStep]:
        """Yields the steps that are left. A step depends only on its number, so a run can resume at any."""
        epoch_steps = self._shuffle.epoch_steps
        for number in range(first, self.steps):
            settings = np.array(self._plan.settings(number, epoch_steps), "<f4")
            yield PlannedStep(number, number // epoch_steps, self._shuffle.examples(number), settings)
