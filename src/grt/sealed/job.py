"""The host's part in a sealed job. It only carries ciphertext."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from io import BufferedIOBase
from typing import Self

from client_tee import commands
from client_tee.commands import Bytes, Done, Step, Stepped
from grt.errors import InputError, as_user_errors
from grt.home import Home
from grt.keeper import Borrowed
from grt.recording import Recording
from grt.sealed.manifests import parsed
from grt.sealed.model_file import SealedModel
from grt.tee import Tee
from trust import documents
from trust.approval import Challenge


class Job:
    """A TEE that has attested a manifest. Approvals answer its `attestation`, and serve no other TEE."""

    def __init__(self, manifest: bytes, tee: Tee | Borrowed, attestation: bytes = b"") -> None:
        self.attestation = attestation
        self.tee = tee
        self._manifest = parsed(manifest)
        self._half_way = False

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
    ) -> Self:
        job, nonces = parsed(manifest), {}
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
            attestation = tee.invoke(commands.BeginJob(manifest, recording.data, nonces), Bytes).data
            on_failure.pop_all()
        return cls(manifest, tee, attestation)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Ends the TEE, and with it the keys."""
        self.tee.close()

    def add(self, approval: bytes) -> None:
        self.tee.invoke(commands.Approve(approval), Done)

    def run(self, model: SealedModel, requests: Mapping[str, BufferedIOBase]) -> Iterator[dict[str, bytes]]:
        """Serves one request, given by the owner of each part. Yields more of each receiver's results.

        The first call loads the weights. If the TEE refuses a stream, the job is over.
        """
        if model.card != self._manifest.model:
            raise InputError("the sealed model is not the one that the manifest names; give that one")
        if odd := sorted(set(self._manifest.owners.values()) ^ requests.keys()):
            raise InputError(
                f"each input owner's request is needed, and no other; check that of {', '.join(odd)}"
            )
        if self._half_way:
            raise InputError("the last request was left half way; attest again")
        self.tee.invoke(commands.Approve(None), Done)
        return self._steps(model, requests)

    def _steps(
        self, model: SealedModel, requests: Mapping[str, BufferedIOBase]
    ) -> Iterator[dict[str, bytes]]:
        tee, size = self.tee, 0
        with model.weights() as weights:
            while not (stepped := tee.invoke(Step(size), Stepped)).finished:
                self._half_way = True
                source = weights if stepped.needs_weights else requests.get(stepped.needs)
                size = source.readinto1(tee.window) if source else 0
                if stepped.results or not source:
                    yield stepped.results
        self._half_way = False
        yield stepped.results
