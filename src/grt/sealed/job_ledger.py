"""Keeps, in a party's home, what it must remember about each manifest between commands."""

import contextlib
from collections.abc import Iterator

import msgspec

from grt.home.folder import Home
from grt_trust import identity_store
from grt_trust.boot import identity_files
from grt_trust.jobs import documents
from grt_trust.jobs.documents import VERSION, Document
from grt_trust.jobs.manifest import BaseManifest


class JobNotes(Document, frozen=True, tag="grt job notes"):
    requests: int = 0  # the highest number that the party has given a request
    nonce: str = ""  # of its latest challenge
    asked: float = 0  # when it made that challenge, as a Unix time


class JobLedger:
    """The file that holds a party's notes on one manifest."""

    def __init__(self, home: Home, job: BaseManifest) -> None:
        self._home = home
        self._name = f"party/jobs/{job.digest()}.json"

    def read(self) -> JobNotes:
        with self._home.reporting():
            if not (self._home.folder / self._name).exists():
                return JobNotes(VERSION)
            return documents.decode(identity_files.read(self._home.folder, self._name), JobNotes)

    @contextlib.contextmanager
    def locked(self) -> Iterator[JobNotes]:
        """Yields the notes, which no other process changes until the block ends."""
        with self._home.reporting(), identity_store.locked(self._home.folder):
            yield self.read()

    def update(self, **fields: object) -> None:
        """Replaces some of the notes. Call it within `locked`."""
        notes = msgspec.structs.replace(self.read(), **fields)
        identity_store.write(self._home.folder, self._name, notes.encode())
