"""Signed files.

    magic (8) | version (4) | certificate size (4) | signer's certificate, DER | zstd(body) | signature (64)

Numbers are little-endian. The Ed25519 signature covers all that precedes it, the magic included, so one
kind of file cannot pass for another. Nothing is decompressed until the whole file is verified.
"""

import struct
import warnings
from typing import NamedTuple

from cryptography import x509
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.serialization import Encoding

from trust.certificates import (
    UNUSABLE,
    Credential,
    Role,
    has_role,
    is_current,
    is_issued_by,
    public_key,
    subject_id,
)
from trust.compression import deflate, inflate
from trust.errors import Malformed, Refused
from trust.policy import Policy
from trust.roots import Roots

_MAGIC_SIZE = 8
_HEADER = struct.Struct(f"<{_MAGIC_SIZE}sII")
_SIGNATURE_SIZE = 64
_MAX_CERTIFICATE_SIZE = 16 << 10


class Kind(NamedTuple):
    """A kind of signed file. `version` is the one written and the latest read; `max_size` bounds the body."""

    magic: bytes
    version: int
    noun: str
    max_size: int

    @property
    def max_file_size(self) -> int:
        incompressible = self.max_size + self.max_size // 256 + 64  # zstd's worst case
        return _HEADER.size + _MAX_CERTIFICATE_SIZE + incompressible + _SIGNATURE_SIZE


class Opened(NamedTuple):
    version: int
    body: bytes
    signer: str  # The id of the signing key.


def sign(kind: Kind, body: bytes, signer: Credential) -> bytes:
    """Raises ValueError rather than write a file that could not be opened."""
    if len(kind.magic) != _MAGIC_SIZE:
        raise ValueError(f"a magic has {_MAGIC_SIZE} bytes, unlike {kind.magic!r}")
    if len(body) > kind.max_size:
        raise ValueError(f"the {kind.noun} has {len(body):,} bytes, above the limit of {kind.max_size:,}")
    certificate = signer.certificate.public_bytes(Encoding.DER)
    signed = _HEADER.pack(kind.magic, kind.version, len(certificate)) + certificate + deflate(body)
    return signed + signer.key.sign(signed)


def open_signed(kind: Kind, data: bytes, policy: Policy) -> Opened:
    """The body of a file that a trusted signer wrote, in this version of its kind or an earlier one."""
    data = bytes(data)  # A caller's buffer could change between the check and the use.
    if data[:_MAGIC_SIZE] != kind.magic:
        raise Malformed(f"this is not a grt {kind.noun}; check the file's name")
    if not _HEADER.size + _SIGNATURE_SIZE <= len(data) <= kind.max_file_size:
        raise _altered(kind, "its size is impossible")
    _, version, certificate_size = _HEADER.unpack_from(data)
    if version > kind.version:
        raise Malformed(
            f"the {kind.noun} is from a later release (version {version}; this one reads up to "
            f"{kind.version}); upgrade grt"
        )
    signed, signature = memoryview(data)[:-_SIGNATURE_SIZE], data[-_SIGNATURE_SIZE:]
    body_start = _HEADER.size + certificate_size
    if certificate_size > _MAX_CERTIFICATE_SIZE or body_start > len(signed):
        raise _altered(kind, "its signer's certificate is cut off")
    try:
        # The library warns of some damage, such as a negative serial number. The signature catches it all.
        with warnings.catch_warnings(action="ignore"):
            certificate = x509.load_der_x509_certificate(data[_HEADER.size : body_start])
        public_key(certificate).verify(signature, signed)
    except InvalidSignature as error:
        raise _altered(kind, "its signature does not match") from error
    except UNUSABLE as error:
        raise _altered(kind, "its signer's certificate is unreadable") from error
    _check_signer(kind, certificate, policy.roots)
    try:
        body = inflate(signed[body_start:], kind.max_size)
    except ValueError as error:
        raise Refused(f"the {kind.noun} is signed but unusable: {error}; get a new one") from error
    return Opened(version, body, subject_id(certificate))


def _check_signer(kind: Kind, certificate: x509.Certificate, roots: Roots) -> None:
    issuers = [root for root in roots if has_role(root, Role.AUTHORITY) and is_issued_by(certificate, root)]
    if not issuers:
        raise Refused(
            f"the {kind.noun} is signed by a recorder that is not trusted here; if you trust it, "
            "run `grt trust export` there and give the result to `grt trust add` here"
        )
    if not has_role(certificate, Role.RECORDER_SIGNING):
        raise Refused(f"the {kind.noun} is signed by a key that is not certified for signing; get a new one")
    if not (is_current(certificate) and any(map(is_current, issuers))):
        raise Refused(
            f"the {kind.noun} is signed under a certificate that has expired or is not valid yet; "
            "check the clock, or get a new one"
        )


def _altered(kind: Kind, evidence: str) -> Refused:
    return Refused(f"the {kind.noun} was altered or cut short: {evidence}; get a fresh copy, or a new one")
