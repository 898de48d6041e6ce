"""Defines the documents of a hosted model, which is a sealed job whose users arrive later.

Its manifest has one party, the owner, who approves it as any other. In place of a recording it has the
owner's policy for recorders, and in place of the users it has the terms on which they are admitted.

A model that is served with a sealed adapter has two manifests, one from each owner. Both name the model and
the adapter, and each releases one of the two keys on its own terms.
"""

import functools
import hashlib
import time
from typing import Annotated, Self

import msgspec
from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding

from grt_trust.attestation.policy import ENDORSED, MEASUREMENT, Peers, Policy
from grt_trust.attestation.revocations import Revocations
from grt_trust.boot.certificates import UNUSABLE, subject_id
from grt_trust.boot.measured_boot import VERSION_PATTERN
from grt_trust.errors import Malformed, Refused
from grt_trust.jobs.documents import VERSION_WITH_REVOCATIONS, DocumentPart, Hex20, Hex32, Name, Signed
from grt_trust.jobs.manifest import AdapterCard, AdapterSlots, BaseManifest, ModelCard, PartyKey
from grt_trust.jobs.sealed_streams import Purpose, decrypt_whole, encrypt_whole
from grt_trust.os.compression import deflate, inflate

ADAPTER_INPUT = "adapter"  # of a model that takes adapters
MAX_USERS = 10_000
MAX_AMOUNT = 10**18  # in a budget
MAX_TOKENISER_SIZE = 32 << 20
MAX_DESCRIPTION_SIZE = 48 << 20

_Amount = Annotated[int, msgspec.Meta(ge=0, le=MAX_AMOUNT)]


class ModelCover(Signed, frozen=True, tag="grt model cover"):
    """An owner's signed word that a card is its own. The card's salt keeps its digest from telling more."""

    owner: PartyKey
    card: Hex32  # its digest
    hidden: bool  # whether the sealed file has this in place of the card and the skeleton

    def check(self) -> None:
        if not self.is_signed_by(self.owner.key):
            raise Refused(
                "the model's cover does not match its owner's signature; get the sealed model again"
            )


class Description(msgspec.Struct, frozen=True):
    """What a sealed model holds encrypted beside its weights. Only a hidden one has the first two."""

    card: bytes = b""
    skeleton: bytes = b""
    tokeniser: bytes = b""

    def encrypt(self, model_key: bytes) -> bytes:
        return encrypt_whole(model_key, Purpose.DESCRIPTION, deflate(msgspec.msgpack.encode(self)))

    @classmethod
    def decrypt(cls, model_key: bytes, ciphertext: bytes) -> Self:
        packed = decrypt_whole(model_key, Purpose.DESCRIPTION, ciphertext, "the sealed model")
        try:
            return msgspec.msgpack.decode(inflate(packed, MAX_DESCRIPTION_SIZE), type=cls)
        except (ValueError, RecursionError):
            raise Malformed("the sealed model's description is unreadable; have it sealed again") from None

    def check(self, card: ModelCard) -> None:
        """Checks that the skeleton and the tokeniser are the ones that the card names. Raises Refused."""
        tokeniser = hashlib.sha256(self.tokeniser).hexdigest() if self.tokeniser else None
        if (hashlib.sha256(self.skeleton).hexdigest(), tokeniser) != (card.skeleton_hash, card.tokeniser):
            raise Refused("the sealed model's skeleton or tokeniser is not its card's; get a fresh copy")


class Login(Signed, frozen=True, tag="grt login"):
    """A party's word that it holds the TLS key of a connection. It is of no use on any other connection."""

    party: PartyKey
    channel: Hex32


class Budget(DocumentPart, frozen=True):
    """The most that may be used between a TEE's getting the key and its losing it. None sets no limit."""

    requests: _Amount | None = None
    tokens: _Amount | None = None  # of prompts and answers together


class Admission(DocumentPart, frozen=True):
    key: Hex32
    budget: Budget


class Terms(DocumentPart, frozen=True):
    """Who may use a hosted model, how much, and until when."""

    users: Annotated[dict[Name, Admission], msgspec.Meta(max_length=MAX_USERS)]
    anyone: Budget | None = None  # All others share this one, since anyone can make a new key.
    expires: float | None = None  # as a Unix time

    def __post_init__(self) -> None:
        # A whole number would be read back in another form, with another digest.
        if self.expires is not None:
            msgspec.structs.force_setattr(self, "expires", float(self.expires))


class RecorderPolicy(DocumentPart, frozen=True):
    """The part of a policy that judges recorders, in a form that can travel."""

    roots: tuple[bytes, ...]  # in DER
    minimum_version: Annotated[str, msgspec.Meta(pattern=rf"\A{VERSION_PATTERN}\Z")]
    measurements: tuple[Annotated[str, msgspec.Meta(pattern=rf"\A({MEASUREMENT}|{ENDORSED})\Z")], ...]
    only: tuple[Hex20, ...]
    denied_ids: tuple[Hex20, ...]
    denied_measurements: tuple[Hex32, ...]
    revocations: tuple[Revocations, ...] = ()  # Each binds only its own authority's recorders.
    max_revocation_age_days: Annotated[float, msgspec.Meta(gt=0, le=36_500)] | None = None
    dated: Annotated[int, msgspec.Meta(ge=0)] = 0  # with an age, the owner's time: the TEE's is the host's

    @classmethod
    def of(cls, policy: Policy, only: tuple[str, ...] = ()) -> Self:
        """Takes a home's policy. With `only`, it accepts just the recorders that have those ids."""
        peers = policy.recorders
        roots = tuple(root.public_bytes(Encoding.DER) for root in peers.roots)
        denied = tuple(sorted(policy.denied_ids)), tuple(sorted(policy.denied_measurements))
        lists = tuple(filter(None, map(policy.revocations_by, sorted(set(map(subject_id, peers.roots))))))
        days = peers.max_revocation_age_days
        age = (float(days), int(time.time())) if days else (None, 0)
        return cls(
            roots, peers.minimum_version, tuple(sorted(peers.measurements)), only, *denied, lists, *age
        )

    def manifest_version(self, card: ModelCard) -> int:
        """An earlier release reads a manifest that needs nothing of signed revocations."""
        return VERSION_WITH_REVOCATIONS if self.revocations or self.max_revocation_age_days else card.version

    def as_policy(self) -> Policy:
        """Raises Malformed or Refused for a root or a list that is not genuine."""
        try:
            roots = tuple(map(x509.load_der_x509_certificate, self.roots))
        except UNUSABLE:
            raise Malformed(
                "the manifest has a root that is no certificate; release the model again"
            ) from None
        accepted = frozenset(self.measurements), frozenset(self.only)
        recorders = Peers(roots, self.minimum_version, *accepted, self.max_revocation_age_days)
        denied = frozenset(self.denied_ids), frozenset(self.denied_measurements)
        policy = Policy(Peers(()), recorders, *denied, known_time=self.dated)
        return functools.reduce(Policy.with_revocations, map(Revocations.canonical, self.revocations), policy)


class HostingManifest(BaseManifest, frozen=True, tag="grt hosting manifest"):
    """What an owner approves to release a model or an adapter to a host's TEE, or to change terms."""

    latest_version = VERSION_WITH_REVOCATIONS

    version: Annotated[int, msgspec.Meta(ge=1, le=VERSION_WITH_REVOCATIONS)]
    cover: ModelCover  # of the card whose key is released
    recorders: RecorderPolicy
    terms: Terms
    adapter: AdapterCard | None = None  # The model is served with this one, and never without it.

    @property
    def released(self) -> ModelCard | AdapterCard:
        return self.adapter if self.adapter and self.adapter.digest() == self.cover.card else self.model

    @property
    def proper_version(self) -> int:
        return self.recorders.manifest_version(self.model)

    def check(self) -> None:
        super().check()
        self.cover.check()
        card = self.released
        if (self.cover.owner, self.cover.card, len(self.parties)) != (card.owner, card.digest(), 1):
            raise Refused("the manifest's cover or parties are not its model's; release the model again")
        require_hostable(self.model)
        if self.adapter:
            self.adapter.check(self.model.digest())
            require_adaptable(self.model)
        self.recorders.as_policy()


def require_adaptable(card: ModelCard) -> AdapterSlots:
    """Returns the model's room for a sealed adapter. Raises Malformed if it has none."""
    slots = card.batching.adapter if card.batching else None
    if not (slots and any(tensor.name == ADAPTER_INPUT for tensor in card.inputs)):
        raise Malformed("the model has no room for an adapter; have it sealed again with --adapter-rank")
    return slots


def padded_adapter_size(size: int) -> int:
    """Returns the size of a hidden model's adapter in its stream. The true one would tell of the layers."""
    return 1 << (size - 1).bit_length()


def require_hostable(card: ModelCard) -> None:
    """Raises Malformed unless a host can serve the model."""
    if card.recipe:
        raise Malformed("the model is sealed for training; to host it, seal it again without --train")
    if not card.batching and len(card.stages) != 1:
        raise Malformed(
            "the model has several stages, which only `grt job` runs; to host a language model, "
            "seal it again with `grt seal model`, from hf:NAME or a .gguf file, and without --conversations 0"
        )
