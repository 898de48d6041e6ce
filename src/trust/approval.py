"""Key release. A TEE attests a manifest and a key that lives only in its memory, and each party answers.

An approval is sealed to that key, so it serves one TEE once: the host cannot keep it for another run.
"""

from typing import Annotated

import msgspec
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.hpke import AEAD, KDF, KEM, Suite

from trust.certificates import Role
from trust.container import Kind
from trust.documents import VERSION, Document, Hex32, Name, Signed
from trust.errors import Refused
from trust.keys import SECRET_SIZE
from trust.manifest import MAX_PARTIES, Manifest

JOB_REPORT = Kind(b"GRT-JOB\n", 1, "job attestation", 64 << 10, Role.DEVICE_REPORTS)

_SUITE = Suite(KEM.X25519, KDF.HKDF_SHA256, AEAD.AES_256_GCM)


class Challenge(Document, frozen=True, tag="grt challenge"):
    manifest: Hex32
    party: Name
    nonce: Hex32


class Offer(Document, frozen=True, tag="grt offer"):
    """The body of a job's attestation."""

    manifest: Hex32
    key: Hex32  # X25519
    nonces: Annotated[dict[Name, Hex32], msgspec.Meta(max_length=MAX_PARTIES)]


class Approval(Signed, frozen=True, tag="grt approval"):
    manifest: Hex32
    offer: Hex32
    party: Name
    box: bytes  # the party's key for this job, and from the model's owner the key of the weights


def approve(offer: Offer, party: str, signer: Ed25519PrivateKey, keys: bytes) -> Approval:
    recipient = X25519PublicKey.from_public_bytes(bytes.fromhex(offer.key))
    box = _SUITE.encrypt(keys, recipient, info=_context(offer, party))
    return Approval(VERSION, offer.manifest, offer.digest(), party, box).signed_by(signer)


class Escrow:
    """The TEE's side."""

    def __init__(self, manifest: Manifest, nonces: dict[str, str]) -> None:
        self._manifest = manifest
        self._private = X25519PrivateKey.generate()
        self._released: dict[str, bytes] = {}
        self.offer = Offer(
            VERSION, manifest.digest(), self._private.public_key().public_bytes_raw().hex(), nonces
        )

    @property
    def missing(self) -> list[str]:
        return sorted(self._manifest.parties.keys() - self._released.keys())

    def accept(self, approval: Approval) -> None:
        party, again = approval.party, "ask for a new one"
        if approval.manifest != self.offer.manifest:
            raise Refused(f"{party}'s approval is of another manifest; {again}")
        if party not in self._manifest.parties or not approval.is_signed_by(self._manifest.parties[party]):
            raise Refused(f"the approval is not signed by the manifest's {party}; {again}")
        if approval.offer != self.offer.digest():
            raise Refused(f"{party}'s approval answers an earlier attestation; {again}")
        try:
            keys = _SUITE.decrypt(approval.box, self._private, info=_context(self.offer, party))
        except InvalidTag:
            keys = b""
        if len(keys) != SECRET_SIZE * (1 + (party == self._manifest.model.owner.name)):
            raise Refused(f"{party}'s approval holds no usable key; {again}")
        self._released[party] = keys

    def job_key(self, party: str) -> bytes:
        return self._keys_of(party)[:SECRET_SIZE]

    def model_key(self) -> bytes:
        return self._keys_of(self._manifest.model.owner.name)[SECRET_SIZE:]

    def require_all(self) -> None:
        if self.missing:
            raise Refused(f"the job lacks the approval of {', '.join(self.missing)}; get it, and run again")

    def _keys_of(self, party: str) -> bytes:
        self.require_all()
        return self._released[party]


def _context(offer: Offer, party: str) -> bytes:
    return f"grt key release: {offer.digest()} {party}".encode()
