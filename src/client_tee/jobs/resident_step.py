"""Defines `ResidentStep`, which runs the stages of a sealed training step on tensors in the GPU's memory."""

from typing import NamedTuple

import numpy as np

from client_tee.jobs.base import bindings_by_name
from client_tee.loaded_model import EntryPoint
from client_tee.protocol.training_loop import Batch, Round, Vector, add_in_order
from client_tee.tensor_group import TensorGroup
from gpuspec.hardware import Memory
from grt_trust.jobs.training_manifest import (
    LOSS,
    SCORE_NAMES,
    SCORES,
    SETTINGS,
    SHARE,
    TOTAL,
    WEIGHTS,
    TrainingManifest,
)
from replayer.recording import TensorBinding
from replayer.replay import BadIndex, Replayer

_GRADIENT, _UPDATE, _EVALUATION = range(3)


class Share(NamedTuple):
    """What one batch of a round gives: its part of a step's total, or the scores of its examples."""

    vector: Vector
    met_bad_index: bool


class ResidentStep:
    def __init__(self, manifest: TrainingManifest, replayer: Replayer, memory: Memory) -> None:
        card, recording = manifest.model, replayer.recording
        self._manifest, self._sizes, self._memory = manifest, replayer.sizes, memory
        self._inputs = bindings_by_name(card.inputs, recording.inputs)
        self._outputs = bindings_by_name(card.outputs, recording.outputs)
        self._batch = TensorGroup(recording.inputs[: len(card.stages[0].inputs) - 1], memory)
        # A share is added to the total here, and not copied to it as other state is.
        states = [
            [pair for pair in card.state_positions(stage) if card.inputs[pair[1]].name != TOTAL]
            for stage in card.stages
        ]
        self._entry_points = [EntryPoint(replayer, memory, *numbered) for numbered in enumerate(states)]
        self._is_fused = not card.has_shares

    def put_batch(self, fields: bytes) -> None:
        self._batch.put(0, memoryview(fields))

    def compute(self, each: Round, batch: Batch) -> Share:
        """Runs the batch that was put. The vector is a view, which the next run overwrites."""
        if self._is_fused:  # `update` does it all.
            return Share(np.empty(0, "<f4"), False)
        if each.settings is not None:
            met_bad_index = self._run(_GRADIENT, batch.number)
            return Share(self._floats(self._outputs[SHARE]), met_bad_index)
        met_bad_index = self._run(_EVALUATION, batch.number)
        return Share(self._floats(self._outputs[SCORES])[: batch.counted * len(SCORE_NAMES)], met_bad_index)

    def add(self, index: int, values: Vector, start: int = 0) -> None:
        """Adds part of a step's share to the total, which the share with index 0 begins anew."""
        if self._is_fused:
            return
        total = self._floats(self._inputs[TOTAL])[start : start + len(values)]
        if index:
            add_in_order(total, values)
        else:
            total[:] = values

    def update(self, settings: Vector) -> tuple[float, bool]:
        """Updates the weights from the total. Returns the step's loss, and whether it met a bad index."""
        place = self._floats(self._inputs[SETTINGS])
        place[:] = settings[: len(place)]
        met_bad_index = self._run(0 if self._is_fused else _UPDATE, 0)
        return float(self._floats(self._outputs[LOSS])[0]), met_bad_index

    def weights_checksum(self) -> int:
        """Returns a sum that tells, but for chance, whether two TEEs have the same weights."""
        return int(self._floats(self._inputs[WEIGHTS]).view("<u4").sum(dtype="<u4"))

    def _run(self, stage: int, number: int) -> bool:
        if self._sizes:
            self._sizes.seed(self._manifest.plan.seed, number)
        try:
            self._entry_points[stage].run()
        except BadIndex:
            return True
        return False

    def _floats(self, binding: TensorBinding) -> Vector:
        return np.frombuffer(self._memory.view(binding.address, binding.size), "<f4")
