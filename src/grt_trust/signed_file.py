"""Writes and verifies signed files, the container of recordings and attestation reports.

    magic (8) | version (4) | chain size (4) | chain | zstd(body) | signature (64)

The chain is that of the signer's measured boot, leaf first, each certificate in DER after its size (2).
Numbers are little-endian. The Ed25519 signature covers all that precedes it, the magic included, so one
kind of file cannot pass for another. Nothing is decompressed until the whole file is verified.
"""

import struct
import warnings
from typing import NamedTuple

from cryptography import x509
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.serialization import Encoding

from grt_trust.attestation.appraisal import Claims, Occasion, appraise, party_of
from grt_trust.attestation.policy import Policy
from grt_trust.boot.certificates import UNUSABLE, Credential, Role, public_key
from grt_trust.errors import Malformed, Refused
from grt_trust.os.compression import deflate, inflate

_MAGIC_SIZE = 8
_HEADER = struct.Struct(f"<{_MAGIC_SIZE}sII")
_SIGNATURE_SIZE = 64
_MAX_CHAIN_SIZE = 16 << 10


class SignedFileKind(NamedTuple):
    """A kind of signed file. `version` is the one written and the latest read; `max_size` bounds the body."""

    magic: bytes
    version: int
    noun: str  # what error messages call it
    max_size: int
    signer: Role  # that the signing key's certificate must have

    @property
    def max_file_size(self) -> int:
        incompressible = self.max_size + self.max_size // 256 + 64  # zstd's worst case
        return _HEADER.size + _MAX_CHAIN_SIZE + incompressible + _SIGNATURE_SIZE


class VerifiedFile(NamedTuple):
    """A signed file's decompressed body, with what its certificates prove about the signer."""

    version: int
    body: bytes
    signer: Claims


def sign(kind: SignedFileKind, body: bytes, signer: Credential) -> bytes:
    """Returns the signed file. Raises ValueError rather than write one that could not be opened."""
    if len(kind.magic) != _MAGIC_SIZE:
        raise ValueError(f"the magic must have {_MAGIC_SIZE} bytes, but is {kind.magic!r}")
    if len(body) > kind.max_size:
        raise ValueError(f"the {kind.noun} has {len(body):,} bytes, above the limit of {kind.max_size:,}")
    encoded = (certificate.public_bytes(Encoding.DER) for certificate in signer.chain)
    chain = b"".join(len(der).to_bytes(2, "little") + der for der in encoded)
    signed = _HEADER.pack(kind.magic, kind.version, len(chain)) + chain + deflate(body)
    return signed + signer.key.sign(signed)


def open_signed(
    kind: SignedFileKind, data: bytes, policy: Policy, occasion: Occasion = Occasion.LIVE
) -> VerifiedFile:
    """Verifies a file of this kind, in its present version or an earlier one, and decompresses its body.

    Raises Refused if it was altered or the policy does not trust its signer, and Malformed if it is of
    another kind or from a later release.
    """
    # The library warns of some damage, such as a negative serial number. The signatures catch it all.
    with warnings.catch_warnings(action="ignore"):
        version, chain, packed = _verify_signature(
            kind, bytes(data)
        )  # a caller's buffer could change meanwhile
        try:
            signer = appraise(chain, kind.signer, policy, occasion)
        except Refused as error:
            party = party_of(kind.signer)
            raise Refused(
                f"the {kind.noun} is signed by a {party} that is not trusted here: {error}"
            ) from None
    try:
        return VerifiedFile(version, inflate(packed, kind.max_size), signer)
    except ValueError as error:
        raise Refused(f"the {kind.noun} is signed but unusable: {error}; get a new one") from error


def signer_chain(kind: SignedFileKind, data: bytes) -> list[x509.Certificate]:
    """Returns the certificates of the key that signed the file, without judging whether to trust them."""
    return _verify_signature(kind, data)[1]


def unverified_body(kind: SignedFileKind, data: bytes) -> bytes:
    """Returns the body of a file that something else has verified."""
    chain_size = _HEADER.unpack_from(data)[2]
    return inflate(data[_HEADER.size + chain_size : -_SIGNATURE_SIZE], kind.max_size)


def _verify_signature(kind: SignedFileKind, data: bytes) -> tuple[int, list[x509.Certificate], memoryview]:
    """Checks the signature by the file's own leaf. Returns the version, the chain and the compressed body."""
    if data[:_MAGIC_SIZE] != kind.magic:
        raise Malformed(f"this is not a grt {kind.noun}; check the file's name")
    if not _HEADER.size + _SIGNATURE_SIZE <= len(data) <= kind.max_file_size:
        raise _altered(kind, "its size is impossible")
    _, version, chain_size = _HEADER.unpack_from(data)
    if version > kind.version:
        raise Malformed(
            f"the {kind.noun} is from a later release (version {version}; this one reads up to "
            f"{kind.version}); upgrade grt"
        )
    signed, signature = memoryview(data)[:-_SIGNATURE_SIZE], data[-_SIGNATURE_SIZE:]
    body_start = _HEADER.size + chain_size
    if not 0 < chain_size <= _MAX_CHAIN_SIZE or body_start > len(signed):
        raise _altered(kind, "its signer's certificates are cut off")
    chain = []
    rest = data[_HEADER.size : body_start]
    try:
        while rest:
            end = 2 + int.from_bytes(rest[:2], "little")
            if end > len(rest):
                raise ValueError("the last certificate is cut off")
            chain.append(x509.load_der_x509_certificate(rest[2:end]))
            rest = rest[end:]
        public_key(chain[0]).verify(signature, signed)
    except InvalidSignature as error:
        raise _altered(kind, "its signature does not match") from error
    except UNUSABLE as error:
        raise _altered(kind, "its signer's certificates are unreadable") from error
    return version, chain, signed[body_start:]


def _altered(kind: SignedFileKind, evidence: str) -> Refused:
    return Refused(f"the {kind.noun} was altered or cut short: {evidence}; get a fresh copy, or a new one")
