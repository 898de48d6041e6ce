"""A host and some parties on one machine, each with a home."""

import contextlib
import hashlib
from collections.abc import Iterator, Sequence
from pathlib import Path

from grt.home.folder import Home
from grt.recordings.recording import Recording
from grt.sealed import Job, Party


def gather(folder: Path, names: Sequence[str]) -> tuple[Home, list[Party]]:
    """They all trust the host's authority, and know each other."""
    (host := Home(folder / "host")).ensure()
    parties = []
    for name in names:
        (home := Home(folder / name)).ensure(maker=host.folder, recorder=False)
        parties.append(Party.create(name, home))
    for party in parties:
        for other in parties:
            party.add(other.public)
    return host, parties


@contextlib.contextmanager
def approved(
    manifest: bytes,
    recording: Recording,
    host: Home,
    parties: Sequence[Party],
    checkpoint: Path | None = None,
) -> Iterator[Job]:
    challenges = [party.challenge(manifest) for party in parties]
    digest = hashlib.sha256(checkpoint.read_bytes()).hexdigest() if checkpoint else None
    with Job.attest(manifest, recording, challenges, home=host, checkpoint=checkpoint) as job:
        for party in parties:
            job.add(party.approve(manifest, job.attestation, recording, digest))
        yield job
