"""Defines an endorsement: an authority's signed statement that it vouches for certain code.

Users know its JSON form as an update certificate. Booting checks one, because only endorsed code gets the key
to the device-bound data of earlier releases. `grt_trust.attestation` signs them and reads their files.
"""

from typing import Annotated, Literal

import msgspec
from cryptography import x509
from cryptography.exceptions import InvalidSignature

from grt_trust.boot.certificates import public_key

VERSION = 1
MAX_MEASUREMENTS = 32  # an endorsement travels in every handshake and recording

# The extension that carries an endorsement in a leaf certificate.
# Arc 2.25 holds UUIDs, which need no registry.
OID = x509.ObjectIdentifier("2.25.163427905133587152396310481720594466171")

_Hash = Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{64}\Z")]


class Endorsement(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The measurements of the code that an authority vouches for, with its id and its signature."""

    format: Literal["grt update certificate"]
    version: int
    authority: Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{40}\Z")]
    measurements: Annotated[tuple[_Hash, ...], msgspec.Meta(min_length=1, max_length=MAX_MEASUREMENTS)]
    signature: bytes

    def is_signed_by(self, root: x509.Certificate) -> bool:
        try:
            public_key(root).verify(self.signature, self.statement())
        except InvalidSignature:
            return False
        return True

    def covers(self, measurement: str, root: x509.Certificate) -> bool:
        """Returns whether this proves that the authority `root` has endorsed the code."""
        return self.version <= VERSION and measurement in self.measurements and self.is_signed_by(root)

    def encode(self) -> bytes:
        return msgspec.json.encode(self)

    def statement(self) -> bytes:
        """Returns the bytes that the authority signs."""
        # A certificate, the only other thing that an authority signs, starts with a different byte,
        # so neither can pass for the other.
        return "\n".join((self.format, str(self.version), self.authority, *self.measurements)).encode()
