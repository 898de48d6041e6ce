"""Drafts and parses the manifests of sealed jobs.

A manifest says which recording runs on which device, and who supplies and receives what. Anyone may draft
one, since it has no effect until every party approves it. `grt_trust.jobs` defines the format.
"""

import hashlib
import secrets
from collections.abc import Iterable, Mapping, Sequence, Set
from functools import lru_cache

import msgspec

from client_tee.protocol.match_manifest import check_recording
from grt.errors import InputError, TrustError, as_user_errors
from grt.home.folder import Home
from grt.recordings.recording import Recording
from grt.sealed import language_inputs
from grt.sealed.data_file import SealedData
from grt.sealed.model_file import SealedModel
from grt.tensors.arrays import listing
from grt.training.trainer import checked
from grt_trust.attestation.policy import load_policy
from grt_trust.jobs import documents
from grt_trust.jobs.approval import read_manifest
from grt_trust.jobs.manifest import BaseManifest, JobManifest, Manifest, PartyKey
from grt_trust.jobs.training_manifest import MAX_DEVICES, Plan, TrainingManifest, example_fields
from replayer.recording import RecordingBody
from replayer.verify import open_recording

DEFAULT_REQUESTS = 100
DEFAULT_STEPS = 100_000

Recordings = Recording | Iterable[Recording] | Mapping[str, Recording]  # of one device, or of several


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
    pad: bool = False,
) -> bytes:
    """Drafts the manifest of sealed inference with this model and recording, and returns it as JSON.

    `parties` are the parties' public files; the model's owner need not be among them. `owners` says who
    supplies each input, and `receivers` who gets each output. If there is only one party beside the model's
    owner, it owns each input and receives each output that is not listed.

    With `pad`, every record of inputs or results is as long as the model's ranges allow, so that its length
    does not tell the host its shapes. The time of a run still does.
    """
    card = model.card
    if card.recipe:
        raise InputError("the model is sealed for training; give each party's sealed data set, with --data")
    if not card.stages:
        raise InputError("the model is sealed only for `grt host`; have it sealed again for jobs")
    body = _verify_recording(recording, home)
    keys = _party_keys([card.owner], parties)
    others = [name for name in keys if name != card.owner.name]

    def only_other(option: str, tensor: str) -> str:
        if len(others) != 1:
            raise InputError(
                f"with {len(others)} parties beside the model's owner, give {option} {tensor}=PARTY"
            )
        return others[0]

    inputs = card.stages[0].inputs
    outputs = [name for stage in card.stages for name in stage.outputs]
    owner_of = dict(owners or {})
    receivers_of = {name: tuple(dict.fromkeys(names)) for name, names in (receivers or {}).items()}
    _require_tensors("input", owner_of.keys(), inputs)
    _require_tensors("output", receivers_of.keys(), outputs)
    if "tokens" in owner_of and language_inputs.samples(
        {tensor.name: tensor.shape for tensor in card.inputs}
    ):
        owner_of = dict.fromkeys(language_inputs.SAMPLING_INPUTS, owner_of["tokens"]) | owner_of
    owner_of |= {name: only_other("--owner", name) for name in inputs if name not in owner_of}
    _require_parties(set(owner_of.values()).union(*receivers_of.values()), keys)
    receivers_of |= {name: (only_other("--receiver", name),) for name in outputs if name not in receivers_of}
    draft = Manifest(
        card.version,
        id=secrets.token_hex(32),
        device=body.device,
        recording=_digest(recording),
        parties=keys,
        owners=owner_of,
        receivers=receivers_of,
        max_requests=max_requests,
        max_steps=max_steps,
        padded=pad and card.sizes_vary,
        allow_unconfined=allow_unconfined,
        model=card,
    )
    return _check_and_encode(draft, [(recording, body)])


def new_training_manifest(
    model: SealedModel,
    recording: Recordings,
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
    """Drafts the manifest of joint training on these data sets, and returns it as JSON.

    `receivers` name the parties that get the trained model. `parties` are the public files of any who supply
    neither the model nor data. By default there is a checkpoint after each epoch.

    With the recordings of several devices, the job may run on them all, and by default has a share for each.
    """
    card = model.card
    data_cards = tuple(data_set.card for data_set in data)
    with as_user_errors():
        example_fields(card)  # refuses a model that is not sealed for training
    verified = [(each, _verify_recording(each, home)) for each in listed(recording)]
    (device, digest), *others = _digests_by_device(verified).items()
    if others and not plan.shares:
        plan = msgspec.structs.replace(plan, shares=len(verified))
    keys = _party_keys([card.owner, *(data_card.owner for data_card in data_cards)], parties)
    if not (data_cards and receivers):
        raise InputError("training needs sealed data, with --data, and a --receiver of the trained model")
    if checkpoint_steps is not None and not 0 < checkpoint_steps < (1 << 32):
        raise InputError(f"checkpoints cannot come every {checkpoint_steps} steps; give 1 or more")
    _require_parties(set(receivers), keys)
    draft = TrainingManifest(
        card.version,
        id=secrets.token_hex(32),
        device=device,
        recording=digest,
        more_devices=dict(others),
        parties=keys,
        allow_unconfined=allow_unconfined,
        model=card,
        data=data_cards,
        receivers=tuple(sorted(set(receivers))),
        plan=checked(plan),
        checkpoint_steps=1,  # replaced below, since the default needs the draft's `epoch_steps`
        show_loss=show_loss,
    )
    draft = msgspec.structs.replace(draft, checkpoint_steps=checkpoint_steps or max(1, draft.epoch_steps))
    return _check_and_encode(draft, verified)


def recordings_of(job: JobManifest, devices: Iterable[str], recordings: Recordings) -> list[Recording]:
    """Picks, for each of these devices of the manifest, the recording that the manifest names."""
    given = {_digest(recording): recording for recording in listed(recordings)}
    picked = []
    for device in devices:
        if device not in job.recordings:
            raise TrustError(f"the manifest does not name device {device}; check GRT_HOME, or give --cluster")
        if job.recordings[device] not in given:
            raise TrustError(f"the manifest names a recording for device {device} that is not given; get it")
        picked.append(given[job.recordings[device]])
    return picked


def listed(recordings: Recordings) -> list[Recording]:
    if isinstance(recordings, Recording):
        return [recordings]
    return list(recordings.values() if isinstance(recordings, Mapping) else recordings)


def _digest(recording: Recording) -> str:
    return hashlib.sha256(recording.data).hexdigest()


def _digests_by_device(verified: Sequence[tuple[Recording, RecordingBody]]) -> dict[str, str]:
    if not 1 <= len(verified) <= MAX_DEVICES:
        raise InputError(f"give the recordings of from 1 to {MAX_DEVICES} devices, not {len(verified):,}")
    digests: dict[str, str] = {}
    for recording, body in verified:
        if body.device in digests:
            raise InputError(f"two of the recordings are for device {body.device}; give one for each device")
        digests[body.device] = _digest(recording)
    return digests


def _verify_recording(recording: Recording, home: Home | None) -> RecordingBody:
    """Returns the recording's body, if the home's policy trusts its signer."""
    home = home or Home.locate()
    home.ensure()
    with home.reporting():
        return open_recording(recording.data, load_policy(home.folder))


def _party_keys(owners: Sequence[PartyKey], files: Sequence[bytes]) -> dict[str, str]:
    """Returns the public key of each party by name, from the cards' owners and the parties' files."""
    keys: dict[str, str] = {}
    with as_user_errors():
        for party in (*owners, *(documents.decode(file, PartyKey) for file in files)):
            if keys.setdefault(party.name, party.key) != party.key:
                raise InputError(f"two parties are called {party.name}; one must choose another name")
    return keys


def _require_parties(names: Set[str], keys: Mapping[str, str]) -> None:
    if unknown := names - keys.keys():
        raise InputError(
            f"{min(unknown)!a} is not a party; name one of {', '.join(keys)}, or add it with --party"
        )


def _require_tensors(noun: str, names: Set[str], known: Sequence[str]) -> None:
    if unknown := names - set(known):
        raise InputError(f"the model has no {noun} {min(unknown)!a:.200}; name one of {listing(known)}")


def _check_and_encode(draft: BaseManifest, verified: Iterable[tuple[Recording, RecordingBody]]) -> bytes:
    """Returns the manifest as JSON, after making the checks that the parties and the TEE will make."""
    text = draft.encode()
    with as_user_errors():
        job = read_manifest(text)
    check_recordings(job, verified)
    return text


def check_recordings(job: JobManifest, verified: Iterable[tuple[Recording, RecordingBody]]) -> None:
    """An error names one of several recordings by its device, as `grt record --cluster` names its file."""
    for recording, body in verified:
        with as_user_errors(f"for device {body.device}, " if len(job.devices) > 1 else ""):
            check_recording(job, recording.data, body)


def parse_manifest(manifest: bytes) -> Manifest | TrainingManifest:
    """Decodes a manifest of either kind, and checks that it is consistent."""
    return _parsed(bytes(manifest))


@lru_cache(4)
def _parsed(manifest: bytes) -> Manifest | TrainingManifest:
    """Each request needs its manifest several times, and that of a language model takes milliseconds."""
    with as_user_errors():
        return read_manifest(manifest)


def require_inference(job: BaseManifest) -> Manifest:
    """Returns the manifest if it is for inference, and raises InputError otherwise."""
    if not isinstance(job, Manifest):
        raise InputError("the manifest is for training, which takes sealed data sets and no requests")
    return job


def require_training(job: BaseManifest) -> TrainingManifest:
    """Returns the manifest if it is for training, and raises InputError otherwise."""
    if not isinstance(job, TrainingManifest):
        raise InputError(
            "the manifest is for inference, which has no data sets, checkpoints or trained model"
        )
    return job
