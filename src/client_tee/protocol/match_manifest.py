"""Checks that a recording is the one that a sealed job's manifest names, and that the job is within limits.

The TEE makes this check before it attests, and each party makes it again before approving.
"""

import hashlib
from collections.abc import Iterable

from grt_trust.errors import Malformed, Refused
from grt_trust.jobs.manifest import BaseManifest, Manifest, NamedTensor
from grt_trust.jobs.training_manifest import example_fields
from replayer.recording import RecordingBody, TensorBinding

MAX_RECORD_SIZE = 32 << 20  # This limits one step's inputs, and its results to all receivers together.
MAX_EXAMPLE_SIZE = 15 << 20  # A sealed training example must fit in the window.


def check_recording(manifest: BaseManifest, file: bytes, recording: RecordingBody) -> None:
    """Checks `file`, whose parsed body is `recording`. Its hash covers every shader and job."""
    card = manifest.model
    if hashlib.sha256(file).hexdigest() != manifest.recording:
        raise Refused("the recording is not the one that the manifest names; get that one")
    if recording.device != manifest.device:
        raise Refused("the recording is for another device than the manifest; make a new manifest")
    if (
        card.skeleton_hash != recording.skeleton_hash
        or _types(card.inputs) != _types(recording.inputs)
        or _types(card.outputs) != _types(recording.outputs)
        or len(card.stages) != len(recording.entry_layers)
    ):
        raise Refused("the recording is not of the model that its owner sealed; record the sealed model")
    if isinstance(manifest, Manifest):
        _check_record_sizes(manifest, recording)
        return
    batches = recording.inputs[: len(example_fields(card))]
    if sum(batch.size // batch.shape[0] for batch in batches) > MAX_EXAMPLE_SIZE:
        raise Malformed(f"one example is above {MAX_EXAMPLE_SIZE >> 20} MiB; use smaller shapes")


def _types(tensors: Iterable[NamedTensor | TensorBinding]) -> list[tuple[str, tuple[int, ...]]]:
    return [(tensor.dtype, tensor.shape) for tensor in tensors]


def _check_record_sizes(manifest: Manifest, recording: RecordingBody) -> None:
    card = manifest.model
    input_size = {
        info.name: binding.size for info, binding in zip(card.inputs, recording.inputs, strict=True)
    }
    output_size = {
        info.name: binding.size for info, binding in zip(card.outputs, recording.outputs, strict=True)
    }
    sizes = [
        sum(output_size[name] * len(manifest.receivers[name]) for name in stage.outputs)
        for stage in card.stages
    ]
    if max(*sizes, sum(input_size[name] for name in manifest.owners)) > MAX_RECORD_SIZE:
        raise Malformed(
            f"one step's inputs or results are above {MAX_RECORD_SIZE >> 20} MiB; use smaller shapes"
        )
    if not all(
        sum(input_size[name] for name in manifest.inputs_of(party)) for party in manifest.owners.values()
    ):
        raise Malformed("a party's inputs are all empty; assign them to another party")
