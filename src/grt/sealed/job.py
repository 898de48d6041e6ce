"""Defines `Job`, the host's side of a sealed job.

The host starts a TEE, passes on the parties' approvals, and then moves ciphertext between files and the TEE
as the TEE asks for it. It never holds a key or any plaintext.
"""

import contextlib
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from io import BufferedIOBase
from typing import BinaryIO, Self

import msgspec

from client_tee.protocol import commands
from client_tee.protocol.commands import Bytes, Done
from client_tee.protocol.job_events import Completed, NeedsInputs, NeedsWeights, RequestRejected, ResultBytes
from grt.errors import InputError, TrustError, as_user_errors
from grt.files import StrPath, check_writable, reserve
from grt.home.folder import Home
from grt.recordings.recording import Recording
from grt.sealed import disk_space, training_host
from grt.sealed.data_file import SealedData
from grt.sealed.manifests import parse_manifest, require_inference, require_training
from grt.sealed.model_file import SealedModel
from grt.sealed.training_host import Progress, resumption
from grt.tee.client import Tee
from grt.tee.connection import TeeConnection
from grt.tee.job_steps import advance, put_weights
from grt_trust.jobs import documents
from grt_trust.jobs.approval import Challenge


class RequestRefused(TrustError):
    """The request is a repeat, is out of order, or has parts of several. The job waits for another."""


class Job:
    """A TEE that has attested a manifest. Approvals answer its `attestation`, and serve no other TEE."""

    def __init__(self, manifest: bytes, tee: TeeConnection, attestation: bytes = b"") -> None:
        self.attestation = attestation
        self.tee = tee
        self.kernel_seconds = 0.0  # that the GPU has computed for in the requests so far
        self._manifest = parse_manifest(manifest)
        self._used_or_interrupted = False
        self._has_weights = False
        self._checkpoints: training_host.Checkpoints | None = None

    @classmethod
    def attest(
        cls,
        manifest: bytes,
        recording: Recording,
        challenges: Iterable[bytes],
        *,
        engine: str | None = None,
        home: Home | None = None,
        detached: bool = False,
        checkpoint: StrPath | None = None,
    ) -> Self:
        """Starts a TEE, and has it attest the manifest in answer to every party's challenge.

        With a `checkpoint`, the TEE will resume training from that one, and do nothing else. A `detached` TEE
        may outlive this process.
        """
        begin = opening_command(manifest, recording, challenges, checkpoint)
        with contextlib.ExitStack() as on_failure:
            tee = on_failure.enter_context(Tee(home or Home.locate(), engine, detached))
            attestation = tee.invoke(begin, Bytes).data
            on_failure.pop_all()
        return cls(manifest, tee, attestation)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Ends the TEE, and with it the keys."""
        self.tee.close()
        if self._checkpoints:
            self._checkpoints.close()

    def add(self, approval: bytes) -> None:
        """Gives the TEE one party's approval. If the TEE refuses it, the job stays as it was."""
        self.tee.invoke(commands.Approve(approval), Done)

    def run(self, model: SealedModel, requests: Mapping[str, BufferedIOBase]) -> Iterator[dict[str, bytes]]:
        """Serves one request, and yields the next bytes of each receiver's sealed results as they come.

        `requests` has the sealed inputs of each party that owns any. The first call loads the
        weights. After `RequestRefused` the job takes another request. If the TEE finds a stream altered,
        the job is over.
        """
        if mismatched := sorted(set(require_inference(self._manifest).owners.values()) ^ requests.keys()):
            raise InputError(
                f"each input owner's request is needed, and no other; check that of {', '.join(mismatched)}"
            )
        self._require_ready(model, None)
        return self._serve_request(model, requests)

    def train(
        self,
        model: SealedModel,
        data: Sequence[SealedData],
        results: Mapping[str, BinaryIO],
        checkpoint: StrPath,
        resume: bool = False,
        *,
        warn: Callable[[str], None] = warnings.warn,
    ) -> Iterator[Progress]:
        """Trains, yielding after each step, and at the end writes the trained model to each receiver's file.

        Each new checkpoint replaces the file `checkpoint`, whole. With `resume`, that is read first.
        Space for the results and the checkpoints is reserved now; if there is none, the job stays as it was.
        If a checkpoint cannot be stored later on, `warn` is told why, and training goes on without it.
        """
        job = require_training(self._manifest)
        datasets = training_host.in_manifest_order(job, data)
        if mismatched := sorted(set(job.receivers) ^ results.keys()):
            raise InputError(f"each receiver needs a file, and no other does; check {', '.join(mismatched)}")
        if not resume and os.path.isfile(checkpoint):  # noqa: PTH113  (it never raises)
            raise InputError(f"{checkpoint} exists; resume from it, remove it, or name another checkpoint")
        if (largest := max(dataset.frame_size for dataset in datasets)) > len(self.tee.window):
            raise InputError(
                f"an example of {largest:,} bytes does not fit the TEE's window, which `ulimit -f` limited "
                f"to {len(self.tee.window):,}; raise that limit, and attest again"
            )
        check_writable(checkpoint)
        resumes = resumption(job, checkpoint) if resume else None
        self._require_ready(model, resumes.checkpoint if resumes else None)
        for file in results.values():
            reserve(file, disk_space.trained_size(job, model))
        self._checkpoints = training_host.Checkpoints(job, checkpoint, resumes.step if resumes else 0, warn)
        self._used_or_interrupted = True
        return training_host.feed_training(self.tee, job, model, datasets, results, self._checkpoints)

    def _require_ready(self, model: SealedModel, checkpoint: str | None) -> None:
        if model.card != self._manifest.model:
            raise InputError("the sealed model is not the one that the manifest names; give that one")
        if self._used_or_interrupted:
            raise InputError("this TEE has trained, or was left half way through a request; attest again")
        if not self._has_weights:
            self.tee.require_room(model.stream_size())
        self.tee.invoke(commands.Approve(None, checkpoint), Done)

    def _serve_request(
        self, model: SealedModel, requests: Mapping[str, BufferedIOBase]
    ) -> Iterator[dict[str, bytes]]:
        size = 0
        with model.weights() as weights:
            while True:
                stepped = advance(self.tee, size)
                event, self.kernel_seconds = stepped.event, stepped.kernel_seconds
                size = 0
                self._used_or_interrupted = not isinstance(event, Completed | RequestRejected)
                match event:
                    case NeedsWeights():
                        self._has_weights = True
                        size = put_weights(self.tee, weights)
                    case NeedsInputs(party):
                        size = requests[party].readinto1(self.tee.window)
                    case ResultBytes(by_receiver):
                        yield by_receiver
                    case RequestRejected(reason):
                        raise RequestRefused(reason)
                    case Completed(by_receiver):
                        break
        yield by_receiver


def opening_command(
    manifest: bytes, recording: Recording, challenges: Iterable[bytes], checkpoint: StrPath | None
) -> commands.BeginJob:
    """Checks the parties' challenges and any checkpoint, and returns the command that has a TEE attest."""
    job = parse_manifest(manifest)
    nonces = {}
    resumes = msgspec.json.encode(resumption(job, checkpoint)) if checkpoint else None
    with as_user_errors():
        for challenge in (documents.decode(data, Challenge) for data in challenges):
            if challenge.manifest != job.digest():
                raise InputError(f"{challenge.party}'s challenge is for another manifest; ask for a new one")
            nonces[challenge.party] = challenge.nonce
    if mismatched := sorted(job.parties.keys() ^ nonces.keys()):
        raise InputError(
            f"each party's challenge is needed, and no other; check that of {', '.join(mismatched)}"
        )
    return commands.BeginJob(manifest, recording.data, nonces, resumes)
