"""Notices a home's new lists of revocations, in microseconds and without loading cryptography.

It checks no list. A list that a read-only home could not store is remembered here, for this process.
"""

import contextlib
from pathlib import Path

from grt.home.folder import Home
from grt_trust.boot import identity_files
from grt_trust.errors import Malformed

Stamp = tuple[int, int, int]

_FOLDER = Path(identity_files.revocations("")).parent

_unstored: dict[tuple[Home, str], tuple[int, bytes]] = {}  # each authority's number and list


def keep_in_memory(home: Home, authority: str, number: int, data: bytes) -> None:
    _unstored[home, authority] = max((number, data), _unstored.get((home, authority), (0, b"")))


def in_memory(home: Home) -> list[bytes]:
    return [data for (owner, _), (_, data) in _unstored.copy().items() if owner == home]


def stamp_of(path: Path) -> Stamp:
    """Returns what changes when a file is edited, replaced or removed."""
    try:
        status = path.stat()
    except OSError:
        return 0, 0, 0
    return status.st_ino, status.st_ctime_ns, status.st_size


def stamps(home: Home) -> dict[str, Stamp]:
    """Returns the stamp of each stored list, by its file's name in the home."""
    try:
        paths = list((home.folder / _FOLDER).iterdir())
    except OSError:
        return {}
    return {f"{_FOLDER}/{path.name}": stamp_of(path) for path in paths if path.suffix == ".json"}


class RevocationChanges:
    """Follows the lists of a home, for a TEE that is about to read those that are stored now."""

    def __init__(self, home: Home) -> None:
        self._home = home
        self._stamps = stamps(home)
        self._unstored: list[bytes] = []

    def take(self) -> list[bytes]:
        """Returns the lists that have come since the last call."""
        stored, unstored = stamps(self._home), in_memory(self._home)
        lists = [data for data in unstored if data not in self._unstored]
        for name, stamp in stored.items():
            if stamp != self._stamps.get(name):
                with contextlib.suppress(Malformed):  # The TEE keeps the list that it has.
                    lists.append(
                        identity_files.read(self._home.folder, name, identity_files.MAX_REVOCATIONS_SIZE)
                    )
        self._stamps, self._unstored = stored, unstored
        return lists
