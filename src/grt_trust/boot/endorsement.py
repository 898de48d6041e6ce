"""Update certificates: an authority's word that code with certain measurements is its own."""

from typing import Annotated, Literal

import msgspec
from cryptography import x509
from cryptography.exceptions import InvalidSignature

from grt_trust.boot.certificates import public_key

VERSION = 1
MAX_MEASUREMENTS = 32  # it travels in every handshake and recording

# The extension that carries one in a leaf certificate. Arc 2.25 holds UUIDs, which need no registry.
OID = x509.ObjectIdentifier("2.25.163427905133587152396310481720594466171")

_Hash = Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{64}\Z")]


class Endorsement(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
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
        # A certificate, the only other thing that an authority signs, starts with another byte.
        return "\n".join((self.format, str(self.version), self.authority, *self.measurements)).encode()
