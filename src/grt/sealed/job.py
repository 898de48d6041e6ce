"""The host's part in a sealed job. It only carries ciphertext."""

import contextlib
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from io import BufferedIOBase
from typing import BinaryIO, Self

import msgspec

from client_tee.protocol import commands
from client_tee.protocol.commands import Bytes, Done, Step, Stepped
from grt.errors import InputError, TrustError, as_user_errors
from grt.files import StrPath, check_writable, reserve
from grt.home.folder import Home
from grt.recordings.recording import Recording
from grt.sealed import disk_space, training_host
from grt.sealed.data_file import SealedData
from grt.sealed.manifests import of_inference, of_training, parse_manifest
from grt.sealed.model_file import SealedModel
from grt.sealed.training_host import Progress, resumption
from grt.tee.client import Tee
from grt.tee.keepalive import AttachedTee
from grt_trust.jobs import documents
from grt_trust.jobs.approval import Challenge


class RequestRefused(TrustError):
    """The request is a repeat, is out of order, or has parts of several. The job waits for another."""


class Job:
    """A TEE that has attested a manifest. Approvals answer its `attestation`, and serve no other TEE."""

    def __init__(self, manifest: bytes, tee: Tee | AttachedTee, attestation: bytes = b"") -> None:
        self.attestation = attestation
        self.tee = tee
        self._manifest = parse_manifest(manifest)
        self._half_way = False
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
        """With a `checkpoint`, the TEE will resume training from that one, and do nothing else."""
        job, nonces = parse_manifest(manifest), {}
        resumes = msgspec.json.encode(resumption(job, checkpoint)) if checkpoint else None
        with as_user_errors():
            for challenge in (documents.decode(each, Challenge) for each in challenges):
                if challenge.manifest != job.digest():
                    raise InputError(
                        f"{challenge.party}'s challenge is for another manifest; ask for a new one"
                    )
                nonces[challenge.party] = challenge.nonce
        if odd := sorted(job.parties.keys() ^ nonces.keys()):
            raise InputError(
                f"each party's challenge is needed, and no other; check that of {', '.join(odd)}"
            )
        with contextlib.ExitStack() as on_failure:
            tee = on_failure.enter_context(Tee(home or Home.locate(), engine, detached))
            attestation = tee.invoke(commands.BeginJob(manifest, recording.data, nonces, resumes), Bytes).data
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
        """A refusal leaves the job as it was."""
        self.tee.invoke(commands.Approve(approval), Done)

    def run(self, model: SealedModel, requests: Mapping[str, BufferedIOBase]) -> Iterator[dict[str, bytes]]:
        """Serves one request, given by the owner of each part. Yields more of each receiver's results.

        The first call loads the weights. After `RequestRefused` the job takes another request. If the TEE
        finds a stream altered, the job is over.
        """
        if odd := sorted(set(of_inference(self._manifest).owners.values()) ^ requests.keys()):
            raise InputError(
                f"each input owner's request is needed, and no other; check that of {', '.join(odd)}"
            )
        self._require_ready(model, None)
        return self._steps(model, requests)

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
        """Yields after each step, and at last writes the trained model to each receiver's file.

        Each new checkpoint replaces the file `checkpoint`, whole. With `resume`, that is read first.
        Space for the results and the checkpoints is reserved now; if there is none, the job stays as it was.
        If a checkpoint cannot be stored later on, `warn` is told why, and training goes on without it.
        """
        job = of_training(self._manifest)
        sets = training_host.in_order(job, data)
        if odd := sorted(set(job.receivers) ^ results.keys()):
            raise InputError(f"each receiver needs a file, and no other does; check {', '.join(odd)}")
        if not resume and os.path.isfile(checkpoint):  # noqa: PTH113  (it never raises)
            raise InputError(f"{checkpoint} exists; resume from it, remove it, or name another checkpoint")
        if (largest := max(each.frame_size for each in sets)) > len(self.tee.window):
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
        self._half_way = True
        return training_host.carry(self.tee, job, model, sets, results, self._checkpoints)

    def _require_ready(self, model: SealedModel, checkpoint: str | None) -> None:
        if model.card != self._manifest.model:
            raise InputError("the sealed model is not the one that the manifest names; give that one")
        if self._half_way:
            raise InputError("this TEE has trained, or was left half way through a request; attest again")
        self.tee.invoke(commands.Approve(None, checkpoint), Done)

    def _steps(
        self, model: SealedModel, requests: Mapping[str, BufferedIOBase]
    ) -> Iterator[dict[str, bytes]]:
        tee, size = self.tee, 0
        with model.weights() as weights:
            while not (stepped := tee.invoke(Step(size), Stepped)).finished:
                self._half_way = not stepped.refusal
                if stepped.refusal:
                    raise RequestRefused(stepped.refusal)
                source = weights if stepped.needs_weights else requests.get(stepped.needs)
                size = source.readinto1(tee.window) if source else 0
                if stepped.results or not source:
                    yield stepped.results
        self._half_way = False
        yield stepped.results
