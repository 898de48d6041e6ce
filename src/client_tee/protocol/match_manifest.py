"""Checks that a recording is the one that a sealed job's manifest names, and that the job is within limits.

The TEE makes this check before it attests, and each party makes it again before approving.
"""

import hashlib
import math
from collections.abc import Iterable

from client_tee.protocol.commands import IoMap
from client_tee.protocol.in_place import check_updates_in_place
from client_tee.protocol.record_layout import RecordLayout
from gpuspec.size_table import FIRST_SIZE
from grt_trust.errors import Malformed, Refused
from grt_trust.jobs.manifest import JobManifest, Manifest, ModelCard, NamedTensor
from grt_trust.jobs.training_manifest import example_fields
from replayer.recording import RecordingBody, TensorBinding

MAX_RECORD_SIZE = 32 << 20  # This limits one step's inputs, and its results to all receivers together.
MAX_EXAMPLE_SIZE = 15 << 20  # A sealed training example must fit in the window.


def check_recording(manifest: JobManifest, file: bytes, recording: RecordingBody) -> None:
    """Checks `file`, whose parsed body is `recording`. Its hash covers every shader and job."""
    card = manifest.model
    digest = hashlib.sha256(file).hexdigest()
    if digest not in manifest.recordings.values():
        raise Refused("the recording is not the one that the manifest names; get that one")
    if manifest.recordings.get(recording.device) != digest:
        raise Refused("the recording is for another device than the manifest; make a new manifest")
    check_card(card, recording)
    if isinstance(manifest, Manifest):
        _check_record_sizes(manifest)
        return
    batches = recording.inputs[: len(example_fields(card))]
    if sum(batch.size // batch.shape[0] for batch in batches) > MAX_EXAMPLE_SIZE:
        raise Malformed(f"one example is above {MAX_EXAMPLE_SIZE >> 20} MiB; use smaller shapes")


def check_card(card: ModelCard, recording: RecordingBody) -> None:
    """Checks that the recording is of the model that this card describes."""
    if (
        card.skeleton_hash != recording.skeleton_hash
        or not _has_tensors(card, recording)
        or len(card.entries) != len(recording.entry_layers)
        or (card.open_weights and max(card.open_weights.positions, default=-1) >= len(recording.weights))
    ):
        raise Refused("the recording is not of the model that its owner sealed; record the sealed model")
    _check_state(card, recording)


def _has_tensors(card: ModelCard, recording: RecordingBody) -> bool:
    """Returns whether the recording's inputs and outputs have the card's types, shapes and ranges.

    A recording has no ranges for its outputs, so the TEE holds those to the card in each run.
    """
    if not recording.size_table:
        declared = _types(card.inputs), _types(card.outputs)
        return not card.sizes_vary and declared == (_types(recording.inputs), _types(recording.outputs))
    layout = recording.size_table.layout
    # The card numbers its ranges from 1, in the order of the inputs' cells.
    inputs = [tuple(axis + FIRST_SIZE - 1 if axis < 0 else axis for axis in axes) for axes in layout.inputs]
    return (
        card.sizes_vary == (layout.cells > FIRST_SIZE)
        and (card.ranges or ())[: len(layout.input_ranges)] == layout.input_ranges
        and [(tensor.dtype, tensor.shape, tensor.most_elements) for tensor in card.inputs]
        == [
            (binding.dtype, axes, math.prod(binding.shape))
            for binding, axes in zip(recording.inputs, inputs, strict=True)
        ]
        and [(tensor.dtype, _fixed_axes(tensor.shape)) for tensor in card.outputs]
        == [
            (binding.dtype, _fixed_axes(axes))
            for binding, axes in zip(recording.outputs, layout.outputs, strict=True)
        ]
    )


def _check_state(card: ModelCard, recording: RecordingBody) -> None:
    inputs, outputs = (
        {tensor.name: n for n, tensor in enumerate(each)} for each in (card.inputs, card.outputs)
    )
    for stage in card.entries:
        state = card.state_positions(stage)
        io_map = IoMap(
            [inputs[name] for name in stage.inputs], [outputs[name] for name in stage.results], state
        )
        check_updates_in_place(recording, io_map)


def _types(tensors: Iterable[NamedTensor | TensorBinding]) -> list[tuple[str, tuple[int, ...]]]:
    return [(tensor.dtype, tensor.shape) for tensor in tensors]


def _fixed_axes(shape: Iterable[int]) -> list[int | None]:
    return [None if axis < 0 else axis for axis in shape]


def _check_record_sizes(manifest: Manifest) -> None:
    inputs = [RecordLayout.of_inputs(manifest, party).largest for party in set(manifest.owners.values())]
    results = [
        sum(RecordLayout.of_outputs(manifest, party, stage).largest for party in manifest.all_receivers())
        for stage in manifest.model.stages
    ]
    if max(*results, sum(inputs)) > MAX_RECORD_SIZE:
        raise Malformed(
            f"one step's inputs or results are above {MAX_RECORD_SIZE >> 20} MiB at their largest; "
            "use smaller shapes, ranges or bounds"
        )
    if not all(inputs):
        raise Malformed("a party's inputs are all empty; assign them to another party")
