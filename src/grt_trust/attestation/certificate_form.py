"""Checks that a chain's certificates have the one encoding that grt issues, which docs/formats.md specifies.

X.509 allows so much that two parsers rarely accept the same files. With a single form, a verifier in a secure
world needs no general parser, and still agrees with this one on every chain.
"""

from datetime import datetime

from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding

from grt_trust.boot import dice, endorsement
from grt_trust.boot.certificates import Role, public_key, subject_id

_BOOLEAN, _INTEGER, _BITS, _OCTETS, _OID, _ENUMERATED, _UTF8, _PRINTABLE = 1, 2, 3, 4, 6, 10, 12, 19
_UTC_TIME, _GENERALIZED_TIME, _SEQUENCE, _SET, _IMPLICIT, _EXPLICIT = 23, 24, 0x30, 0x31, 0x80, 0xA0
_ED25519 = bytes.fromhex("300506032b6570")


def has_form(certificate: x509.Certificate, role: Role, issuer: x509.Certificate) -> bool:
    """Returns whether all but the dates and a last extension's value follow from the keys and the role."""
    identifier = subject_id(certificate)
    serial = int(identifier, 16)
    names = [(x509.NameOID.SERIAL_NUMBER, _der(_PRINTABLE, identifier.encode()))]
    if not role.is_ca:
        names.insert(0, (x509.NameOID.COMMON_NAME, _der(_UTF8, role.title.encode())))
    expected = _der(
        _SEQUENCE,
        _der(_EXPLICIT, _der(_INTEGER, bytes([x509.Version.v3.value]))),
        _der(_INTEGER, serial.to_bytes(serial.bit_length() // 8 + 1)),
        _ED25519,
        issuer.subject.public_bytes(),
        _der(_SEQUENCE, _time(certificate.not_valid_before_utc), _time(certificate.not_valid_after_utc)),
        _der(_SEQUENCE, *(_der(_SET, _der(_SEQUENCE, _oid(kind), text)) for kind, text in names)),
        _der(_SEQUENCE, _ED25519, _der(_BITS, b"\0", public_key(certificate).public_bytes_raw())),
        _der(_EXPLICIT + 3, _der(_SEQUENCE, *_extensions(certificate, role, issuer))),
    )
    signature = _der(_BITS, b"\0", certificate.signature)
    return certificate.public_bytes(Encoding.DER) == _der(_SEQUENCE, expected, _ED25519, signature)


def parse_layer(extension: bytes) -> dice.DiceInputs:
    """Decodes a layer's DICE extension, which must have just grt's fields. Raises ValueError."""
    inputs = dice.parse(extension)
    fields = {0: inputs.code, 2: inputs.config_hash, 3: inputs.config, 4: inputs.authority}
    expected = _der(
        _SEQUENCE,
        *(_der(_EXPLICIT + number, _der(_OCTETS, value)) for number, value in fields.items()),
        _der(_EXPLICIT + 6, _der(_ENUMERATED, bytes([inputs.mode]))),
    )
    if extension != expected:
        raise ValueError("it has other fields than grt's")
    return inputs


def _extensions(certificate: x509.Certificate, role: Role, issuer: x509.Certificate) -> list[bytes]:
    fixed: list[x509.ExtensionType] = [
        x509.AuthorityKeyIdentifier(bytes.fromhex(subject_id(issuer)), None, None),
        x509.SubjectKeyIdentifier(bytes.fromhex(subject_id(certificate))),
        x509.KeyUsage(not role.is_ca, False, False, False, False, role.is_ca, False, False, False),
        x509.BasicConstraints(role.is_ca, None),
    ]
    if role.usages:
        fixed.append(x509.ExtendedKeyUsage(role.usages))
    allowed = dice.OID if role is Role.LAYER else None if role.is_ca else endorsement.OID
    last = [extension.value for extension in certificate.extensions if extension.oid == allowed]
    encoded = []
    for value in (*fixed, *last):
        critical = (
            _der(_BOOLEAN, b"\xff") if isinstance(value, x509.KeyUsage | x509.BasicConstraints) else b""
        )
        encoded.append(_der(_SEQUENCE, _oid(value.oid), critical, _der(_OCTETS, value.public_bytes())))
    return encoded


def _der(tag: int, *parts: bytes) -> bytes:
    contents = b"".join(parts)
    if len(contents) < 0x80:
        return bytes([tag, len(contents)]) + contents
    size = len(contents).to_bytes((len(contents).bit_length() + 7) // 8)
    return bytes([tag, 0x80 + len(size)]) + size + contents


def _oid(oid: x509.ObjectIdentifier) -> bytes:
    first, second, *rest = map(int, oid.dotted_string.split("."))
    encoded = bytearray()
    for arc in (40 * first + second, *rest):
        encoded.extend(
            0x80 | (arc >> shift) & 0x7F for shift in range(7 * ((arc.bit_length() - 1) // 7), 0, -7)
        )
        encoded.append(arc & 0x7F)
    return _der(_OID, bytes(encoded))


def _time(moment: datetime) -> bytes:
    digits = moment.strftime("%Y%m%d%H%M%SZ").encode()
    return _der(_UTC_TIME, digits[2:]) if moment.year < 2050 else _der(_GENERALIZED_TIME, digits)
