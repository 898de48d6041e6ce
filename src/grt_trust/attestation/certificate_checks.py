"""Checks one certificate's dates and role. A verifier needs these checks, and booting does not."""

from datetime import UTC, datetime

from cryptography import x509

from grt_trust.boot.certificates import UNUSABLE, Role


def is_current(certificate: x509.Certificate) -> bool:
    """Returns whether the present time is within the certificate's period of validity."""
    return certificate.not_valid_before_utc <= datetime.now(UTC) <= certificate.not_valid_after_utc


def timestamp(moment: datetime) -> str:
    """Returns a time in the form in which an update certificate states its expiry."""
    return f"{moment.astimezone(UTC):%Y-%m-%dT%H:%M:%SZ}"


def has_role(certificate: x509.Certificate, role: Role) -> bool:
    """Returns whether the certificate's constraints and key usages are those of `role`."""
    try:
        find = certificate.extensions.get_extension_for_class
        usage = find(x509.KeyUsage).value
        return (
            find(x509.BasicConstraints).value.ca == role.is_ca
            and (usage.key_cert_sign if role.is_ca else usage.digital_signature)
            and (not role.usages or tuple(find(x509.ExtendedKeyUsage).value) == role.usages)
        )
    except (x509.ExtensionNotFound, *UNUSABLE):
        return False
