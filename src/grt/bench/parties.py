"""Sets up sealed jobs on one machine, for the benchmarks and tests of sealed inference and training.

In real use the host, which runs the TEE, and the parties, who own the model and the data, are on different
machines. Here each only has a home folder of its own, and one process acts for them all.
"""

import contextlib
import hashlib
from collections.abc import Iterator, Sequence
from pathlib import Path

from grt.cluster import Cluster
from grt.home.folder import Home
from grt.recordings.provider import RecordingProvider
from grt.recordings.recording import Recording, RecordOptions
from grt.sealed import Job, Party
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
    job: Job
    if isinstance(host, Cluster):
        job = host.attest(manifest, recording, challenges, checkpoint=checkpoint)
    else:
        job = Job.attest(manifest, listed(recording)[0], challenges, home=host, checkpoint=checkpoint)
    with job:
        for party in parties:
            job.add(party.approve(manifest, job.attestation, recording, digest))
        yield job


def record_in_one_chain(home: Home, skeleton: bytes) -> Recording:
    """Records a sealed model's skeleton on this home's device, with all its jobs in one submission."""
    with RecordingProvider(home) as provider:
        return provider.record(skeleton, RecordOptions(chain=0))
