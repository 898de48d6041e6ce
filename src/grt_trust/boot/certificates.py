"""Issues X.509 certificates with Ed25519 keys, each for one role in this hierarchy.

    authority ─┬─ recorder ── boot layer ── GPU stack ── keys for TLS and for signing recordings
               └─ device ──── boot layer ── TEE ──────── keys for TLS and for signing reports

The extended key usages of a device's or a recorder's certificate bind all that is issued beneath it, so
neither can act as the other.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from enum import Enum

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat
from cryptography.x509.oid import ExtendedKeyUsageOID as Usage
from cryptography.x509.oid import NameOID

from grt_trust.boot.keys import key_id

# What the library raises on a certificate that it cannot use. It parses lazily, so any access may.
UNUSABLE = (
    ValueError,
    TypeError,
    KeyError,
    UnsupportedAlgorithm,
    x509.InvalidVersion,
    x509.DuplicateExtension,
    x509.UnsupportedGeneralNameType,
)

# The Open Profile for DICE fixes both dates, since a device may have no clock.
# The end is RFC 5280's value for a certificate that never expires.
_NOT_BEFORE = datetime(2018, 3, 22, 23, 59, 59, tzinfo=UTC)
NEVER = datetime(9999, 12, 31, 23, 59, 59, tzinfo=UTC)
_DOCUMENT_SIGNING = x509.ObjectIdentifier("1.3.6.1.5.5.7.3.36")


class Role(Enum):
    """What a certificate is for: its common name, whether it is a CA, and its extended key usages."""

    AUTHORITY = "grt authority", True, ()
    DEVELOPMENT_AUTHORITY = "grt development authority", True, ()
    RECORDER = "grt recorder", True, (Usage.SERVER_AUTH, Usage.CODE_SIGNING)
    DEVICE = "grt device", True, (Usage.CLIENT_AUTH, _DOCUMENT_SIGNING)
    LAYER = "grt layer", True, ()
    RECORDER_TLS = "grt recorder channel", False, (Usage.SERVER_AUTH,)
    RECORDER_SIGNING = "grt recording signer", False, (Usage.CODE_SIGNING,)
    DEVICE_TLS = "grt device channel", False, (Usage.CLIENT_AUTH,)
    DEVICE_REPORTS = "grt report signer", False, (_DOCUMENT_SIGNING,)
    PARTY_TLS = "grt party channel", False, (Usage.SERVER_AUTH,)  # self-signed, for one connection

    def __init__(self, title: str, is_ca: bool, usages: tuple[x509.ObjectIdentifier, ...]) -> None:
        self.title = title
        self.is_ca = is_ca
        self.usages = usages


@dataclass(frozen=True)
class Credential:
    """A private key with its chain: its own certificate, then its issuers' up to just below the root."""

    key: Ed25519PrivateKey
    chain: tuple[x509.Certificate, ...]

    @property
    def certificate(self) -> x509.Certificate:
        return self.chain[0]

    @property
    def key_pem(self) -> bytes:
        return self.key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())

    @property
    def certificate_pem(self) -> bytes:
        return self.certificate.public_bytes(Encoding.PEM)


def issue(
    role: Role,
    key: Ed25519PrivateKey,
    issuer: Credential | None,
    extensions: Sequence[x509.Extension[x509.UnrecognizedExtension]] = (),
) -> Credential:
    """Certifies `key` for `role`. With no issuer, the certificate is self-signed."""
    certificate = certify(role, key.public_key(), issuer or key, extensions)
    issuers = issuer.chain if issuer else ()
    below_root = [each for each in issuers if each.subject != each.issuer]
    return Credential(key, (certificate, *below_root))


def subject_name(role: Role, key: Ed25519PublicKey) -> x509.Name:
    name = x509.Name([x509.NameAttribute(NameOID.SERIAL_NUMBER, key_id(key))])
    if role in (Role.DEVICE, Role.RECORDER, Role.LAYER):  # DICE names these by their ids alone.
        return name
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, role.title), *name])


def certify(
    role: Role,
    key: Ed25519PublicKey,
    issuer: Credential | Ed25519PrivateKey,
    extensions: Sequence[x509.Extension[x509.UnrecognizedExtension]] = (),
    expires: datetime = NEVER,
) -> x509.Certificate:
    """Returns a certificate for a public key. For a self-signed one, `issuer` is its private key."""
    identifier, subject = key_id(key), subject_name(role, key)
    signing_key = issuer.key if isinstance(issuer, Credential) else issuer
    issuer_id = bytes.fromhex(key_id(signing_key.public_key()))
    usage = x509.KeyUsage(
        digital_signature=not role.is_ca,
        key_cert_sign=role.is_ca,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        crl_sign=False,
        encipher_only=False,
        decipher_only=False,
    )
    builder = (
        x509.CertificateBuilder()
        .subject_name(subject)
        .issuer_name(issuer.certificate.subject if isinstance(issuer, Credential) else subject)
        .public_key(key)
        .serial_number(int(identifier, 16))
        .not_valid_before(_NOT_BEFORE)
        .not_valid_after(expires)
        .add_extension(x509.AuthorityKeyIdentifier(issuer_id, None, None), critical=False)
        .add_extension(x509.SubjectKeyIdentifier(bytes.fromhex(identifier)), critical=False)
        .add_extension(usage, critical=True)
        .add_extension(x509.BasicConstraints(ca=role.is_ca, path_length=None), critical=True)
    )
    if role.usages:
        builder = builder.add_extension(x509.ExtendedKeyUsage(role.usages), critical=False)
    for extension in extensions:
        builder = builder.add_extension(extension.value, extension.critical)
    return builder.sign(signing_key, None)


def public_key(certificate: x509.Certificate) -> Ed25519PublicKey:
    """Returns the certified key. Raises ValueError if it is not an Ed25519 key."""
    key = certificate.public_key()
    if not isinstance(key, Ed25519PublicKey):
        raise ValueError("its key is not an Ed25519 key")
    return key


def subject_id(certificate: x509.Certificate) -> str:
    """Returns the id of the certified key. It is computed, since an issuer can write any name it likes."""
    return key_id(public_key(certificate))


def is_issued_by(certificate: x509.Certificate, issuer: x509.Certificate) -> bool:
    """Returns whether the names and the signature match. Roles and dates are checked separately."""
    try:
        certificate.verify_directly_issued_by(issuer)
    except (InvalidSignature, *UNUSABLE):
        return False
    return True
