"""Defines `HostingParty`, which adds to a party what it needs as the owner or a user of a hosted model."""

import secrets
from collections.abc import Sequence

import numpy as np
from cryptography import x509

from grt.errors import InputError, TrustError, as_user_errors
from grt.files import StrPath
from grt.home.folder import Home
from grt.home.revocation_lists import read_policy
from grt.sealed import adapter_file
from grt.sealed.adapter_file import AdapterFile
from grt.sealed.model_file import HostedFile
from grt.sealed.offers import examine_offer
from grt.sealed.party import HOW_TO_ADD, Party
from grt.tensors.arrays import Array
from grt_trust.attestation.appraisal import Claims, Occasion, appraise, examine
from grt_trust.attestation.policy import Policy
from grt_trust.attestation.roots import own_root
from grt_trust.boot.certificates import Role, subject_id
from grt_trust.jobs import documents
from grt_trust.jobs.documents import VERSION
from grt_trust.jobs.hosting import (
    ADAPTER_INPUT,
    Description,
    HostingManifest,
    Login,
    ModelCover,
    RecorderPolicy,
    Terms,
    require_adaptable,
)
from grt_trust.jobs.manifest import AdapterCard, ModelCard, PartyKey


class HostingParty(Party):
    """A party that can release a model or an adapter to a host, and log in to one."""

    @property
    def home(self) -> Home:
        return self._home

    @property
    def authority(self) -> str:
        """The id of the authority that certified this home."""
        with self._home.reporting():
            return subject_id(own_root(self._home.folder))

    def policy(self) -> Policy:
        """Reads the home's policy as it is now."""
        return read_policy(self._home)

    def login(self, channel_key: str) -> bytes:
        return self._sign(Login(VERSION, self._own, channel_key)).canonical()

    def named(self, name: str) -> PartyKey:
        """Returns the known party that has this name."""
        if not (key := self.known().get(name)):
            raise InputError(f"no party {name[:60]!a} is known here; {HOW_TO_ADD}")
        return PartyKey(VERSION, name, key)

    def require_known(self, owner: PartyKey, noun: str) -> None:
        """Refuses the owner of a model or an adapter, unless this home knows it by that name and key."""
        if self.known().get(owner.name) != owner.key:
            raise TrustError(f"the key of the {noun}'s owner, {owner.name}, is not known here; {HOW_TO_ADD}")

    def base_of(self, model: HostedFile, card: ModelCard | None = None) -> ModelCard:
        """Returns the card of a model for which this party can seal an adapter.

        If another party's model is hidden, that party must have given this one its `card`.
        """
        self.require_known(model.owner, "model")
        card = card or (self.card_of(model) if model.owner == self._own else model.card)
        if not card:
            raise InputError(
                f"the model's architecture is hidden; ask {model.owner.name} for the file that "
                "`grt seal model --card` writes, and give that to --card"
            )
        if card.digest() != model.digest:
            raise TrustError("the card is not this sealed model's; ask its owner for the two together")
        with as_user_errors():
            require_adaptable(card)
        return card

    def seal_adapter(
        self, model: HostedFile, vector: Array, path: StrPath, base: ModelCard | None = None
    ) -> AdapterCard:
        """Encrypts a value for the model's input `adapter` in `path`, and returns its public card."""
        base = self.base_of(model, base)
        (slots,) = (tensor for tensor in base.inputs if tensor.name == ADAPTER_INPUT)
        if (vector.dtype.name, vector.shape) != (slots.dtype, slots.shape):
            raise InputError("the adapter does not have the size of the model's slots; check both files")
        if not np.isfinite(vector).all():
            raise InputError("the adapter has weights that are not finite; train it again")
        card = self._sign(AdapterCard(VERSION, self._own, secrets.token_hex(32), model.digest))
        adapter_file.write(path, self._model_key(card.digest()), card, base, vector, hidden=not model.card)
        return card

    def examine_recorder(self, chain: list[bytes]) -> Claims:
        """Judges the signer of a hosted model's recording by this home's policy."""
        with as_user_errors("the model's recording is signed by a recorder that is not trusted here: "):
            certificates = list(map(x509.load_der_x509_certificate, chain))
            return appraise(certificates, Role.RECORDER_SIGNING, self.policy(), Occasion.KEPT)

    def signer_of(self, chain: Sequence[bytes]) -> Claims | None:
        """Returns what the certificates of a recording's signer prove, if there are any, without judging."""
        if not chain:
            return None
        with as_user_errors("the model's recorder is no longer trusted here: "):
            certificates = list(map(x509.load_der_x509_certificate, chain))
            return examine(certificates, Role.RECORDER_SIGNING, self.policy().recorders.roots)

    def card_of(self, model: HostedFile | AdapterFile) -> ModelCard:
        """Returns the card of this party's own model, even if hidden, or of its own adapter's base."""
        if model.owner != self._own:
            noun = "adapter" if isinstance(model, AdapterFile) else "model"
            raise InputError(
                f"the {noun}'s owner is {model.owner.name}, who is not this home's party; check GRT_HOME"
            )
        if isinstance(model.card, ModelCard):
            return model.card
        with as_user_errors():
            card = documents.decode(
                Description.decrypt(self._model_key(model.digest), model.description).card, ModelCard
            )
        if card.digest() != (model.card.model if model.card else model.digest):
            raise TrustError("the sealed model's card is not its cover's; seal it again")
        return card

    def draft(
        self,
        model: HostedFile | AdapterFile,
        device: str,
        terms: Terms,
        recorders: RecorderPolicy,
        allow_unconfined: bool,
        adapter: AdapterCard | None = None,
    ) -> HostingManifest:
        """Returns the manifest that releases this party's file. A model is to be served with `adapter`."""
        card = self.card_of(model)
        if isinstance(model, AdapterFile):
            self.require_known(card.owner, "model")
            adapter = model.card
        return HostingManifest(
            recorders.manifest_version(card),
            id=secrets.token_hex(32),
            device=device,
            parties={self.name: self._own.key},
            allow_unconfined=allow_unconfined,
            model=card,
            cover=self._sign(ModelCover(VERSION, self._own, model.digest, hidden=model.card is None)),
            recorders=recorders,
            terms=terms,
            adapter=adapter,
        )

    def examine_hosting(self, manifest: HostingManifest, attestation: bytes, nonce: str) -> Claims:
        """Makes all the checks of `approve_hosting`, and releases nothing."""
        return examine_offer(manifest, attestation, self.policy(), self.name, nonce)[0]

    def approve_hosting(self, manifest: HostingManifest, attestation: bytes, nonce: str) -> bytes:
        """Checks the TEE as `approve` does, and returns the approval that releases the model's key to it."""
        _, offer = examine_offer(manifest, attestation, self.policy(), self.name, nonce)
        return self._approve(manifest, offer)
