"""Update certificates: an authority's word that code with certain measurements is its own."""

from pathlib import Path
from typing import Annotated, Literal

import msgspec
from cryptography import x509
from cryptography.exceptions import InvalidSignature

from grt_trust import identity_store
from grt_trust.boot.certificates import Credential, public_key, subject_id
from grt_trust.errors import Malformed
from grt_trust.os.text import decode_text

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
            public_key(root).verify(self.signature, self._statement())
        except InvalidSignature:
            return False
        return True

    def encode(self) -> bytes:
        return msgspec.json.encode(self)

    def _statement(self) -> bytes:
        # A certificate, the only other thing that an authority signs, starts with another byte.
        return "\n".join((self.format, str(self.version), self.authority, *self.measurements)).encode()


def sign_endorsement(authority: Credential, measurements: tuple[str, ...]) -> Endorsement:
    draft = Endorsement(
        "grt update certificate", VERSION, subject_id(authority.certificate), measurements, b""
    )
    return msgspec.structs.replace(draft, signature=authority.key.sign(draft._statement()))


def parse_endorsement(data: bytes) -> Endorsement:
    """Raises ValueError."""
    endorsement = msgspec.json.decode(decode_text(data), type=Endorsement)
    if endorsement.version > VERSION:
        raise ValueError("it is from a later release of grt")
    return endorsement


def endorses(data: bytes, measurement: str, root: x509.Certificate) -> bool:
    try:
        endorsement = parse_endorsement(data)
    except ValueError:
        return False
    return measurement in endorsement.measurements and endorsement.is_signed_by(root)


def installed_endorsement(folder: Path, measurement: str, root: x509.Certificate) -> bytes | None:
    try:
        data = identity_store.read(folder, identity_store.update_certificate(measurement))
    except Malformed:
        return None
    return data if endorses(data, measurement, root) else None
