"""Keeps the public keys of the other parties that a home's party trusts, one file for each."""

from pathlib import Path

from grt.errors import InputError
from grt_trust import identity_store
from grt_trust.boot import identity_files
from grt_trust.errors import Malformed
from grt_trust.jobs import documents
from grt_trust.jobs.manifest import PartyKey

_FOLDER = "party/known"


def names(home: Path, own_name: str) -> list[str]:
    """Returns the other parties' names. A copy of the home's own key may lie among theirs."""
    return [file.stem for file in sorted((home / _FOLDER).glob("*.json")) if file.stem != own_name]


def read(home: Path, name: str) -> PartyKey:
    stored = identity_files.read(home, _file(name))
    try:
        return documents.decode(stored, PartyKey)
    except Malformed as error:
        raise InputError(
            f"the key that is kept for {name}: {error}, or forget it with `grt party remove {name}`"
        ) from None


def store(home: Path, party: PartyKey) -> None:
    identity_store.write(home, _file(party.name), party.encode())


def forget(home: Path, name: str) -> None:
    (home / _file(name)).unlink()


def _file(name: str) -> str:
    return f"{_FOLDER}/{name}.json"
