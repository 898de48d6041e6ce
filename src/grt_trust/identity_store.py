"""Where a home keeps its identities, and how they get there. It loads no cryptography.

The version file arrives last, so whoever sees it sees a whole identity, with no need for a lock.
"""

import contextlib
import fcntl
import os
import re
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path

from grt_trust.boot.identity_files import FUSED_SECRET, RECORDER_SECRET, damaged, read
from grt_trust.errors import Malformed

VERSION = 1

VERSION_FILE = "version"
ADDED_ROOTS = "roots"
POLICY = "policy.toml"
AUTHORITY_KEY = "authority/root.key"
PARTY_SECRET = "party/secret"
FUSED_SKU = "hardware/sku"

MAX_POLICY_SIZE = 4 << 20

_SECRETS = {AUTHORITY_KEY, RECORDER_SECRET, FUSED_SECRET, PARTY_SECRET}
_LOCK = ".lock"
_DRAFT = ".identity-draft"
_FINISHED = ".identity-finished"


def is_provisioned(folder: Path) -> bool:
    return os.path.lexists(folder / VERSION_FILE)


def has_recorder(folder: Path) -> bool:
    return os.path.lexists((folder / RECORDER_SECRET).parent)


def check_version(folder: Path) -> None:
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


def read_sku(folder: Path) -> str:
    match = re.fullmatch(rb"([\w.-]{1,64})\s*", read(folder, FUSED_SKU))
    if not match:
        raise damaged(folder, f"{FUSED_SKU} names no GPU")
    return match[1].decode()


def update_certificate(measurement: str) -> str:
    return f"updates/{measurement}.json"


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    with (folder / _LOCK).open("ab") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def write(folder: Path, name: str, data: bytes) -> None:
    """Put one file in place, whole and on disk. A secret is its owner's alone from the first byte."""
    path = folder / name
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{os.urandom(8).hex()}.tmp")
    descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600 if name in _SECRETS else 0o644)
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(descriptor)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def install(folder: Path, files: Mapping[str, bytes]) -> bool:
    """Make `files` the folder's identity unless it has one, and say whether it had none.

    The folder may hold other things or be a mount point, so it cannot be renamed into place. The
    identity is finished in a subfolder and moved up; if a process dies on the way, the next goes on.
    """
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    with locked(folder):
        if is_provisioned(folder):
            return False
        finished = folder / _FINISHED
        if not (finished / VERSION_FILE).exists():
            _draft(folder, files).replace(finished)
        for entry in sorted(finished.iterdir(), key=lambda entry: entry.name == VERSION_FILE):
            entry.rename(folder / entry.name)
        finished.rmdir()
        return True


def _draft(folder: Path, files: Mapping[str, bytes]) -> Path:
    for entry in sorted({Path(name).parts[0] for name in files}):
        if os.path.lexists(folder / entry):
            raise damaged(folder, f"it has {entry} but no version file")
    draft = folder / _DRAFT
    shutil.rmtree(draft, ignore_errors=True)  # it may hold the key of an authority that is not to be
    draft.mkdir(mode=0o700)
    for name, data in files.items():
        write(draft, name, data)
    write(draft, VERSION_FILE, b"grt home %d\n" % VERSION)
    return draft
