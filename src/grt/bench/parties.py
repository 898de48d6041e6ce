"""Sets up sealed jobs on one machine, for the benchmarks and tests of sealed inference and training.

In real use the host, which runs the TEE, and the parties, who own the model and the data, are on different
machines. Here each only has a home folder of its own, and one process acts for them all.
"""

import contextlib
import hashlib
import io
from collections.abc import Iterator, Sequence
from pathlib import Path

from grt.cluster import Cluster
from grt.home.folder import Home
from grt.sealed import Job, Party, SealedModel, prompt_records
from grt.sealed.manifests import Recordings, listed


@contextlib.contextmanager
def approved(
    manifest: bytes,
    recording: Recordings,
    host: Home | Cluster,
    parties: Sequence[Party],
    checkpoint: Path | None = None,
) -> Iterator[Job]:
    """Starts a sealed job on the host or the cluster, has every party approve it, and yields it."""
    challenges = [party.challenge(manifest) for party in parties]
    digest = hashlib.sha256(checkpoint.read_bytes()).hexdigest() if checkpoint else None
    if isinstance(host, Cluster):
        job = host.attest(manifest, recording, challenges, checkpoint=checkpoint)
    else:
        job = Job.attest(manifest, listed(recording)[0], challenges, home=host, checkpoint=checkpoint)
    with job:
        for party in parties:
            job.add(party.approve(manifest, job.attestation, recording, digest))
        yield job


def ask(
    job: Job,
    model: SealedModel,
    manifest: bytes,
    user: Party,
    prompt: Sequence[int],
    new_tokens: int,
    file: Path,
) -> Iterator[int]:
    """Seals a prompt in `file`, runs the job, and yields the answer's tokens as the user decrypts them."""
    user.seal_inputs(manifest, prompt_records(manifest, prompt, new_tokens), file)
    steps = job.run(model, {user.name: io.BytesIO(file.read_bytes())})
    file.unlink()
    pieces = (step.get(user.name) for step in steps)
    stream = io.BufferedReader(_GeneratorReader(piece for piece in pieces if piece))
    for record in user.open(manifest, stream):
        yield int(record["token"][0])


class _GeneratorReader(io.RawIOBase):
    """A readable stream of the pieces that a generator yields. Each must be non-empty and fit one read."""

    def __init__(self, pieces: Iterator[bytes]) -> None:
        self._pieces = pieces

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        piece = next(self._pieces, b"")
        buffer[: len(piece)] = piece
        return len(piece)
