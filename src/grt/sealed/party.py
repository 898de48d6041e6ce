"""One party to sealed jobs, on its own machine. It believes nothing that the host says."""

import itertools
import os
import secrets
import time
import warnings
from collections.abc import Iterable, Mapping, Sequence
from io import BufferedIOBase
from pathlib import Path

import msgspec
import numpy as np
from numpy.typing import ArrayLike

from client_tee.protocol.check_recording import check_recording
from grt.errors import InputError, TrustError, as_user_errors
from grt.files import StrPath, whole_file
from grt.home.folder import Home
from grt.model import Model, ModelSource, Split
from grt.recordings.recording import Recording
from grt.sealed import data_file, model_file, plaintext
from grt.sealed.manifest_summary import build_change, build_of
from grt.sealed.manifests import of_inference, of_training, parse_manifest
from grt.sealed.model_file import SealedModel
from grt.sealed.results import Results, Trained, open_trained
from grt.tensors.arrays import Array
from grt.training import TrainingStep
from grt.training.datasets import Dataset, DataSource, narrow_storage
from grt_trust import identity_store
from grt_trust.attestation.appraisal import Claims
from grt_trust.attestation.policy import load_policy
from grt_trust.boot import identity_files
from grt_trust.boot.keys import SECRET_SIZE, derive_key, derive_secret
from grt_trust.jobs import approval, documents
from grt_trust.jobs.approval import JOB_REPORT, Challenge, Offer, Secret
from grt_trust.jobs.checkpoints import Resumption
from grt_trust.jobs.documents import VERSION, Document
from grt_trust.jobs.manifest import Agreement, ModelCard, PartyKey
from grt_trust.jobs.sealed_streams import FRAME_SIZE, Examples, Purpose, StreamWriter
from grt_trust.jobs.training_manifest import DataCard, fields_of
from grt_trust.os.confinement.shortfall import shortfall
from grt_trust.signed_file import open_signed
from replayer.verify import open_recording

CHALLENGE_SECONDS = 3600

_OWN = "party/own.json"
_KNOWN = "party/known"


class BuildChanged(UserWarning):
    """Training resumes on another engine or build, so its result may differ from an unbroken run's."""


class _Notes(Document, frozen=True, tag="grt job notes"):
    """What a party remembers of one manifest."""

    requests: int = 0
    nonce: str = ""
    asked: float = 0


class Party:
    """The party of `home`, by default $GRT_HOME. Files that others need are given and taken as bytes."""

    def __init__(self, home: Home | StrPath | None = None) -> None:
        self._home = home = _located(home)
        home.ensure()
        if not (home.folder / _OWN).exists():
            raise InputError(f"{home.folder} holds no party; make one with `grt party new NAME`")
        with home.reporting():
            self._own = documents.decode(identity_files.read(home.folder, _OWN), PartyKey)
            self._secret = identity_files.read(home.folder, identity_store.PARTY_SECRET)
            if _public_key(self._secret) != self._own.key:
                raise identity_files.damaged(home.folder, f"{_OWN} and its secret do not match")
        self.name = self._own.name
        self.public = self._own.encode()

    @classmethod
    def create(cls, name: str, home: Home | StrPath | None = None) -> "Party":
        """A party that is already there under this name is kept."""
        home, secret = _located(home), os.urandom(SECRET_SIZE)
        try:
            own = PartyKey(VERSION, msgspec.convert(name, documents.Name), _public_key(secret))
        except msgspec.ValidationError:
            raise InputError(f"{name[:60]!a} is no party's name; use {documents.NAME_RULE}") from None
        home.ensure()
        with home.reporting(), identity_store.locked(home.folder):
            if not (home.folder / _OWN).exists():
                if (home.folder / identity_store.PARTY_SECRET).exists():  # never replace a secret
                    own = PartyKey(
                        VERSION,
                        name,
                        _public_key(identity_files.read(home.folder, identity_store.PARTY_SECRET)),
                    )
                else:
                    identity_store.write(home.folder, identity_store.PARTY_SECRET, secret)
                identity_store.write(home.folder, _OWN, own.encode())
        if (party := cls(home)).name != name:
            raise InputError(
                f"{home.folder} already holds the party {party.name}; set GRT_HOME to a new folder"
            )
        return party

    def known(self) -> dict[str, str]:
        """Keys by name, its own among them."""
        with self._home.reporting():
            files = sorted((self._home.folder / _KNOWN).glob("*.json"))
            others = [
                documents.decode(identity_files.read(self._home.folder, f"{_KNOWN}/{f.name}"), PartyKey)
                for f in files
            ]
        return {party.name: party.key for party in (*others, self._own)}

    def add(self, public: bytes, replace: bool = False) -> str:
        """Believes that this is the key of the party that it names, and returns the name."""
        with self._home.reporting():
            other = documents.decode(public, PartyKey)
            if self.known().get(other.name, other.key) != other.key and (
                other.name == self.name or not replace
            ):
                raise InputError(
                    f"{other.name} is known here by another key; if that has changed, give --replace"
                )
            identity_store.write(self._home.folder, f"{_KNOWN}/{other.name}.json", other.encode())
        return other.name

    def seal_model(
        self,
        model: ModelSource,
        path: StrPath,
        shapes: Mapping[str, Sequence[int]] | None = None,
        *,
        dims: Mapping[str, int] | None = None,
        pin: Mapping[str, ArrayLike] | None = None,
        state: Mapping[str, str] | None = None,
    ) -> ModelCard:
        """`state` maps outputs to the inputs that they become from one record of a request to the next.

        `describe` names the model by the start of the card's `digest()`.
        """
        network = Model.load(model)
        stages = plaintext.stages_of(network, state or {}, pin or {})
        split = network.split(shapes or {}, dims or {}, pin or {}, [stage.results for stage in stages])
        return self._seal(plaintext.draft_card(self._own, split, stages), split, (), path)

    def seal_step(self, step: TrainingStep, path: StrPath) -> ModelCard:
        """Seals a model for joint training."""
        card = plaintext.draft_card(self._own, step.split, (step.stage,), step.recipe)
        return self._seal(card, step.split, (step.initial, np.frombuffer(step.template, "u1")), path)

    def _seal(self, draft: ModelCard, split: Split, rest: Sequence[Array], path: StrPath) -> ModelCard:
        card = draft.signed_by(derive_key(self._secret))
        writer = StreamWriter(self._model_key(card), Purpose.WEIGHTS)
        with whole_file(path) as file:
            file.write(model_file.heading(card, split.skeleton))
            for weight in itertools.chain(split.weights(), rest):
                data = weight.reshape(-1).view("u1").data
                for start in range(0, len(data), FRAME_SIZE):
                    file.write(writer.write(data[start : start + FRAME_SIZE]))
            file.write(writer.end())
        return card

    def seal_data(self, model: SealedModel, sources: Sequence[DataSource], path: StrPath) -> DataCard:
        """One data set, from all the sources. It serves any job whose model takes the same examples."""
        with as_user_errors():
            fields = fields_of(model.card)
        classes = model.card.recipe.classes if model.card.recipe else 0
        if not (parts := [Dataset(source, fields, classes) for source in sources]):
            raise InputError("there is no data to seal; name at least one file")
        count, stored = sum(part.count for part in parts), narrow_storage(parts, fields)
        if count >= 1 << 32:
            raise InputError(f"a data set holds up to {(1 << 32) - 1:,} examples, not {count:,}; use fewer")
        draft = DataCard(VERSION, self._own, secrets.token_hex(32), count, fields, classes, stored)
        card = draft.signed_by(derive_key(self._secret))
        examples = (example for part in parts for block in part.blocks(stored) for example in _rows(block))
        cipher = Examples(self._data_key(card))
        with whole_file(path) as file:
            file.write(data_file.heading(card))
            for position, example in enumerate(examples):
                file.write(cipher.seal(position, example.tobytes()))
        return card

    def seal_inputs(
        self,
        manifest: bytes,
        records: Iterable[Mapping[str, ArrayLike]],
        path: StrPath,
        number: int | None = None,
    ) -> int:
        """Seals one request, and returns its number: by default, one more than the last."""
        job = of_inference(self._as_party(manifest))
        if not job.inputs_of(self.name):
            raise InputError(f"the manifest takes no input from {self.name}; check GRT_HOME")
        with self._home.reporting(), identity_store.locked(self._home.folder):
            notes = self._notes(job)
            number = notes.requests + 1 if number is None else number
            if not 0 < number < 1 << 32:
                raise InputError(f"a request's number is from 1 to {(1 << 32) - 1:,}, unlike {number}")
            self._note(job, msgspec.structs.replace(notes, requests=max(number, notes.requests)))
        writer, count = StreamWriter(self._job_key(job), Purpose.INPUTS, number), 0
        try:
            with whole_file(path) as file:
                for count, feeds in enumerate(records, 1):  # noqa: B007
                    file.write(writer.write(plaintext.record_bytes(job, self.name, feeds)))
                if not count:
                    raise InputError("a request needs at least one record of inputs")
                file.write(writer.end())
        except BaseException:  # a lost number would put this party out of step with the others
            with self._home.reporting(), identity_store.locked(self._home.folder):
                if (now := self._notes(job)).requests == number:
                    self._note(job, msgspec.structs.replace(now, requests=notes.requests))
            raise
        return number

    def challenge(self, manifest: bytes) -> bytes:
        """A nonce for the host to have attested. It replaces any earlier one for this manifest."""
        job, nonce = self._as_party(manifest), secrets.token_hex(32)
        with self._home.reporting(), identity_store.locked(self._home.folder):
            self._note(job, msgspec.structs.replace(self._notes(job), nonce=nonce, asked=time.time()))
        return Challenge(VERSION, job.digest(), self.name, nonce).encode()

    def examine(
        self, manifest: bytes, attestation: bytes, recording: Recording, checkpoint: str | None = None
    ) -> tuple[Claims, Offer]:
        """All the checks of `approve`, by this home's own policy. It releases nothing."""
        job, known = self._as_party(manifest), self.known()
        if strangers := [name for name, key in job.parties.items() if known.get(name) != key]:
            way_out = "get that party's file from itself, and give it to `grt party add`"
            raise TrustError(f"the manifest's key for {strangers[0]} is not known here; {way_out}")
        with self._home.reporting():
            policy, notes = load_policy(self._home.folder), self._notes(job)
            check_recording(job, recording.data, open_recording(recording.data, policy))
            opened = open_signed(JOB_REPORT, attestation, policy)
            tee, offer = opened.signer, documents.decode(opened.body, Offer)
        if tee.id != job.device:
            raise TrustError(f"the attestation is from device {tee.id}, and not the manifest's; do not go on")
        if offer.manifest != job.digest():
            raise TrustError("the attestation is of another manifest; compare yours with the host's")
        if (
            offer.nonces.get(self.name) != notes.nonce
            or not 0 <= time.time() - notes.asked < CHALLENGE_SECONDS
        ):
            way_out = "run `grt job challenge`, and have the host attest again"
            raise TrustError(
                f"the attestation is stale: it answers no open challenge of {self.name}'s; {way_out}"
            )
        if (missing := shortfall(tee.configuration.confinement)) and not job.allow_unconfined:
            raise TrustError(f"the TEE {missing}; the manifest must allow that, with --allow-unconfined")
        _require_named(offer.resumes, checkpoint)
        return tee, offer

    def approve(
        self, manifest: bytes, attestation: bytes, recording: Recording, checkpoint: str | None = None
    ) -> bytes:
        """Releases this party's keys to that one TEE, for that one manifest. Read `describe` first.

        If training is to resume, `checkpoint` must be the hash of the one to resume from. If another engine
        or build wrote that, this issues a `BuildChanged` warning before it releases anything.
        """
        job, (tee, offer) = (
            parse_manifest(manifest),
            self.examine(manifest, attestation, recording, checkpoint),
        )
        if offer.resumes and offer.resumes.build and (change := build_change(offer.resumes, build_of(tee))):
            warnings.warn(change, BuildChanged, stacklevel=2)
        keys = b"".join(self._release(each, job, offer) for each in approval.owed(job, offer, self.name))
        return approval.approve(offer, self.name, derive_key(self._secret), keys).encode()

    def _release(self, secret: Secret, job: Agreement, offer: Offer) -> bytes:
        if secret is Secret.JOB:
            return self._job_key(job)
        if secret is Secret.MODEL:
            return self._model_key(job.model)
        if secret is Secret.DATA and (card := of_training(job).data_of(self.name)):
            return self._data_key(card)
        run = offer.resumes.run if offer.resumes and secret is Secret.EARLIER_NONCE else offer.digest()
        return derive_secret(self._secret, bytes.fromhex(job.digest() + run), b"grt nonce")

    def open(self, manifest: bytes, results: BufferedIOBase, number: int | None = None) -> Results:
        """Each step's outputs, as they arrive. They are complete only if this ends without an error."""
        job = of_inference(self._as_party(manifest))
        if self.name not in job.all_receivers():
            raise TrustError(f"the manifest gives no output to {self.name}; check GRT_HOME")
        return Results(job, self.name, self._job_key(job), results, number)

    def open_model(self, manifest: bytes, result: BufferedIOBase) -> Trained:
        """Gives the ONNX `model`, each epoch's mean of the `losses`, and whether its weights are `finite`."""
        job = of_training(self._as_party(manifest))
        if self.name not in job.receivers:
            raise TrustError(f"the manifest does not give the trained model to {self.name}; check GRT_HOME")
        return open_trained(job, self._job_key(job), result)

    def _as_party(self, manifest: bytes) -> Agreement:
        if (job := parse_manifest(manifest)).parties.get(self.name) != self._own.key:
            raise TrustError(f"the manifest does not have this home's party, {self.name}; check GRT_HOME")
        return job

    def _job_key(self, job: Agreement) -> bytes:
        return derive_secret(self._secret, bytes.fromhex(job.digest()), b"grt job")

    def _model_key(self, card: ModelCard) -> bytes:
        return derive_secret(self._secret, bytes.fromhex(card.digest()), b"grt model")

    def _data_key(self, card: DataCard) -> bytes:
        return derive_secret(self._secret, bytes.fromhex(card.digest()), b"grt data")

    def _notes(self, job: Agreement) -> _Notes:
        if not (self._home.folder / _notes_file(job)).exists():
            return _Notes(VERSION)
        return documents.decode(identity_files.read(self._home.folder, _notes_file(job)), _Notes)

    def _note(self, job: Agreement, notes: _Notes) -> None:
        identity_store.write(self._home.folder, _notes_file(job), notes.encode())


def _rows(block: Sequence[Array]) -> Array:
    """A row of bytes for each example, with its fields end to end."""
    return np.hstack([array.reshape(len(array), -1).view(np.uint8) for array in block])


def _require_named(resumes: Resumption | None, checkpoint: str | None) -> None:
    named = checkpoint.strip().lower() if checkpoint is not None else None
    if resumes and named != resumes.checkpoint:
        raise TrustError(
            f"the TEE would resume after step {resumes.step:,}, from checkpoint {resumes.checkpoint}; "
            "if you agree to that one, name its hash with --checkpoint"
        )
    if not resumes and named is not None:
        raise TrustError("the TEE would start anew, and not from a checkpoint; have the host attest with it")


def _located(home: Home | StrPath | None) -> Home:
    if home is None:
        return Home.locate()
    return home if isinstance(home, Home) else Home(Path(home).absolute())


def _notes_file(job: Agreement) -> str:
    return f"party/jobs/{job.digest()}.json"


def _public_key(secret: bytes) -> str:
    return derive_key(secret).public_key().public_bytes_raw().hex()
