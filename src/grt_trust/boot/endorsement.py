"""Defines an endorsement: an authority's signed statement that it vouches for certain code.

Users know its JSON form as an update certificate. Booting checks one, because only endorsed code gets the key
to the device-bound data of earlier releases. `grt_trust.attestation` signs them and reads their files.
"""

from typing import Annotated, Literal

import msgspec
from cryptography import x509
from cryptography.exceptions import InvalidSignature

from grt_trust.boot.certificates import public_key
from grt_trust.boot.generations import LAST_GENERATION

VERSION = 2
MAX_MEASUREMENTS = 32  # an endorsement travels in every handshake and recording

# The extension that carries an endorsement in a leaf certificate.
# Arc 2.25 holds UUIDs, which need no registry.
OID = x509.ObjectIdentifier("2.25.163427905133587152396310481720594466171")

_Hash = Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{64}\Z")]
_Generation = Annotated[int, msgspec.Meta(ge=0, le=LAST_GENERATION)]
_Time = Annotated[str, msgspec.Meta(pattern=r"\A[0-9]{4}-[0-9]{2}-[0-9]{2}T[0-9]{2}:[0-9]{2}:[0-9]{2}Z\Z")]


class Endorsement(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """The measurements of the code that an authority vouches for, with its id and its signature.

    The generations are signed apart, since only booting needs them. Without them, an endorsement that never
    expires is one that a peer of release 0.1 can check.
    """

    format: Literal["grt update certificate"]
    version: int
    authority: Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{40}\Z")]
    measurements: Annotated[tuple[_Hash, ...], msgspec.Meta(min_length=1, max_length=MAX_MEASUREMENTS)]
    signature: bytes
    expires: _Time | None = None  # Times in this form compare as text.
    generations: tuple[_Generation, ...] = ()  # one for each measurement; without them, all are 0
    generations_signature: bytes = b""

    def __post_init__(self) -> None:
        if len(self.generations) not in (0, len(self.measurements)):
            raise ValueError("it does not have one generation for each measurement")

    def is_signed_by(self, root: x509.Certificate) -> bool:
        try:
            public_key(root).verify(self.signature, self.statement())
            if self.generations:
                public_key(root).verify(self.generations_signature, self.generations_statement())
        except InvalidSignature:
            return False
        return True

    def covers(self, measurement: str, root: x509.Certificate) -> bool:
        """Returns whether this proves that the authority `root` has endorsed the code, at any time."""
        return 1 <= self.version <= VERSION and measurement in self.measurements and self.is_signed_by(root)

    def generation_of(self, measurement: str) -> int:
        return self.generations[self.measurements.index(measurement)] if self.generations else 0

    def for_peers(self) -> "Endorsement":
        """Returns the form that a leaf certificate carries, with the lowest version that can hold it."""
        version = 2 if self.expires else 1
        return Endorsement(
            self.format, version, self.authority, self.measurements, self.signature, self.expires
        )

    def encode(self) -> bytes:
        return msgspec.json.encode(self)

    # All else that an authority signs is DER or JSON, and starts with another byte than these statements.
    def statement(self) -> bytes:
        """Returns the bytes that `signature` covers."""
        version, end = ("2", (self.expires,)) if self.expires else ("1", ())
        return "\n".join((self.format, version, self.authority, *self.measurements, *end)).encode()

    def generations_statement(self) -> bytes:
        lines = (f"{code} {number}" for code, number in zip(self.measurements, self.generations, strict=True))
        return "\n".join(("grt generations", self.authority, *lines)).encode()
