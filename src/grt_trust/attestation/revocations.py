"""Defines an authority's signed list of revocations, and keeps the newest of each authority in a home.

A list binds only the chains that end in its own authority. It is public and signed, so anyone may hand it on.
"""

import functools
from collections.abc import Iterable
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated

import msgspec
from cryptography import x509

from grt_trust import identity_store
from grt_trust.boot import identity_files
from grt_trust.boot.certificates import public_key, subject_id
from grt_trust.errors import Malformed, Refused
from grt_trust.jobs import documents
from grt_trust.jobs.documents import Hex20, Hex32, Signed

MAX_IDS = 20_000  # With both limits, a list fits in one message of a WebSocket.
MAX_MEASUREMENTS = 2_000

_END_OF_9999 = 253_402_300_799


class Revocations(Signed, frozen=True, tag="grt revocations"):
    """All that an authority has revoked. A list with a higher number replaces this one."""

    authority: Hex20
    number: Annotated[int, msgspec.Meta(ge=1, lt=1 << 53)]
    issued: Annotated[int, msgspec.Meta(ge=0, le=_END_OF_9999)]  # seconds since 1970, by its signer's clock
    ids: Annotated[tuple[Hex20, ...], msgspec.Meta(max_length=MAX_IDS)]
    measurements: Annotated[tuple[Hex32, ...], msgspec.Meta(max_length=MAX_MEASUREMENTS)]

    @property
    def date(self) -> str:
        return f"{datetime.fromtimestamp(self.issued, UTC):%Y-%m-%d %H:%M} UTC"

    def replaces(self, held: "Revocations | None") -> bool:
        """Returns whether this is newer than the same authority's list `held`. Raises Refused if older."""
        if held is None or self.number > held.number:
            return True
        if self == held:
            return False
        relation = "older than" if self.number < held.number else "not the same as"
        raise Refused(
            f"list {self.number} of the revocations by {self.authority} is {relation} list {held.number}, "
            "which is installed here and stays; get a newer one from `grt trust revocations`"
        )


def open_revocations(data: bytes, roots: Iterable[x509.Certificate]) -> Revocations:
    """Returns the list in `data`, if one of these authorities has signed it. Raises Malformed or Refused."""
    revocations, signer = _decode(data), None
    for root in roots:
        if subject_id(root) == revocations.authority:
            signer = public_key(root).public_bytes_raw().hex()
    if signer is None:
        raise Refused(
            f"the revocations come from the authority {revocations.authority}, which is not trusted here; "
            "if you trust it, first give its root certificate to `grt trust add`"
        )
    if not _is_signed_by(data, signer):
        raise Refused("the revocations were altered: their signature does not match; get a fresh copy")
    return revocations


def installed_revocations(folder: Path, root: x509.Certificate) -> Revocations | None:
    """Returns the home's list by this authority, if it has one. A damaged one raises Malformed."""
    name = identity_files.revocations(subject_id(root))
    if not (folder / name).exists():
        return None
    data = identity_files.read(folder, name, identity_files.MAX_REVOCATIONS_SIZE)
    try:
        return open_revocations(data, (root,))
    except (Malformed, Refused):
        raise Malformed(
            f"{folder / name} is damaged; delete it, and give its authority's newest list to `grt trust add`"
        ) from None


def store_revocations(folder: Path, revocations: Revocations, root: x509.Certificate) -> bool:
    """Keeps a list that `root` has signed, and returns whether it is new. The caller holds the home's lock.

    Raises Refused if the home has a newer one.
    """
    is_new = revocations.replaces(installed_revocations(folder, root))
    if is_new:
        identity_store.write(
            folder, identity_files.revocations(revocations.authority), revocations.canonical()
        )
    return is_new


# A server reads its policy for each connection, and a long list takes milliseconds to check.
@functools.lru_cache(maxsize=32)
def _decode(data: bytes) -> Revocations:
    return documents.decode(data, Revocations)


@functools.lru_cache(maxsize=32)
def _is_signed_by(data: bytes, key: str) -> bool:
    return _decode(data).is_signed_by(key)
