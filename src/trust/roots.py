"""The authorities that a home trusts: its own, and those added to it."""

import codecs
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding

from trust import store
from trust.certificates import UNUSABLE, Role, has_role, is_current, is_issued_by, public_key, subject_id
from trust.errors import Malformed

Roots = tuple[x509.Certificate, ...]


def load_roots(folder: Path) -> Roots:
    """Every trusted root, the home's own first."""
    return tuple(_load(folder, name) for name in (store.OWN_ROOT, *store.added_roots(folder)))


def export_root(folder: Path) -> str:
    """The home's own root certificate, as PEM. It holds no secret."""
    store.check_version(folder)
    return _load(folder, store.OWN_ROOT).public_bytes(Encoding.PEM).decode()


def add_root(folder: Path, pem: bytes) -> str:
    """Trust a root for devices, recorders and recordings alike, and return its id."""
    store.check_version(folder)
    try:
        root = _parse(pem)
        if not is_current(root):
            raise ValueError("it has expired or is not valid yet")
    except ValueError as error:
        raise Malformed(
            f"not a usable root certificate: {error}; make one with `grt trust export`"
        ) from error
    identifier = subject_id(root)
    if root != _load(folder, store.OWN_ROOT):
        store.write(folder, f"{store.ADDED_ROOTS}/{identifier}.pem", root.public_bytes(Encoding.PEM))
    return identifier


def _load(folder: Path, name: str) -> x509.Certificate:
    try:
        return _parse(store.read(folder, name))
    except ValueError as error:
        raise store.damaged(folder, f"{name} is no root certificate ({error})") from error


def _parse(pem: bytes) -> x509.Certificate:
    # Windows PowerShell redirects text to UTF-16.
    is_wide = pem.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = pem.decode("utf-16" if is_wide else "utf-8-sig", errors="replace")
    try:
        root, *others = x509.load_pem_x509_certificates(text.encode())
        public_key(root)
    except UNUSABLE as error:
        raise ValueError("it holds no Ed25519 certificate in PEM form") from error
    if others:
        raise ValueError(f"it holds {len(others) + 1} certificates instead of one")
    if not has_role(root, Role.AUTHORITY):
        raise ValueError("it is not a CA certificate")
    if not is_issued_by(root, root):
        raise ValueError("it is not signed by its own key")
    return root
