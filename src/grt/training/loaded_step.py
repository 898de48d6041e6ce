"""Defines `LoadedStep`, a training step that is loaded in a TEE and runs on plain batches."""

from collections.abc import Iterable, Sequence

import numpy as np

from client_tee.protocol.training_loop import add_in_order
from grt.recordings.recording import Recording
from grt.tee.client import Tee, io_map
from grt.tensors.arrays import Array
from grt.training.step import TrainingStep
from grt_trust.jobs.training_manifest import FUSED_SETTING_NAMES, LOSS, SCORES, SETTINGS, SHARE, TOTAL, Plan

_GRADIENT, _UPDATE, _EVALUATION = range(3)


class LoadedStep:
    """A step in a TEE.

    A batch is given as an array for each field, and its number in the plan, which seeds its Dropout.
    """

    def __init__(self, tee: Tee, step: TrainingStep, plan: Plan, recording: Recording) -> None:
        self._tee, self._seed, self._weights_size = tee, plan.seed, step.initial.nbytes
        self._has_one_share = plan.share_count == 1
        split, stages = step.split, step.stages
        if tee.open(recording.data) != split.input_spec:
            split, stages = step.fused() or (split, stages)
        self.is_fused = len(stages) == 1
        fields = [field.name for field in step.fields]
        if self.is_fused:
            uses = [([*fields, SETTINGS], [LOSS], stages[0].state)]
        else:
            gradient, update, _ = stages
            uses = [
                # A single share is its own total, so it need not leave the TEE.
                (fields, [], gradient.state) if self._has_one_share else (fields, [SHARE], {}),
                ([SETTINGS] if self._has_one_share else [SETTINGS, TOTAL], [LOSS], update.state),
                (fields, [SCORES], {}),
            ]
        tee.load(split, [io_map(split, *use) for use in uses])
        tee.put_state([step.initial])  # The optimiser's moments follow it, and start as zeros.

    def take(self, batches: Iterable[tuple[Sequence[Array], int]], settings: Array) -> float:
        """Takes a whole step on its shares' batches, and returns its loss."""
        if self.is_fused:
            ((fields, _),) = batches
            return float(self._tee.run([*fields, settings[: len(FUSED_SETTING_NAMES)]])[LOSS])
        total = None
        for fields, number in batches:
            if (share := self.share(fields, number)) is not None:
                total = add_in_order(total, share)
        return self.update(total, settings)

    def share(self, fields: Sequence[Array], number: int) -> Array | None:
        """Computes a share's vector. Returns it, unless the plan has only that one share."""
        return self._tee.run(fields, entry=_GRADIENT, seed=(self._seed, number)).get(SHARE)

    def update(self, total: Array | None, settings: Array) -> float:
        """Updates the weights from the total of the shares, and returns the step's loss."""
        return float(self._tee.run([settings] if total is None else [settings, total], entry=_UPDATE)[LOSS])

    def scores(self, fields: Sequence[Array], number: int) -> Array:
        return self._tee.run(fields, entry=_EVALUATION, seed=(self._seed, number))[SCORES]

    def weights(self) -> Array:
        return np.frombuffer(self._tee.get_state(self._weights_size), "<f4")
