"""Key release. A TEE attests a manifest and a key that lives only in its memory, and each party answers.

An approval is sealed to that key, so it serves one TEE once: the host cannot keep it for another run.
"""

from enum import Enum, auto
from typing import Annotated, cast

import msgspec
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.hpke import AEAD, KDF, KEM, Suite

from grt_trust.boot import dice
from grt_trust.boot.certificates import Role
from grt_trust.boot.keys import SECRET_SIZE, derive_secret
from grt_trust.boot.measured_boot import Configuration
from grt_trust.boot.measurement import CodeHashes
from grt_trust.errors import Malformed, Refused
from grt_trust.jobs import documents
from grt_trust.jobs.checkpoints import Build, Resumption
from grt_trust.jobs.documents import VERSION, Document, Hex32, Name, Signed
from grt_trust.jobs.manifest import MAX_PARTIES, Agreement, Manifest
from grt_trust.jobs.training_manifest import TrainingManifest
from grt_trust.signed_file import SignedFileKind, signer_chain

JOB_REPORT = SignedFileKind(b"GRT-JOB\n", 1, "job attestation", 64 << 10, Role.DEVICE_REPORTS)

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
    resumes: Resumption | None = None


class Approval(Signed, frozen=True, tag="grt approval"):
    manifest: Hex32
    offer: Hex32
    party: Name
    encrypted_keys: bytes = msgspec.field(name="box")  # its job key, and then any model or data key
    checkpoint: Hex32 | None = None


class Secret(Enum):
    JOB = auto()
    MODEL = auto()
    DATA = auto()
    NONCE = auto()  # for this run
    EARLIER_NONCE = auto()  # for the run that wrote the checkpoint


def read_manifest(data: bytes) -> Manifest | TrainingManifest:
    manifest = cast(Manifest | TrainingManifest, documents.decode(data, Manifest, TrainingManifest))
    manifest.check()
    return manifest


def claimed_build(attestation: bytes) -> Build:
    """What a job's attestation says of its TEE, unchecked: for that TEE and its host, and not for a party."""
    layers = signer_chain(JOB_REPORT, attestation)[1:3]
    main, boot = (
        dice.parse(it.extensions.get_extension_for_oid(dice.OID).value.public_bytes()) for it in layers
    )
    engine = msgspec.json.decode(main.config, type=Configuration).engine
    return Build(engine, CodeHashes("device", boot.code, main.code).measurement)


def owed(manifest: Agreement, offer: Offer, party: str) -> list[Secret]:
    secrets = [Secret.JOB, *[Secret.MODEL] * (party == manifest.model.owner.name)]
    if isinstance(manifest, TrainingManifest):
        secrets += [Secret.DATA] * (manifest.data_of(party) is not None)
        secrets += [Secret.NONCE, *[Secret.EARLIER_NONCE] * (offer.resumes is not None)]
    return secrets


def approve(offer: Offer, party: str, signer: Ed25519PrivateKey, keys: bytes) -> Approval:
    recipient = X25519PublicKey.from_public_bytes(bytes.fromhex(offer.key))
    encrypted_keys = _SUITE.encrypt(keys, recipient, info=_context(offer, party))
    checkpoint = offer.resumes.checkpoint if offer.resumes else None
    return Approval(VERSION, offer.manifest, offer.digest(), party, encrypted_keys, checkpoint).signed_by(
        signer
    )


class KeyEscrow:
    """The TEE's side."""

    def __init__(
        self, manifest: Agreement, nonces: dict[str, str], resumes: Resumption | None = None
    ) -> None:
        if resumes and not isinstance(manifest, TrainingManifest):
            raise Malformed("only training resumes from a checkpoint; leave it out")
        self._manifest = manifest
        self._private = X25519PrivateKey.generate()
        self._released: dict[str, dict[Secret, bytes]] = {}
        self._checkpoint = resumes.checkpoint if resumes else None
        key = self._private.public_key().public_bytes_raw().hex()
        self.offer = Offer(VERSION, manifest.digest(), key, nonces, resumes)

    @property
    def missing(self) -> list[str]:
        return sorted(self._manifest.parties.keys() - self._released.keys())

    def accept(self, approval: Approval) -> None:
        party, again = approval.party, "ask for a new one"
        if approval.manifest != self.offer.manifest:
            raise Refused(f"{party}'s approval is of another manifest; {again}")
        if party not in self._manifest.parties or not approval.is_signed_by(self._manifest.parties[party]):
            raise Refused(f"the approval is not signed by the manifest's {party}; {again}")
        if approval.checkpoint != self._checkpoint:
            raise Refused(
                f"{party}'s approval does not name the checkpoint that was attested, if any; {again}"
            )
        if approval.offer != self.offer.digest():
            raise Refused(f"{party}'s approval answers an earlier attestation; {again}")
        try:
            keys = _SUITE.decrypt(approval.encrypted_keys, self._private, info=_context(self.offer, party))
        except InvalidTag:
            keys = b""
        wanted = owed(self._manifest, self.offer, party)
        if len(keys) != SECRET_SIZE * len(wanted):
            raise Refused(f"{party}'s approval holds no usable key; {again}")
        self._released[party] = {it: keys[n * SECRET_SIZE :][:SECRET_SIZE] for n, it in enumerate(wanted)}

    def key(self, party: str, secret: Secret = Secret.JOB) -> bytes:
        self._require_all()
        return self._released[party][secret]

    def model_key(self) -> bytes:
        return self.key(self._manifest.model.owner.name, Secret.MODEL)

    def joint_key(self, nonce: Secret) -> bytes:
        """Of one run. It is fresh and secret if any one party's nonce is."""
        nonces = b"".join(self.key(party, nonce) for party in sorted(self._manifest.parties))
        return derive_secret(nonces, bytes.fromhex(self.offer.manifest), b"grt run")

    def require_ready(self, checkpoint: str | None) -> None:
        """`checkpoint` is the hash of the one that the host is about to give."""
        self._require_all()
        if checkpoint != self._checkpoint:
            approved = f"resuming from checkpoint {self._checkpoint}" if self._checkpoint else "a new start"
            raise Refused(f"the parties have approved only {approved}; do that, or attest again")

    def _require_all(self) -> None:
        if self.missing:
            raise Refused(f"the job lacks the approval of {', '.join(self.missing)}; get it, and run again")


def _context(offer: Offer, party: str) -> bytes:
    return f"grt key release: {offer.digest()} {party}".encode()
