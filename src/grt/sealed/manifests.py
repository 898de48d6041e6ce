"""Drafting a manifest, which anyone may do, and reading one."""

import hashlib
import secrets
from collections.abc import Mapping, Sequence, Set

import msgspec

from client_tee.protocol.check_recording import check_recording
from grt.errors import InputError, as_user_errors
from grt.home.folder import Home
from grt.recordings.recording import Recording
from grt.sealed.data_file import SealedData
from grt.sealed.model_file import SealedModel
from grt.tensors.arrays import listing
from grt.training.trainer import checked
from grt_trust.attestation.policy import load_policy
from grt_trust.jobs import documents
from grt_trust.jobs.approval import read_manifest
from grt_trust.jobs.manifest import Agreement, Manifest, PartyKey
from grt_trust.jobs.training_manifest import Plan, TrainingManifest, fields_of
from replayer.recording import RecordingBody as Contents
from replayer.verify import open_recording

DEFAULT_REQUESTS = 100
DEFAULT_STEPS = 100_000


def new_manifest(
    model: SealedModel,
    recording: Recording,
    parties: Sequence[bytes],
    *,
    owners: Mapping[str, str] | None = None,
    receivers: Mapping[str, Sequence[str]] | None = None,
    max_requests: int = DEFAULT_REQUESTS,
    max_steps: int = DEFAULT_STEPS,
    allow_unconfined: bool = False,
    home: Home | None = None,
) -> bytes:
    """`parties` are their public files; the model's owner need not be among them.

    If there is one other party, it owns each input and receives each output that is not listed.
    """
    card = model.card
    if card.recipe:
        raise InputError("the model is sealed for training; give each party's sealed data set, with --data")
    opened, keys = _opened(recording, home), _keys([card.owner], parties)
    others = [name for name in keys if name != card.owner.name]

    def only_other(option: str, tensor: str) -> str:
        if len(others) != 1:
            raise InputError(
                f"with {len(others)} parties beside the model's owner, give {option} {tensor}=PARTY"
            )
        return others[0]

    owners, receivers = (
        dict(owners or {}),
        {name: tuple(dict.fromkeys(to)) for name, to in (receivers or {}).items()},
    )
    _require_tensors("input", owners.keys(), card.stages[0].inputs)
    _require_tensors("output", receivers.keys(), [name for stage in card.stages for name in stage.outputs])
    owners |= {name: only_other("--owner", name) for name in card.stages[0].inputs if name not in owners}
    outputs = [name for stage in card.stages for name in stage.outputs if name not in receivers]
    _require_parties({*owners.values(), *(party for to in receivers.values() for party in to)}, keys)
    draft = Manifest(
        documents.VERSION,
        id=secrets.token_hex(32),
        device=opened.device,
        recording=hashlib.sha256(recording.data).hexdigest(),
        parties=keys,
        owners=owners,
        receivers={name: tuple(to) for name, to in receivers.items()}
        | {name: (only_other("--receiver", name),) for name in outputs},
        max_requests=max_requests,
        max_steps=max_steps,
        allow_unconfined=allow_unconfined,
        model=card,
    )
    return _checked(draft, recording, opened)


def new_training_manifest(
    model: SealedModel,
    recording: Recording,
    data: Sequence[SealedData],
    plan: Plan,
    receivers: Sequence[str],
    *,
    parties: Sequence[bytes] = (),
    checkpoint_steps: int | None = None,
    show_loss: bool = False,
    allow_unconfined: bool = False,
    home: Home | None = None,
) -> bytes:
    """`parties` are the public files of any who give neither the model nor data.

    By default there is a checkpoint after each epoch.
    """
    card, cards = model.card, tuple(each.card for each in data)
    with as_user_errors():
        fields_of(card)
    opened, keys = _opened(recording, home), _keys([card.owner, *(each.owner for each in cards)], parties)
    if not (cards and receivers):
        raise InputError("training needs sealed data, with --data, and a --receiver of the trained model")
    if checkpoint_steps is not None and not 0 < checkpoint_steps < 1 << 32:
        raise InputError(f"checkpoints cannot come every {checkpoint_steps} steps; give 1 or more")
    _require_parties(set(receivers), keys)
    draft = TrainingManifest(
        documents.VERSION,
        id=secrets.token_hex(32),
        device=opened.device,
        recording=hashlib.sha256(recording.data).hexdigest(),
        parties=keys,
        allow_unconfined=allow_unconfined,
        model=card,
        data=cards,
        receivers=tuple(sorted(set(receivers))),
        plan=checked(plan),
        checkpoint_steps=1,
        show_loss=show_loss,
    )
    draft = msgspec.structs.replace(draft, checkpoint_steps=checkpoint_steps or max(1, draft.epoch_steps))
    return _checked(draft, recording, opened)


def _opened(recording: Recording, home: Home | None) -> Contents:
    home = home or Home.locate()
    home.ensure()
    with home.reporting():
        return open_recording(recording.data, load_policy(home.folder))


def _keys(owners: Sequence[PartyKey], files: Sequence[bytes]) -> dict[str, str]:
    keys: dict[str, str] = {}
    with as_user_errors():
        for party in (*owners, *(documents.decode(each, PartyKey) for each in files)):
            if keys.setdefault(party.name, party.key) != party.key:
                raise InputError(f"two parties are called {party.name}; one must choose another name")
    return keys


def _require_parties(names: Set[str], keys: Mapping[str, str]) -> None:
    if strangers := names - keys.keys():
        raise InputError(
            f"{min(strangers)!a} is no party; name one of {', '.join(keys)}, or add it with --party"
        )


def _require_tensors(noun: str, names: Set[str], known: Sequence[str]) -> None:
    if unknown := names - set(known):
        raise InputError(f"the model has no {noun} {min(unknown)!a:.200}; name one of {listing(known)}")


def _checked(draft: Agreement, recording: Recording, opened: Contents) -> bytes:
    with as_user_errors():
        check_recording(read_manifest(text := draft.encode()), recording.data, opened)
    return text


def parse_manifest(manifest: bytes) -> Manifest | TrainingManifest:
    with as_user_errors():
        return read_manifest(manifest)


def of_inference(job: Agreement) -> Manifest:
    if not isinstance(job, Manifest):
        raise InputError("the manifest is of training, which takes sealed data sets, and no requests")
    return job


def of_training(job: Agreement) -> TrainingManifest:
    if not isinstance(job, TrainingManifest):
        raise InputError("the manifest is of inference, which has no data sets, checkpoints or trained model")
    return job
