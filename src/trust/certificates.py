"""X.509 certificates over Ed25519: issuing one for a role, and checking one outside TLS.

    authority ─┬─ recorder's TLS key
               ├─ recorder's signing key
               └─ device ── device's TLS key

Each certificate below the authority has one extended key usage, which also binds all that it issues.
So no key can act in another's role, although a device may certify keys of its own.
"""

from dataclasses import dataclass
from datetime import UTC, datetime
from enum import Enum

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from trust.keys import key_id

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

# A device with no battery for its clock starts in 1970. The end is RFC 5280's "never".
_NOT_BEFORE = datetime(1970, 1, 1, tzinfo=UTC)
_NOT_AFTER = datetime(9999, 12, 31, 23, 59, 59, tzinfo=UTC)


class Role(Enum):
    AUTHORITY = "grt development authority", True, None
    RECORDER_TLS = "grt recorder", False, ExtendedKeyUsageOID.SERVER_AUTH
    RECORDER_SIGNING = "grt recording signer", False, ExtendedKeyUsageOID.CODE_SIGNING
    DEVICE = "grt device", True, ExtendedKeyUsageOID.CLIENT_AUTH
    DEVICE_TLS = "grt device channel", False, ExtendedKeyUsageOID.CLIENT_AUTH

    def __init__(self, title: str, certifies: bool, usage: x509.ObjectIdentifier | None) -> None:
        self.title = title
        self.certifies = certifies
        self.usage = usage


@dataclass(frozen=True)
class Credential:
    """A private key and its certificate."""

    key: Ed25519PrivateKey
    certificate: x509.Certificate

    @property
    def key_pem(self) -> bytes:
        return self.key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())

    @property
    def certificate_pem(self) -> bytes:
        return self.certificate.public_bytes(Encoding.PEM)


def issue(role: Role, key: Ed25519PrivateKey, issuer: Credential | None) -> Credential:
    """Certify `key` for `role`. With no issuer, the key certifies itself."""
    identifier = key_id(key.public_key())
    subject = x509.Name([x509.NameAttribute(NameOID.SERIAL_NUMBER, identifier)])
    if role is not Role.DEVICE:  # DICE names a device by its id alone.
        subject = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, role.title), *subject])
    signing_key = issuer.key if issuer else key
    issuer_id = bytes.fromhex(key_id(signing_key.public_key()))
    usage = x509.KeyUsage(
        digital_signature=not role.certifies,
        key_cert_sign=role.certifies,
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
        .issuer_name(issuer.certificate.subject if issuer else subject)
        .public_key(key.public_key())
        .serial_number(int(identifier, 16))
        .not_valid_before(_NOT_BEFORE)
        .not_valid_after(_NOT_AFTER)
        .add_extension(x509.AuthorityKeyIdentifier(issuer_id, None, None), critical=False)
        .add_extension(x509.SubjectKeyIdentifier(bytes.fromhex(identifier)), critical=False)
        .add_extension(usage, critical=True)
        .add_extension(x509.BasicConstraints(ca=role.certifies, path_length=None), critical=True)
    )
    if role.usage:
        builder = builder.add_extension(x509.ExtendedKeyUsage([role.usage]), critical=False)
    return Credential(key, builder.sign(signing_key, None))


def public_key(certificate: x509.Certificate) -> Ed25519PublicKey:
    key = certificate.public_key()
    if not isinstance(key, Ed25519PublicKey):
        raise ValueError("its key is not an Ed25519 key")
    return key


def subject_id(certificate: x509.Certificate) -> str:
    """The id of the certified key: computed, since a name is whatever its issuer chose to write."""
    return key_id(public_key(certificate))


def is_issued_by(certificate: x509.Certificate, issuer: x509.Certificate) -> bool:
    """Names and signature only. Roles and dates are checked apart."""
    try:
        certificate.verify_directly_issued_by(issuer)
    except (InvalidSignature, *UNUSABLE):
        return False
    return True


def is_current(certificate: x509.Certificate) -> bool:
    return certificate.not_valid_before_utc <= datetime.now(UTC) <= certificate.not_valid_after_utc


def has_role(certificate: x509.Certificate, role: Role) -> bool:
    try:
        find = certificate.extensions.get_extension_for_class
        usage = find(x509.KeyUsage).value
        return (
            find(x509.BasicConstraints).value.ca == role.certifies
            and (usage.key_cert_sign if role.certifies else usage.digital_signature)
            and (role.usage is None or list(find(x509.ExtendedKeyUsage).value) == [role.usage])
        )
    except (x509.ExtensionNotFound, *UNUSABLE):
        return False
