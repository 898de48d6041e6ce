"""Defines `HostingParty`, which adds to a party what it needs as the owner or a user of a hosted model."""

import secrets

from cryptography import x509

from grt.errors import InputError, TrustError, as_user_errors
from grt.home.folder import Home
from grt.sealed.model_file import HostedFile
from grt.sealed.offers import examine_offer
from grt.sealed.party import Party
from grt_trust.attestation.appraisal import Claims, appraise
from grt_trust.attestation.policy import Policy, load_policy
from grt_trust.boot.certificates import Role
from grt_trust.jobs import documents
from grt_trust.jobs.documents import VERSION
from grt_trust.jobs.hosting import Description, HostingManifest, Login, RecorderPolicy, Terms
from grt_trust.jobs.manifest import ModelCard


class HostingParty(Party):
    @property
    def home(self) -> Home:
        return self._home

    def policy(self) -> Policy:
        """Reads the home's policy as it is now."""
        with self._home.reporting():
            return load_policy(self._home.folder)

    def login(self, channel_key: str) -> bytes:
        return self._sign(Login(VERSION, self._own, channel_key)).canonical()

    def examine_recorder(self, chain: list[bytes]) -> Claims:
        """Judges the signer of a hosted model's recording by this home's policy."""
        with as_user_errors("the model's recording is signed by a recorder that is not trusted here: "):
            certificates = list(map(x509.load_der_x509_certificate, chain))
            return appraise(certificates, Role.RECORDER_SIGNING, self.policy())

    def card_of(self, model: HostedFile) -> ModelCard:
        """Returns the card of this party's own model, even if that is hidden."""
        if model.owner != self._own:
            raise InputError(
                f"the model's owner is {model.owner.name}, who is not this home's party; check GRT_HOME"
            )
        if model.card:
            return model.card
        with as_user_errors():
            card = documents.decode(
                Description.decrypt(self._model_key(model.digest), model.description).card, ModelCard
            )
        if card.digest() != model.digest:
            raise TrustError("the sealed model's card is not its cover's; seal it again")
        return card

    def draft(
        self, model: HostedFile, device: str, terms: Terms, recorders: RecorderPolicy, allow_unconfined: bool
    ) -> HostingManifest:
        card = self.card_of(model)
        return HostingManifest(
            card.version,
            id=secrets.token_hex(32),
            device=device,
            parties={self.name: self._own.key},
            allow_unconfined=allow_unconfined,
            model=card,
            cover=self._cover(card, hidden=model.card is None),
            recorders=recorders,
            terms=terms,
        )

    def examine_hosting(self, manifest: HostingManifest, attestation: bytes, nonce: str) -> Claims:
        """Makes all the checks of `approve_hosting`, and releases nothing."""
        return examine_offer(manifest, attestation, self.policy(), self.name, nonce)[0]

    def approve_hosting(self, manifest: HostingManifest, attestation: bytes, nonce: str) -> bytes:
        """Checks the TEE as `approve` does, and returns the approval that releases the model's key to it."""
        _, offer = examine_offer(manifest, attestation, self.policy(), self.name, nonce)
        return self._approve(manifest, offer)
