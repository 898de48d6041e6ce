"""Defines `ResidentStep`, which runs the stages of a sealed training step on tensors in the GPU's memory."""

from collections.abc import Sequence

import numpy as np

from client_tee.loaded_model import EntryPoint, TensorGroup
from client_tee.protocol.training_loop import Batch, Vector, add_in_order
from gpuspec.hardware import Memory
from grt_trust.jobs.manifest import NamedTensor
from grt_trust.jobs.training_manifest import LOSS, SCORES, SETTINGS, SHARE, TOTAL, TrainingManifest
from replayer.recording import TensorBinding
from replayer.replay import BadIndex, Replayer


class ResidentStep:
    def __init__(self, manifest: TrainingManifest, replayer: Replayer, memory: Memory) -> None:
        card, recording = manifest.model, replayer.recording
        self._manifest, self._sizes, self._memory = manifest, replayer.sizes, memory
        self._inputs = _by_name(card.inputs, recording.inputs)
        self._outputs = _by_name(card.outputs, recording.outputs)
        self._batch = TensorGroup(recording.inputs[: len(card.stages[0].inputs) - 1], memory)
        inputs, outputs = list(self._inputs), list(self._outputs)
        # A share is added to the total here, and not copied to it as other state is.
        states = [
            [
                (outputs.index(source), inputs.index(target))
                for source, target in stage.state.items()
                if target != TOTAL
            ]
            for stage in card.stages
        ]
        self._entry_points = [EntryPoint(replayer, memory, *numbered) for numbered in enumerate(states)]
        self._is_fused = not card.has_shares
        self._total_is_empty = True
        self._met_bad_index = False

    def put_batch(self, fields: bytes) -> None:
        self._batch.put(0, memoryview(fields))

    def add_share(self, batch: Batch) -> None:
        """Computes the vector of the batch that was put, and adds it to the total."""
        if self._is_fused:  # `update` does it all.
            return
        self._run(0, batch)
        share, total = self._floats(self._outputs[SHARE]), self._floats(self._inputs[TOTAL])
        if self._total_is_empty:
            total[:] = share
        else:
            add_in_order(total, share)
        self._total_is_empty = False

    def update(self, settings: Vector) -> float:
        """Updates the weights from the total, and returns the step's loss."""
        place = self._floats(self._inputs[SETTINGS])
        place[:] = settings[: len(place)]
        self._run(0 if self._is_fused else 1)
        self._total_is_empty = True
        return float(self._floats(self._outputs[LOSS])[0])

    def scores(self, batch: Batch) -> Vector:
        """Returns a row of scores for each example that counts in the batch that was put."""
        self._run(2, batch)
        return self._floats(self._outputs[SCORES]).reshape(len(batch.examples), -1)[: batch.counted]

    def take_bad_index(self) -> bool:
        """Returns whether a run has met an index that is out of range, since the last call."""
        met, self._met_bad_index = self._met_bad_index, False
        return met

    def _run(self, stage: int, batch: Batch | None = None) -> None:
        if self._sizes:
            self._sizes.seed(self._manifest.plan.seed, batch.number if batch else 0)
        try:
            self._entry_points[stage].run()
        except BadIndex:
            self._met_bad_index = True

    def _floats(self, binding: TensorBinding) -> Vector:
        return np.frombuffer(self._memory.view(binding.address, binding.size), "<f4")


def _by_name(tensors: Sequence[NamedTensor], bindings: Sequence[TensorBinding]) -> dict[str, TensorBinding]:
    return dict(zip((tensor.name for tensor in tensors), bindings, strict=True))
