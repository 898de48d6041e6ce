"""Reads root certificates: the self-signed certificates of authorities, in which every chain ends."""

from pathlib import Path

from cryptography import x509

from grt_trust import identity_store
from grt_trust.attestation.certificate_checks import has_role
from grt_trust.boot import identity_files
from grt_trust.boot.certificates import UNUSABLE, Role, is_issued_by, public_key
from grt_trust.os.text import decode_text

Roots = tuple[x509.Certificate, ...]


def own_root(folder: Path) -> x509.Certificate:
    """Returns the root of the authority that certified the home's device and recorder."""
    identity_store.check_version(folder)
    try:
        return parse_root(identity_files.read(folder, identity_files.OWN_ROOT))
    except ValueError as error:
        raise identity_files.damaged(
            folder, f"{identity_files.OWN_ROOT} is not a root certificate ({error})"
        ) from error


def parse_root(pem: bytes) -> x509.Certificate:
    """Decodes exactly one root from PEM, however an editor has saved it. Raises ValueError."""
    try:
        root, *others = x509.load_pem_x509_certificates(decode_text(pem).encode())
        public_key(root)
    except UNUSABLE as error:
        raise ValueError("it holds no Ed25519 certificate in PEM form") from error
    if others:
        raise ValueError(f"it holds {len(others) + 1} certificates instead of one")
    if not is_issued_by(root, root):
        raise ValueError("it is not signed by its own key")
    if not has_role(root, Role.AUTHORITY):
        raise ValueError("it is not a CA certificate")
    return root


def is_development(root: x509.Certificate) -> bool:
    """Returns whether this is a development authority, which endorses any code that is installed beside it.

    The name that says so is signed, so removing it gives a certificate that nobody has trusted.
    """
    names = root.subject.get_attributes_for_oid(x509.NameOID.COMMON_NAME)
    return any(name.value == Role.DEVELOPMENT_AUTHORITY.title for name in names)
