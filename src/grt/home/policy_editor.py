"""Changes a home's `policy.toml` for `grt trust add` and `grt trust revoke`.

People edit the file too, so its comments and layout are kept. Every change raises its revision.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import tomlkit
from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding

from grt.errors import InputError, TrustError
from grt.files import whole_file
from grt.home.folder import Home
from grt_trust import identity_store
from grt_trust.attestation.certificate_checks import is_current
from grt_trust.attestation.policy import ID, MEASUREMENT, load_policy, parse_policy, remember_revision
from grt_trust.attestation.roots import own_root, parse_root
from grt_trust.boot import identity_files
from grt_trust.boot.certificates import subject_id
from grt_trust.os.text import decode_text

SECTIONS = ("devices", "recorders")


def add_root(home: Home, pem: bytes, sections: Sequence[str] = SECTIONS) -> x509.Certificate:
    """Trusts the authority whose root is `pem` in these sections of the policy, and in no other.

    Returns the root certificate.
    """
    try:
        root = parse_root(pem)
        if not is_current(root):
            raise ValueError("it has expired or is not valid yet")
    except ValueError as error:
        raise InputError(
            f"not a usable root certificate: {error}; make one with `grt trust export`"
        ) from None
    identifier = subject_id(root)
    with _editing(home) as document:
        if identifier in load_policy(home.folder).denied_ids:
            path = home.folder / identity_store.POLICY
            raise TrustError(f"the authority {identifier} is denied in {path}; remove it there first")
        name = identity_files.OWN_ROOT
        if root != own_root(home.folder):
            name = f"{identity_store.ADDED_ROOTS}/{identifier}.pem"
            identity_store.write(home.folder, name, root.public_bytes(Encoding.PEM))
        elif len(sections) < len(SECTIONS):
            raise InputError("that is this home's own root; add the other machine's, or edit the policy")
        for section in sections:
            _append_once(document[section]["roots"], name)
        other_sections = [section for section in SECTIONS if section not in sections]
        _remove_root(home, document, identifier, other_sections)
    return root


def revoke(home: Home, identifier: str, is_key: bool = False) -> str:
    """Stops trusting an id or a measurement.

    An added authority is removed from the trusted roots, and anything else is put on a deny list. With
    `is_key` the id is denied as a key in either case. Returns what `identifier` was taken for: "measurement",
    "authority", "key" or "id".
    """
    identifier = identifier.strip().lower()
    if not re.fullmatch(f"{ID}|{MEASUREMENT}", identifier):
        raise InputError(
            f"{identifier[:80]!a} is neither an id (40 hex digits), a measurement (64) nor a file; "
            "`grt trust list`, `grt inspect` and `grt attest` show them"
        )
    with _editing(home) as document:
        if re.fullmatch(MEASUREMENT, identifier):
            _append_once(document["denied"]["measurements"], identifier)
            return "measurement"
        was_added = (home.folder / identity_store.ADDED_ROOTS / f"{identifier}.pem").exists()
        listed = _remove_root(home, document, identifier, SECTIONS) or was_added
        if is_key or not listed:
            _append_once(document["denied"]["keys" if is_key else "devices"], identifier)
        if listed:
            return "authority"
        return "key" if is_key else "id"


def _remove_root(home: Home, document: Any, identifier: str, sections: Sequence[str]) -> bool:
    """Removes a root from these sections, under whatever names it has. Returns whether it was listed."""
    listed = [
        (roots, name)
        for roots in (document[section]["roots"] for section in sections)
        for name in roots
        if subject_id(parse_root(identity_files.read(home.folder, name))) == identifier
    ]
    for roots, name in listed:
        roots.remove(name)
    return bool(listed)


def _append_once(array: Any, value: str) -> None:
    if value not in array:
        array.append(value)
        array.multiline(len(array) > 1)


@contextmanager
def _editing(home: Home) -> Iterator[Any]:
    """Yields the policy as a TOML document under the home's lock, then validates and stores any change."""
    home.ensure()
    with home.reporting(), identity_store.locked(home.folder):
        revision = load_policy(home.folder).revision
        before = decode_text(
            identity_files.read(home.folder, identity_store.POLICY, identity_store.MAX_POLICY_SIZE)
        )
        document = tomlkit.parse(before)
        yield document
        if document.as_string() == before:
            return
        document["revision"] = revision + 1
        after = document.as_string().encode()
        if len(after) > identity_store.MAX_POLICY_SIZE:
            raise InputError(
                f"the policy would pass its limit of {identity_store.MAX_POLICY_SIZE:,} bytes; shorten it"
            )
        parse_policy(home.folder, after)
        with whole_file(home.folder / identity_store.POLICY) as file:
            file.write(after)
        remember_revision(home.folder, revision + 1)
