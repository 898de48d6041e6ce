"""Implements one party's side of sealed jobs, which runs on that party's own machine.

A party owns a model or data, or receives results. It seals (encrypts) what it supplies, checks a TEE's
attestation by its own policy, releases its keys to that TEE, and opens its results. All its keys derive from
one secret in its home. It takes nothing that the host says on trust.
"""

import os
import secrets
import time
import warnings
from collections.abc import Iterable, Mapping, Sequence
from io import BufferedIOBase
from typing import TypeVar

import msgspec
import numpy as np
from numpy.typing import ArrayLike

from grt.errors import InputError, TrustError, as_user_errors
from grt.files import StrPath, whole_file
from grt.home.folder import Home
from grt.model import LazyModel, Model, ModelSource
from grt.sealed import data_file, disclosure, known_parties, model_file, plaintext, step_check
from grt.sealed.job_ledger import JobLedger
from grt.sealed.manifest_summary import build_change, build_of
from grt.sealed.manifests import (
    Recordings,
    check_recordings,
    listed,
    parse_manifest,
    recordings_of,
    require_inference,
    require_training,
)
from grt.sealed.model_file import SealedModel
from grt.sealed.offers import examine_offers, require_same_checkpoint
from grt.sealed.results import Results, Trained, open_trained
from grt.training import TrainingStep
from grt.training.datasets import Dataset, DataSource
from grt.training.hold_out import Share
from grt_trust import identity_store
from grt_trust.attestation.appraisal import Claims, Occasion
from grt_trust.attestation.policy import load_policy
from grt_trust.boot import identity_files
from grt_trust.boot.keys import SECRET_SIZE, derive_key, derive_secret
from grt_trust.jobs import approval, documents
from grt_trust.jobs.approval import Challenge, Offer, Secret
from grt_trust.jobs.documents import VERSION, Signed
from grt_trust.jobs.hosting import ModelCover, require_hostable
from grt_trust.jobs.manifest import BaseManifest, JobManifest, ModelCard, PartyKey
from grt_trust.jobs.sealed_streams import Purpose, StreamWriter
from grt_trust.jobs.training_manifest import DataCard
from replayer.verify import open_recording

CHALLENGE_SECONDS = 3600
HOW_TO_ADD = (
    "get the file that `grt party new` prints directly from that party, and give it to `grt party add`"
)

_OWN_FILE = "party/own.json"
_MAX_COUNT = (1 << 32) - 1  # of requests
_Signed = TypeVar("_Signed", bound=Signed)


class BuildChanged(UserWarning):
    """A warning that training resumes on another engine or build, and may not match an unbroken run."""


class Party:
    """One party to sealed jobs, whose secret is in `home`, by default $GRT_HOME.

    `name` is its name, and `public` is the file that other parties give to `add`. Manifests, challenges,
    attestations and approvals are passed as bytes.
    """

    def __init__(self, home: Home | StrPath | None = None) -> None:
        home = Home.of(home)
        self._home = home
        home.ensure()
        if not (home.folder / _OWN_FILE).exists():
            raise InputError(f"{home.folder} holds no party; make one with `grt party new NAME`")
        with home.reporting():
            self._own = documents.decode(identity_files.read(home.folder, _OWN_FILE), PartyKey)
            self._secret = identity_files.read(home.folder, identity_store.PARTY_SECRET)
            if _public_key(self._secret) != self._own.key:
                raise identity_files.damaged(home.folder, f"{_OWN_FILE} and its secret do not match")
        self.name: str = self._own.name  # the name by which manifests refer to this party
        self.public: bytes = self._own.encode()  # its name and public key, as a file for other parties

    @classmethod
    def create(cls, name: str, home: Home | StrPath | None = None) -> "Party":
        """Gives the home a party with this name, and returns it. An existing one of that name is kept."""
        home = Home.of(home)
        try:
            msgspec.convert(name, documents.Name)
        except msgspec.ValidationError:
            raise InputError(f"a party's name must be {documents.NAME_RULE}, not {name[:60]!a}") from None
        home.ensure()
        with home.reporting(), identity_store.locked(home.folder):
            if not (home.folder / _OWN_FILE).exists():
                if (home.folder / identity_store.PARTY_SECRET).exists():  # never replace a secret
                    secret = identity_files.read(home.folder, identity_store.PARTY_SECRET)
                else:
                    secret = os.urandom(SECRET_SIZE)
                    identity_store.write(home.folder, identity_store.PARTY_SECRET, secret)
                own = PartyKey(VERSION, name, _public_key(secret))
                identity_store.write(home.folder, _OWN_FILE, own.encode())
        party = cls(home)
        if party.name != name:
            raise InputError(
                f"{home.folder} already holds the party {party.name}; set GRT_HOME to a new folder"
            )
        return party

    def known(self) -> dict[str, str]:
        """Returns the public key of each known party by name, its own among them."""
        folder = self._home.folder
        with self._home.reporting():
            others = [known_parties.read(folder, name) for name in known_parties.names(folder, self.name)]
        return {party.name: party.key for party in (*others, self._own)}

    def add(self, public: bytes, replace: bool = False) -> str:
        """Trusts the key in another party's public file, and returns that party's name.

        A name that is already known by another key is refused, unless `replace` is set.
        """
        with self._home.reporting():
            other = documents.decode(public, PartyKey)
            key_changes = self.known().get(other.name, other.key) != other.key
            if key_changes and other.name == self.name:
                raise InputError(
                    f"this home's own party is {self.name}, so the other must choose another name"
                )
            if key_changes and not replace:
                raise InputError(
                    f"{other.name} is known here by another key; if that has changed, give --replace"
                )
            known_parties.store(self._home.folder, other)
        return other.name

    def remove(self, name: str) -> None:
        """Forgets another party's key. Approvals and releases that name it stay in force."""
        if name == self.name:
            raise InputError(f"{name} is this home's own party, which cannot be removed; name another")
        if name not in known_parties.names(self._home.folder, self.name):
            raise InputError(f"no party {name[:60]!a} is known here; `grt party list` shows the known ones")
        with self._home.reporting():
            known_parties.forget(self._home.folder, name)

    def seal_model(
        self,
        model: ModelSource | LazyModel,
        path: StrPath,
        shapes: Mapping[str, Sequence[int | range]] | None = None,
        *,
        dims: Mapping[str, int | range] | None = None,
        pin: Mapping[str, ArrayLike] | None = None,
        state: Mapping[str, str] | None = None,
        bounds: Mapping[str, int] | None = None,
        hide_architecture: bool = False,
        tokeniser: bytes = b"",
    ) -> ModelCard:
        """Writes the model to `path` with its weights encrypted, for inference, and returns its public card.

        `shapes`, `dims`, `pin` and `bounds` are as in `grt.record`, so a size may be a `range`.
        `state` maps outputs to the inputs that they become from one record of a request to the next.
        `describe` names the model by the start of the card's `digest()`.

        With `hide_architecture` the card and the skeleton are encrypted too, and only a host can run the
        model. `tokeniser` is a file that the host's users get, as `grt seal model` packs it.
        """
        network = Model.load(model)
        stages = plaintext.stages_of(network, state or {}, pin or {})
        batching = plaintext.batching_of(network)
        entries = [stage.results for stage in (*stages, *([batching.stage] if batching else []))]
        split = network.split(shapes or {}, dims or {}, pin or {}, entries, bounds or {})
        card = self._sign(plaintext.draft_card(self._own, split, stages, None, batching, tokeniser))
        if hide_architecture:
            with as_user_errors():
                require_hostable(card)
        cover = self._cover(card, hidden=True) if hide_architecture else None
        model_file.write(path, self._model_key(card.digest()), card, split, tokeniser=tokeniser, cover=cover)
        return card

    def seal_step(self, step: TrainingStep, path: StrPath, architecture: bytes | None = None) -> ModelCard:
        """Writes a training step to `path` as a sealed model for joint training, and returns its card.

        With the step's `architecture()`, the parties who are given that can check what the step computes.
        """
        draft = plaintext.draft_card(self._own, step.split, step.stages, step.recipe, None, step.tokeniser)
        card = self._sign(draft if architecture is None else step_check.bound_to(draft, architecture))
        rest = step.initial, np.frombuffer(step.template, "u1")
        model_file.write(path, self._model_key(card.digest()), card, step.split, rest, step.tokeniser)
        return card

    def seal_data(
        self, model: SealedModel, sources: Sequence[DataSource], path: StrPath, *, hold_out: Share = 0
    ) -> DataCard:
        """Encrypts all the sources as one data set in `path`, and returns its public card.

        The data set serves any job whose model takes the same kind of examples as `model`. `hold_out` is the
        share of it, such as 0.1, on which the model is scored and not trained.
        """
        return self.seal_dataset(data_file.open_dataset(model, sources, hold_out), path)

    def seal_dataset(self, dataset: Dataset, path: StrPath) -> DataCard:
        """Does the second half of `seal_data`, for a caller that has opened the sources to report on them."""
        card = self._sign(data_file.draft_card(self._own, dataset))
        data_file.write(path, self._data_key(card), card, dataset)
        return card

    def seal_inputs(
        self,
        manifest: bytes,
        records: Iterable[Mapping[str, ArrayLike]],
        path: StrPath,
        number: int | None = None,
    ) -> int:
        """Encrypts records of this party's inputs as one request in `path`, and returns its number.

        Each record may have its own shapes, within the card's ranges. By default the number is
        one more than the last.
        """
        job = require_inference(self._own_manifest(manifest))
        if not job.inputs_of(self.name):
            raise InputError(f"the manifest takes no input from {self.name}; check GRT_HOME")
        ledger = JobLedger(self._home, job)
        with ledger.locked() as before:
            number = before.requests + 1 if number is None else number
            if not 0 < number <= _MAX_COUNT:
                raise InputError(f"a request's number must be from 1 to {_MAX_COUNT:,}, not {number}")
            ledger.update(requests=max(number, before.requests))
        writer = StreamWriter(self._job_key(job), Purpose.INPUTS, number)
        count = 0
        try:
            with whole_file(path) as file:
                for feeds in records:
                    file.write(writer.write(plaintext.record_bytes(job, self.name, feeds)))
                    count += 1
                if not count:
                    raise InputError("a request needs at least one record of inputs")
                file.write(writer.end())
        except BaseException:  # a lost number would put this party out of step with the others
            with ledger.locked() as now:
                if now.requests == number:
                    ledger.update(requests=before.requests)
            raise
        return number

    def challenge(self, manifest: bytes) -> bytes:
        """Returns a fresh nonce for the TEE to attest. It replaces any earlier one for this manifest."""
        job = self._own_manifest(manifest)
        nonce, ledger = secrets.token_hex(32), JobLedger(self._home, job)
        with ledger.locked():
            ledger.update(nonce=nonce, asked=time.time())
        return Challenge(VERSION, job.digest(), self.name, nonce).encode()

    def examine(
        self, manifest: bytes, attestation: bytes, recording: Recordings, checkpoint: str | None = None
    ) -> tuple[Claims, Offer]:
        """Makes all the checks of `approve`, by this home's own policy, and releases nothing.

        Returns what the attestation proves about the TEE, and the TEE's offer. `describe_tee` takes both.
        Of a cluster's TEEs, that is the first.
        """
        return self.examine_all(manifest, attestation, recording, checkpoint)[0]

    def examine_all(
        self, manifest: bytes, attestation: bytes, recording: Recordings, checkpoint: str | None = None
    ) -> list[tuple[Claims, Offer]]:
        """Does what `examine` does, and returns every TEE that has attested, for `describe_tees`."""
        job = self._own_manifest(manifest)
        known = self.known()
        if unknown := [name for name, key in job.parties.items() if known.get(name) != key]:
            raise TrustError(f"the manifest's key for {unknown[0]} is not known here; {HOW_TO_ADD}")
        recordings = listed(recording)
        with self._home.reporting():
            policy = load_policy(self._home.folder)
            check_recordings(
                job, ((each, open_recording(each.data, policy, Occasion.KEPT)) for each in recordings)
            )
        notes = JobLedger(self._home, job).read()
        is_open = 0 <= time.time() - notes.asked < CHALLENGE_SECONDS
        tees = examine_offers(job, attestation, policy, self.name, notes.nonce if is_open else "")
        recordings_of(job, [tee.id for tee, _ in tees], recordings)  # Each TEE's has then been checked.
        require_same_checkpoint(tees[0][1].resumes, checkpoint)
        return tees

    def approve(
        self,
        manifest: bytes,
        attestation: bytes,
        recording: Recordings,
        checkpoint: str | None = None,
        *,
        architecture: bytes | None = None,
    ) -> bytes:
        """Returns an approval, which releases this party's keys to the TEEs that have attested this manifest.

        Read `describe` first. For a cluster, `recording` has that of each device. If training is to resume,
        `checkpoint` must be the hash of the one to resume from. If another engine or build wrote that, this
        issues a `BuildChanged` warning before it releases anything. With a training step's `architecture`,
        it first does what `check_step` does.
        """
        job = parse_manifest(manifest)
        if architecture is not None:
            step_check.check_step(manifest, architecture)
        tees = self.examine_all(manifest, attestation, recording, checkpoint)
        tee, offer = tees[0]
        if offer.resumes and offer.resumes.build:
            change = build_change(offer.resumes, build_of(tee))
            if change:
                warnings.warn(change, BuildChanged, stacklevel=2)
        if not approval.reports_in(attestation):
            return self._approve(job, offer)
        offers = [each for _, each in tees]
        keys = self._keys(job, offer, approval.run_name([each.digest() for each in offers]))
        return approval.approve_cluster(offers, self.name, derive_key(self._secret), keys).encode()

    def _approve(self, job: BaseManifest, offer: Offer) -> bytes:
        keys = self._keys(job, offer, offer.digest())
        return approval.approve(offer, self.name, derive_key(self._secret), keys).encode()

    def _keys(self, job: BaseManifest, offer: Offer, run: str) -> bytes:
        required = approval.required_secrets(job, offer, self.name)
        return b"".join(self._release(secret, job, offer, run) for secret in required)

    def _release(self, secret: Secret, job: BaseManifest, offer: Offer, run: str) -> bytes:
        """Derives one of the secrets that this party's approval holds."""
        if secret is Secret.JOB:
            return self._job_key(job)
        if secret is Secret.MODEL:
            return self._model_key(job.released.digest())
        if secret is Secret.DATA and (card := require_training(job).data_of(self.name)):
            return self._data_key(card)
        if offer.resumes and secret is Secret.EARLIER_NONCE:
            run = offer.resumes.run
        return derive_secret(self._secret, bytes.fromhex(job.digest() + run), b"grt nonce")

    def open(self, manifest: bytes, results: BufferedIOBase, number: int | None = None) -> Results:
        """Returns an iterator that decrypts each step's outputs, by name, as they arrive.

        They are complete only if it ends without an error. With `number`, any other request's are refused.
        """
        job = require_inference(self._own_manifest(manifest))
        if self.name not in job.all_receivers():
            raise TrustError(f"the manifest gives no output to {self.name}; check GRT_HOME")
        return Results(job, self.name, self._job_key(job), results, number)

    def open_model(self, manifest: bytes, result: BufferedIOBase) -> Trained:
        """Decrypts the result of joint training.

        Returns the ONNX `model`, each epoch's mean of the `losses`, and whether its weights are `finite`.
        """
        job = require_training(self._own_manifest(manifest))
        if self.name not in job.receivers:
            raise TrustError(f"the manifest does not give the trained model to {self.name}; check GRT_HOME")
        return open_trained(job, self._job_key(job), result)

    def disclose(self, manifest: bytes, request: BufferedIOBase, path: StrPath) -> int:
        """Decrypts its own request into an .npz that a receipt can be held to, and returns its number."""
        job = require_inference(self._own_manifest(manifest))
        return disclosure.write(path, job, self.name, self._job_key(job), request)

    def _own_manifest(self, manifest: bytes) -> JobManifest:
        """Parses a manifest, and raises TrustError unless it lists this party with its true key."""
        job = parse_manifest(manifest)
        if job.parties.get(self.name) != self._own.key:
            raise TrustError(f"the manifest does not have this home's party, {self.name}; check GRT_HOME")
        return job

    def _job_key(self, job: BaseManifest) -> bytes:
        return derive_secret(self._secret, bytes.fromhex(job.digest()), b"grt job")

    def _sign(self, document: _Signed) -> _Signed:
        return document.signed_by(derive_key(self._secret))

    def _cover(self, card: ModelCard, hidden: bool) -> ModelCover:
        return self._sign(ModelCover(VERSION, self._own, card.digest(), hidden))

    def _model_key(self, card_digest: str) -> bytes:
        return derive_secret(self._secret, bytes.fromhex(card_digest), b"grt model")

    def _data_key(self, card: DataCard) -> bytes:
        return derive_secret(self._secret, bytes.fromhex(card.digest()), b"grt data")


def _public_key(secret: bytes) -> str:
    return derive_key(secret).public_key().public_bytes_raw().hex()
