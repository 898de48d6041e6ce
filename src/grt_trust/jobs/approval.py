"""Defines how the parties of a sealed job release their keys to a TEE.

Each party sends a `Challenge`. The TEE attests an `Offer`, which holds those nonces, the manifest's digest,
and a public key whose private half lives only in its memory. Each party checks the attestation and answers
with an `Approval`, which has its keys encrypted to that public key. An approval therefore serves one TEE
once, and the host cannot keep it for another run.

If several devices train together, each attests an offer of its own, and one approval answers them all.
"""

import hashlib
from collections.abc import Collection, Sequence
from enum import Enum, auto
from typing import Annotated, cast

import msgspec
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.hpke import AEAD, KDF, KEM, Suite

from grt_trust.attestation.stated_boot import stated_boot
from grt_trust.boot.certificates import Role
from grt_trust.boot.keys import SECRET_SIZE, derive_secret
from grt_trust.errors import Malformed, Refused
from grt_trust.jobs import documents
from grt_trust.jobs.checkpoints import Build, Resumption
from grt_trust.jobs.documents import VERSION, Document, Hex32, Name, Signed
from grt_trust.jobs.manifest import MAX_PARTIES, BaseManifest, Manifest
from grt_trust.jobs.training_manifest import MAX_DEVICES, TrainingManifest
from grt_trust.signed_file import SignedFileKind, signer_chain

JOB_REPORT = SignedFileKind(b"GRT-JOB\n", 1, "job attestation", 64 << 10, Role.DEVICE_REPORTS)

_VERSION_FOR_DEVICES = 2  # of an approval, and only if it answers the offers of a cluster's devices

_SUITE = Suite(KEM.X25519, KDF.HKDF_SHA256, AEAD.AES_256_GCM)


class Challenge(Document, frozen=True, tag="grt challenge"):
    """A party's fresh nonce, which the TEE's attestation of this manifest must repeat."""

    manifest: Hex32
    party: Name
    nonce: Hex32


class Offer(Document, frozen=True, tag="grt offer"):
    """The body of a sealed job's attestation: the manifest, the TEE's key, and each party's nonce."""

    manifest: Hex32
    key: Hex32  # the TEE's new X25519 public key, to which approvals are encrypted
    nonces: Annotated[dict[Name, Hex32], msgspec.Meta(max_length=MAX_PARTIES)]
    resumes: Resumption | None = None


class Attestations(Document, frozen=True, tag="grt attestations"):
    """The attestations of a cluster's devices, as one file. Each is signed by its own TEE."""

    reports: Annotated[tuple[bytes, ...], msgspec.Meta(min_length=1, max_length=MAX_DEVICES)]


class Approval(Signed, frozen=True, tag="grt approval"):
    """A party's signed consent to one run, with its keys encrypted to each TEE of that run."""

    latest_version = _VERSION_FOR_DEVICES

    version: Annotated[int, msgspec.Meta(ge=1, le=_VERSION_FOR_DEVICES)]
    manifest: Hex32
    offer: Hex32  # the run's name: the digest of a lone TEE's offer, or what `run_name` gives for a cluster's
    party: Name
    encrypted_keys: bytes = msgspec.field(name="box")  # in the order of `required_secrets`
    checkpoint: Hex32 | None = None  # the hash of the one from which training may resume
    # For a cluster, these take the place of `encrypted_keys`. There is one for each offer, by its digest.
    boxes: Annotated[dict[Hex32, bytes], msgspec.Meta(max_length=MAX_DEVICES)] = msgspec.field(
        default_factory=dict
    )


class Secret(Enum):
    """A kind of secret that a party releases in its approval."""

    JOB = auto()  # the key to its inputs and results
    MODEL = auto()  # the key to the weights, from the owner of the model or the adapter
    DATA = auto()  # the key to its data set
    NONCE = auto()  # its share of this training run's joint key
    EARLIER_NONCE = auto()  # its share of the joint key of the run that wrote the checkpoint


def read_manifest(data: bytes) -> Manifest | TrainingManifest:
    """Decodes a manifest of either kind, and checks that it is consistent. Raises Malformed or Refused."""
    manifest = cast(Manifest | TrainingManifest, documents.decode(data, Manifest, TrainingManifest))
    manifest.check()
    return manifest


def reports_in(attestation: bytes) -> tuple[bytes, ...] | None:
    """Returns each device's attestation if this file is a cluster's, and None if it is a lone TEE's."""
    return documents.decode(attestation, Attestations).reports if attestation.startswith(b"{") else None


def run_name(offers: Collection[str]) -> str:
    """Returns the name of the run whose TEEs have attested the offers with these digests."""
    return hashlib.sha256(f"grt run of {' '.join(sorted(offers))}".encode()).hexdigest()


def claimed_build(attestation: bytes) -> Build:
    """Returns the engine and the measurement that an attestation states, without appraising its signer.

    That is enough for the TEE itself and for its host. A party must not rely on it.
    """
    boot = stated_boot(signer_chain(JOB_REPORT, attestation))
    return Build(boot.configuration.engine, boot.code.measurement)


def required_secrets(manifest: BaseManifest, offer: Offer, party: str) -> list[Secret]:
    """Returns the secrets that the party must supply, in the order in which its approval holds them."""
    secrets = [Secret.JOB]
    if party == manifest.released.owner.name:
        secrets.append(Secret.MODEL)
    if isinstance(manifest, TrainingManifest):
        if manifest.data_of(party) is not None:
            secrets.append(Secret.DATA)
        secrets.append(Secret.NONCE)
        if offer.resumes is not None:
            secrets.append(Secret.EARLIER_NONCE)
    return secrets


def approve(offer: Offer, party: str, signer: Ed25519PrivateKey, keys: bytes) -> Approval:
    """Encrypts `keys`, the party's required secrets end to end, to the TEE, and signs the approval."""
    checkpoint = offer.resumes.checkpoint if offer.resumes else None
    unsigned = Approval(VERSION, offer.manifest, offer.digest(), party, _box(offer, party, keys), checkpoint)
    return unsigned.signed_by(signer)


def approve_cluster(offers: Sequence[Offer], party: str, signer: Ed25519PrivateKey, keys: bytes) -> Approval:
    """Does what `approve` does, for several TEEs whose offers have the same manifest and checkpoint."""
    boxes = {offer.digest(): _box(offer, party, keys) for offer in offers}
    manifest, resumes = offers[0].manifest, offers[0].resumes
    checkpoint = resumes.checkpoint if resumes else None
    unsigned = Approval(_VERSION_FOR_DEVICES, manifest, run_name(boxes), party, b"", checkpoint, boxes)
    return unsigned.signed_by(signer)


def _box(offer: Offer, party: str, keys: bytes) -> bytes:
    recipient = X25519PublicKey.from_public_bytes(bytes.fromhex(offer.key))
    return _SUITE.encrypt(keys, recipient, info=_hpke_context(offer, party))


class KeyEscrow:
    """The TEE's store of released keys. It makes the offer, and gives out no key until all have approved."""

    def __init__(
        self, manifest: BaseManifest, nonces: dict[str, str], resumes: Resumption | None = None
    ) -> None:
        if resumes and not isinstance(manifest, TrainingManifest):
            raise Malformed("only training resumes from a checkpoint; leave it out")
        self._manifest = manifest
        self._private = X25519PrivateKey.generate()
        self._released: dict[str, dict[Secret, bytes]] = {}
        self._checkpoint = resumes.checkpoint if resumes else None
        key = self._private.public_key().public_bytes_raw().hex()
        self.offer = Offer(VERSION, manifest.digest(), key, nonces, resumes)
        self.run = self.offer.digest()  # The first approval may name a cluster's run instead.

    @property
    def in_cluster(self) -> bool:
        """Whether the parties have approved a run in which this TEE exchanges shares with others."""
        return self.run != self.offer.digest()

    @property
    def missing(self) -> list[str]:
        """The parties that have not approved yet."""
        return sorted(self._manifest.parties.keys() - self._released.keys())

    def accept(self, approval: Approval) -> None:
        """Verifies an approval and keeps its keys. Raises Refused, which changes nothing."""
        party = approval.party
        advice = "ask for a new one"
        if approval.manifest != self.offer.manifest:
            raise Refused(f"{party}'s approval is of another manifest; {advice}")
        if party not in self._manifest.parties or not approval.is_signed_by(self._manifest.parties[party]):
            raise Refused(f"the approval is not signed by the manifest's {party}; {advice}")
        if approval.checkpoint != self._checkpoint:
            raise Refused(
                f"{party}'s approval does not name the checkpoint that was attested, if any; {advice}"
            )
        box = (approval.boxes or {approval.offer: approval.encrypted_keys}).get(self.offer.digest())
        if box is None:
            raise Refused(f"{party}'s approval answers an earlier attestation; {advice}")
        if approval.boxes and not (
            self._manifest.model.has_shares and approval.offer == run_name(approval.boxes)
        ):
            raise Refused(f"{party}'s approval is for a cluster that cannot run this job; {advice}")
        if approval.offer != self.run and self._released:
            raise Refused(
                f"{party} and {min(self._released)} have approved different sets of TEEs; "
                "attest again, and give every party the same file"
            )
        try:
            keys = _SUITE.decrypt(box, self._private, info=_hpke_context(self.offer, party))
        except InvalidTag:
            keys = b""
        wanted = required_secrets(self._manifest, self.offer, party)
        if len(keys) != SECRET_SIZE * len(wanted):
            raise Refused(f"{party}'s approval holds no usable key; {advice}")
        self.run = approval.offer
        self._released[party] = {
            secret: keys[index * SECRET_SIZE : (index + 1) * SECRET_SIZE]
            for index, secret in enumerate(wanted)
        }

    def key(self, party: str, secret: Secret = Secret.JOB) -> bytes:
        self._require_all()
        return self._released[party][secret]

    def model_key(self) -> bytes:
        return self.key(self._manifest.released.owner.name, Secret.MODEL)

    def joint_key(self, nonce: Secret) -> bytes:
        """Derives a training run's key from all parties' nonces. It is fresh and secret if any one is."""
        nonces = b"".join(self.key(party, nonce) for party in sorted(self._manifest.parties))
        return derive_secret(nonces, bytes.fromhex(self.offer.manifest), b"grt run")

    def require_ready(self, checkpoint: str | None, in_cluster: bool = False) -> None:
        """Checks that every party has approved, and has approved this starting point. Raises Refused.

        `checkpoint` is the hash of the checkpoint that the host is about to supply, or None for a new start.
        """
        self._require_all()
        if checkpoint != self._checkpoint:
            approved = f"resuming from checkpoint {self._checkpoint}" if self._checkpoint else "a new start"
            raise Refused(f"the parties have approved only {approved}; do that, or attest again")
        if in_cluster != self.in_cluster:
            which, advice = ("a cluster", "give") if self.in_cluster else ("one TEE alone", "leave out")
            raise Malformed(f"the parties have approved {which}; {advice} --cluster, as when it attested")

    def _require_all(self) -> None:
        if self.missing:
            raise Refused(f"the job lacks the approval of {', '.join(self.missing)}; get it, and run again")


def _hpke_context(offer: Offer, party: str) -> bytes:
    return f"grt key release: {offer.digest()} {party}".encode()
