"""Defines the base classes of documents, the small JSON files that the parties of a sealed job exchange.

Manifests, cards, challenges and approvals are all documents. Digests and signatures cover a canonical form,
so reformatting a file changes neither.
"""

import hashlib
from typing import Annotated, ClassVar, Self, TypeVar

import msgspec
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from grt_trust.errors import Malformed
from grt_trust.os.text import decode_text

VERSION = 1
VERSION_WITH_RANGES = 2  # of a model's card and its manifest, and only if the model's sizes vary
VERSION_WITH_TEXT = 3  # of the same two, and only if the model has a tokeniser or serves batches
# Of the same two if a training step has shares, and of a data set's card if it holds examples out.
VERSION_WITH_SHARES = 4
VERSION_WITH_ADAPTER = 4  # of a model's card and its hosting manifest, if the model has room for an adapter
VERSION_WITH_REVOCATIONS = 5  # of a hosting manifest that carries signed lists, or requires a recent one
MAX_SIZE = 4 << 20

NAME_RULE = "1 to 40 of a-z, 0-9, - and _, starting with a letter or a digit"

_NAME = r"\A[a-z0-9][a-z0-9_-]{0,39}\Z"
_HEX20 = r"\A[0-9a-f]{40}\Z"
_HEX32 = r"\A[0-9a-f]{64}\Z"
_PRINTABLE = r"\A[^\x00-\x1f\x7f-\x9f\u200e\u200f\u2028-\u202e]{1,200}\Z"
_RULES = {
    _NAME: NAME_RULE,
    _HEX20: "40 lower-case hex digits",
    _HEX32: "64 lower-case hex digits",
    _PRINTABLE: "1 to 200 printable characters",
}

Name = Annotated[str, msgspec.Meta(pattern=_NAME)]
Hex20 = Annotated[str, msgspec.Meta(pattern=_HEX20)]
Hex32 = Annotated[str, msgspec.Meta(pattern=_HEX32)]
Printable = Annotated[str, msgspec.Meta(pattern=_PRINTABLE)]

# What msgspec's messages say, and the same in plain words.
_PHRASES = {
    **{f"`str` matching regex {pattern!r}": rule for pattern, rule in _RULES.items()},
    "Expected": "must be",
    "Object contains unknown field": "has the unknown field",
    "Object missing required field": "lacks the field",
    "Invalid enum value": "cannot be",
    "Invalid value": "cannot be",
    "`array` of length": "a list whose length is",
    "`object` of length": "an object whose length is",
    "`int` >": "a whole number that is >",
    "`int` <": "a whole number that is <",
    "`float` >": "a number that is >",
    "`float` <": "a number that is <",
    ">=": "at least",
    "<=": "at most",
    " > ": " above ",
    " < ": " below ",
    ", got": ", not",
    "`str`": "text",
    "`int`": "a whole number",
    "`float`": "a number",
    "`bool`": "true or false",
    "`array`": "a list",
    "`object`": "an object",
}


class DocumentPart(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """A JSON object in a document. Defaults are left out, so adding a field changes no digest."""


class Document(DocumentPart, frozen=True, tag_field="format"):
    """A whole JSON file, whose `format` key names its kind."""

    latest_version: ClassVar[int] = VERSION

    # The bounds are in the type, so that a nested document's version is checked too.
    version: Annotated[int, msgspec.Meta(ge=1, le=VERSION)]  # the format's version

    def canonical(self) -> bytes:
        """Returns the form that is hashed and signed, which has sorted keys and no spaces."""
        return msgspec.json.encode(self, order="sorted")

    def digest(self) -> str:
        """Returns the SHA-256 of the canonical form, in hex."""
        return hashlib.sha256(self.canonical()).hexdigest()

    def encode(self) -> bytes:
        """Returns the document as indented JSON, for a file that people may read."""
        return msgspec.json.format(msgspec.json.encode(self), indent=1) + b"\n"


class Signed(Document, frozen=True, kw_only=True):
    """A document with an Ed25519 signature, which covers `format` so that no kind can pass for another."""

    signature: bytes = b""

    def signed_by(self, key: Ed25519PrivateKey) -> Self:
        """Returns a copy that is signed with this key."""
        return msgspec.structs.replace(self, signature=key.sign(self._unsigned()))

    def is_signed_by(self, key: str) -> bool:
        """Returns whether the signature is by this public key, which is given in hex."""
        try:
            Ed25519PublicKey.from_public_bytes(bytes.fromhex(key)).verify(self.signature, self._unsigned())
        except InvalidSignature:
            return False
        return True

    def _unsigned(self) -> bytes:
        return msgspec.structs.replace(self, signature=b"").canonical()


class _FormatAndVersion(msgspec.Struct):
    format: str
    version: int


_Kind = TypeVar("_Kind", bound=Document)


def decode(data: bytes, kind: type[_Kind], *others: type[_Kind]) -> _Kind:
    """Decodes a document of any of these kinds, without checking a signature. Raises Malformed."""
    tag = str(kind.__struct_config__.tag)
    kinds = {candidate.__struct_config__.tag: candidate for candidate in (kind, *others)}
    try:
        if len(data) > MAX_SIZE:
            raise ValueError(f"it is above {MAX_SIZE:,} bytes")
        text = decode_text(data)
        header = msgspec.json.decode(text, type=_FormatAndVersion)
        if header.format not in kinds:
            raise ValueError(f"it is a {header.format[:40]}")
        if header.version > kinds[header.format].latest_version:
            raise Malformed(f"the {tag} is from a later release (version {header.version}); upgrade grt")
        return msgspec.json.decode(text, type=kinds[header.format])
    except (ValueError, RecursionError) as error:
        raise Malformed(f"this is not a valid {tag} ({in_plain_words(error)}); check the file") from None


def in_plain_words(error: Exception) -> str:
    """Returns why a value was refused, without msgspec's regular expressions and names of types."""
    text = str(error)
    if isinstance(error, msgspec.ValidationError):
        problem, _, place = text.partition(" - at ")
        for phrase, plain in _PHRASES.items():
            problem = problem.replace(phrase, plain)
        subject = place.replace("`key` in", "each key of").replace("`$.", "`").replace("`$", "`") or "it"
        text = f"{subject} is unusable: {problem}" if problem[:1].isupper() else f"{subject} {problem}"
    return ascii(text)[1:-1][:200]  # escaped, without the quotes, and short
