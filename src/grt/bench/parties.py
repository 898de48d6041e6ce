"""Sets up sealed jobs on one machine, for the benchmarks and tests of sealed inference and training.

In real use the host, which runs the TEE, and the parties, who own the model and the data, are on different
machines. Here each only has a home folder of its own, and one process acts for them all.
"""

import contextlib
import hashlib
import io
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from grt.cluster import Cluster
from grt.home.folder import Home
from grt.recordings.provider import RecordingProvider
from grt.recordings.recording import RecordOptions
from grt.sealed import Job, Party, SealedData, SealedModel, new_training_manifest, prompt_records
from grt.sealed.local_parties import gather
from grt.sealed.manifests import Recordings, listed
from grt.tensors.arrays import Array
from grt.training import Plan, TrainingStep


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
    job: Job
    if isinstance(host, Cluster):
        job = host.attest(manifest, recording, challenges, checkpoint=checkpoint)
    else:
        job = Job.attest(manifest, listed(recording)[0], challenges, home=host, checkpoint=checkpoint)
    with job:
        for party in parties:
            job.add(party.approve(manifest, job.attestation, recording, digest))
        yield job


@contextlib.contextmanager
def sealed_steps(
    folder: Path, step: TrainingStep, batch: Mapping[str, Array], plan: Plan
) -> Iterator[Iterator[float]]:
    """Starts a sealed job that learns one batch, and yields an iterator over the losses of its steps."""
    host, parties = gather(folder, ["owner", "author"])
    owner, author = parties
    owner.seal_step(step, folder / "model")
    author.seal_data(model := SealedModel(folder / "model"), [batch], folder / "data")
    data = [SealedData(folder / "data")]
    with RecordingProvider(host) as provider:
        recording = provider.record(model.skeleton, RecordOptions(chain=0))
    manifest = new_training_manifest(
        model,
        recording,
        data,
        plan,
        [author.name],
        checkpoint_steps=plan.epochs,
        show_loss=True,
        allow_unconfined=True,
        home=host,
    )
    with approved(manifest, recording, host, parties) as job:
        steps = job.train(model, data, {author.name: io.BytesIO()}, folder / "checkpoint")
        yield (progress.loss or 0.0 for progress in steps)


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
