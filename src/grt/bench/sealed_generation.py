"""Runs a language model in a sealed job between its owner and one user, for the benchmarks that generate."""

import contextlib
import io
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Self

from grt.bench.parties import approved, record_in_one_chain
from grt.sealed import SealedModel, new_manifest, prompt_records
from grt.sealed.local_parties import gather
from grt_models.onnx_writer import LazyModel

_MAX_REQUESTS = 10**6


class SealedGenerator:
    """A job that both parties have approved, with the seconds that each part of setting it up took."""

    def __init__(self, folder: Path, network: LazyModel) -> None:
        self.host, parties = gather(folder, ("owner", "user"))
        owner, self._user = parties
        self._request = folder / "request"

        started = time.perf_counter()
        owner.seal_model(network, folder / "model")
        self.seal_seconds = time.perf_counter() - started
        self._model = SealedModel(folder / "model")

        started = time.perf_counter()
        self.recording = record_in_one_chain(self.host, self._model.skeleton)
        self.record_seconds = time.perf_counter() - started
        self._manifest = new_manifest(
            self._model,
            self.recording,
            [self._user.public],
            max_requests=_MAX_REQUESTS,
            allow_unconfined=True,
            home=self.host,
        )

        started, self._stack = time.perf_counter(), contextlib.ExitStack()
        self.job = self._stack.enter_context(approved(self._manifest, self.recording, self.host, parties))
        self.approve_seconds = time.perf_counter() - started

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def generate(self, prompt: Sequence[int], new_tokens: int) -> Iterator[int]:
        """Seals a prompt, runs the job, and yields the answer's tokens as the user decrypts them."""
        user, manifest = self._user, self._manifest
        user.seal_inputs(manifest, prompt_records(manifest, prompt, new_tokens), self._request)
        steps = self.job.run(self._model, {user.name: io.BytesIO(self._request.read_bytes())})
        self._request.unlink()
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
