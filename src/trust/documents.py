"""The small JSON files that parties exchange. Hashes and signatures are of what one means, not its layout."""

import hashlib
from typing import Annotated, Self, TypeVar

import msgspec
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from trust.errors import Malformed
from trust.text import decode_text

VERSION = 1
MAX_SIZE = 4 << 20

Name = Annotated[str, msgspec.Meta(pattern=r"\A[a-z0-9][a-z0-9_-]{0,39}\Z")]
Hex32 = Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{64}\Z")]


class Part(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """Defaults are left out, so that a field can be added without changing any hash."""


class Document(Part, frozen=True, tag_field="format"):
    version: Annotated[int, msgspec.Meta(ge=1, le=VERSION)]  # also of one inside another

    def canonical(self) -> bytes:
        return msgspec.json.encode(self, order="sorted")

    def digest(self) -> str:
        return hashlib.sha256(self.canonical()).hexdigest()

    def encode(self) -> bytes:
        return msgspec.json.format(msgspec.json.encode(self), indent=1) + b"\n"


class Signed(Document, frozen=True, kw_only=True):
    """The signature covers the format's name, so one kind cannot pass for another."""

    signature: bytes = b""

    def signed_by(self, key: Ed25519PrivateKey) -> Self:
        return msgspec.structs.replace(self, signature=key.sign(self._unsigned()))

    def is_signed_by(self, key: str) -> bool:
        try:
            Ed25519PublicKey.from_public_bytes(bytes.fromhex(key)).verify(self.signature, self._unsigned())
        except InvalidSignature:
            return False
        return True

    def _unsigned(self) -> bytes:
        return msgspec.structs.replace(self, signature=b"").canonical()


class _Heading(msgspec.Struct):
    format: str
    version: int


_Kind = TypeVar("_Kind", bound=Document)


def decode(data: bytes, kind: type[_Kind], *others: type[_Kind]) -> _Kind:
    tag = str(kind.__struct_config__.tag)
    kinds = {each.__struct_config__.tag: each for each in (kind, *others)}
    try:
        if len(data) > MAX_SIZE:
            raise ValueError(f"it is above {MAX_SIZE:,} bytes")
        heading = msgspec.json.decode(text := decode_text(data), type=_Heading)
        if heading.format not in kinds:
            raise ValueError(f"it is a {heading.format[:40]}")
        if heading.version > VERSION:
            raise Malformed(f"the {tag} is from a later release (version {heading.version}); upgrade grt")
        return msgspec.json.decode(text, type=kinds[heading.format])
    except (ValueError, RecursionError) as error:
        raise Malformed(f"this is no {tag} ({ascii(str(error))[1:-1]:.200}); check the file") from None
