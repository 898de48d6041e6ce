"""Names the files of a home's identity, and writes them atomically.

A home is the $GRT_HOME folder, and its identity is its secrets, certificates and policy. The files that
booting reads are named in `grt_trust.boot.identity_files`. Provisioning writes the version file last, so a
process that sees it sees a complete identity, and needs no lock. This module loads no cryptography.
"""

import contextlib
import fcntl
import os
import re
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path

from grt_trust.boot.identity_files import ENDORSED_ONLY, FUSED_SECRET, RECORDER_SECRET, damaged, read
from grt_trust.errors import Malformed

VERSION = 2  # Only a home that boots nothing but endorsed code has it, so that release 0.1 refuses that home.

VERSION_FILE = "version"
ADDED_ROOTS = "roots"
POLICY = "policy.toml"
AUTHORITY_KEY = "authority/root.key"
PARTY_SECRET = "party/secret"
FUSED_SKU = "hardware/sku"
AWAITING_CERTIFICATE = "awaiting-certificate"  # marks a home whose first request has no answer yet

MAX_POLICY_SIZE = 4 << 20

_SECRETS = {AUTHORITY_KEY, RECORDER_SECRET, FUSED_SECRET, PARTY_SECRET}
_LOCK = ".lock"
_DRAFT = ".identity-draft"
_FINISHED = ".identity-finished"


def is_provisioned(folder: Path) -> bool:
    return os.path.lexists(folder / VERSION_FILE)


def has_recorder(folder: Path) -> bool:
    return os.path.lexists((folder / RECORDER_SECRET).parent)


def awaits_certificate(folder: Path) -> bool:
    return os.path.lexists(folder / AWAITING_CERTIFICATE)


def blow_endorsed_only_fuse(folder: Path) -> None:
    """Makes the device refuse, for good, to boot code that is not endorsed."""
    write(folder, VERSION_FILE, b"grt home %d\n" % VERSION)
    write(folder, ENDORSED_ONLY, b"")


def check_version(folder: Path, may_await_certificate: bool = False) -> None:
    """Checks that the folder holds an identity in a format that this release reads. Raises Malformed."""
    if not is_provisioned(folder):
        raise Malformed(f"{folder} holds no identity; run `grt init`")
    match = re.fullmatch(rb"grt home ([1-9][0-9]{0,8})\s*", read(folder, VERSION_FILE))
    if not match:
        raise damaged(folder, "its version file is not one of grt's")
    if (version := int(match[1])) > VERSION:
        raise Malformed(
            f"{folder} was made by a later release (version {version}; this one reads up to {VERSION}); "
            "upgrade grt, or set GRT_HOME to a new folder"
        )
    if awaits_certificate(folder) and not may_await_certificate:
        raise Malformed(
            f"{folder} has no certificate yet; give its request to `grt trust certify` on the authority's "
            "machine, and the answer to `grt trust add` here"
        )


def read_sku(folder: Path) -> str:
    """Returns the name of the device's GPU model."""
    match = re.fullmatch(rb"([\w.-]{1,64})\s*", read(folder, FUSED_SKU))
    if not match:
        raise damaged(folder, f"{FUSED_SKU} names no GPU")
    return match[1].decode()


def update_certificate(measurement: str) -> str:
    """Returns the name of the file in which a home keeps the endorsement of this measurement."""
    return f"updates/{measurement}.json"


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Holds the home's exclusive lock, which keeps processes from changing it at the same time."""
    with (folder / _LOCK).open("ab") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def write(folder: Path, name: str, data: bytes) -> None:
    """Writes one file atomically, and syncs it. A secret is readable only by its owner from the start."""
    path = folder / name
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{os.urandom(8).hex()}.tmp")
    permissions = 0o600 if name in _SECRETS else 0o644
    descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, permissions)
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(descriptor)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def install(folder: Path, files: Mapping[str, bytes]) -> bool:
    """Makes `files` the folder's identity unless it has one, and returns whether it had none.

    The folder may hold other things or be a mount point, so it cannot be renamed into place. The identity is
    completed in a subfolder and then moved up. If a process dies on the way, the next one finishes the move.
    """
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    with locked(folder):
        if is_provisioned(folder):
            return False
        finished = folder / _FINISHED
        if not (finished / VERSION_FILE).exists():
            _write_draft(folder, files).replace(finished)
        for entry in sorted(finished.iterdir(), key=lambda entry: entry.name == VERSION_FILE):
            entry.rename(folder / entry.name)
        finished.rmdir()
        return True


def _write_draft(folder: Path, files: Mapping[str, bytes]) -> Path:
    """Writes the whole identity into a subfolder, which it returns."""
    for entry in sorted({Path(name).parts[0] for name in files}):
        if os.path.lexists(folder / entry):
            raise damaged(folder, f"it has {entry} but no version file")
    draft = folder / _DRAFT
    shutil.rmtree(draft, ignore_errors=True)  # an abandoned draft may hold an authority's private key
    draft.mkdir(mode=0o700)
    for name, data in files.items():
        write(draft, name, data)
    write(draft, VERSION_FILE, b"grt home 1\n")
    return draft
