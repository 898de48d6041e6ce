"""Whether a recording is the one that a manifest means. The TEE and each party ask alike."""

import hashlib

from grt_trust.errors import Malformed, Refused
from grt_trust.jobs.manifest import Agreement, Manifest
from grt_trust.jobs.training_manifest import fields_of
from replayer.recording import RecordingBody

MAX_RECORD_SIZE = 32 << 20  # of one step's inputs, and of its results to all receivers
MAX_EXAMPLE_SIZE = 15 << 20  # so that a sealed one fits in the window


def check_recording(manifest: Agreement, file: bytes, recording: RecordingBody) -> None:
    """`recording` is what `file` holds. Its hash covers every shader, and the order of the jobs."""
    card = manifest.model
    if hashlib.sha256(file).hexdigest() != manifest.recording:
        raise Refused("the recording is not the one that the manifest names; get that one")
    if recording.device != manifest.device:
        raise Refused("the recording is for another device than the manifest; make a new manifest")
    ports = [[(each.dtype, each.shape) for each in side] for side in (card.inputs, card.outputs)]
    bindings = [[(each.dtype, each.shape) for each in side] for side in (recording.inputs, recording.outputs)]
    if (card.skeleton_hash, ports, len(card.stages)) != (
        recording.skeleton_hash,
        bindings,
        len(recording.parts),
    ):
        raise Refused("the recording is not of the model that its owner sealed; record the sealed model")
    if isinstance(manifest, Manifest):
        _check_sizes(manifest, recording)
    elif (
        sum(each.size // each.shape[0] for each in recording.inputs[: len(fields_of(card))])
        > MAX_EXAMPLE_SIZE
    ):
        raise Malformed(f"one example is above {MAX_EXAMPLE_SIZE >> 20} MiB; use smaller shapes")


def _check_sizes(manifest: Manifest, recording: RecordingBody) -> None:
    card = manifest.model
    taken = {port.name: binding.size for port, binding in zip(card.inputs, recording.inputs, strict=True)}
    given = {port.name: binding.size for port, binding in zip(card.outputs, recording.outputs, strict=True)}
    sizes = [
        sum(given[name] * len(manifest.receivers[name]) for name in stage.outputs) for stage in card.stages
    ]
    if max(*sizes, sum(taken[name] for name in manifest.owners)) > MAX_RECORD_SIZE:
        raise Malformed(
            f"one step's inputs or results are above {MAX_RECORD_SIZE >> 20} MiB; use smaller shapes"
        )
    if not all(sum(taken[name] for name in manifest.inputs_of(party)) for party in manifest.owners.values()):
        raise Malformed("a party's inputs are all empty; give them to another")
