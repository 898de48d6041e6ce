"""Does a Dask worker's work as the host of one device, whose home is the worker's own $GRT_HOME."""

import contextlib
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from client_tee.protocol import commands
from client_tee.protocol.example_layout import ExampleLayout
from client_tee.protocol.job_events import (
    SHARE_INDEX,
    CheckpointBytes,
    Completed,
    JobEvent,
    NeedsExamples,
    NeedsShare,
    OffersShares,
    ResultBytes,
    ShareBytes,
    StepTrained,
)
from grt.errors import Error, InputError, TeeDied, TrustError
from grt.home.folder import Home
from grt.recordings.provider import RecordingProvider
from grt.recordings.recording import Recording, RecordOptions
from grt.sealed.data_file import BatchReader, SealedData, reading_examples
from grt.sealed.manifests import parse_manifest, require_training
from grt.tee import keepalive
from grt.tee.client import Tee
from grt.tee.job_steps import advance

_PIECES_IN_A_READ = 16  # A piece of a checkpoint or of a result has up to 1 MiB.

_taken: "weakref.WeakValueDictionary[tuple[Home, str], SealedReplica]" = weakref.WeakValueDictionary()


def device_id() -> str:
    return Home.locate().device


def record(skeleton: bytes, options: RecordOptions, server: str | None, proxy: str | None) -> Recording:
    with RecordingProvider(Home.locate(), server, proxy=proxy) as provider:
        return provider.record(skeleton, options)


def take_over(manifest: bytes) -> "SealedReplica":
    key = _require_unused(manifest)
    _taken[key] = replica = SealedReplica(manifest)
    return replica


def _require_unused(manifest: bytes) -> tuple[Home, str]:
    """Refuses a TEE that is in use. Waiting would take the thread that runs the other command's tasks."""
    key = Home.locate(), parse_manifest(manifest).digest()
    if (other := _taken.get(key)) and other.is_attached:
        raise InputError("another command is using this job's TEE; wait for that, or interrupt it")
    return key


def attest(begin: commands.BeginJob, engine: str | None) -> bytes:
    """Leaves a TEE waiting for the job, and returns its attestation."""
    home, name = _require_unused(begin.manifest)
    with Tee(home, engine, detached=True) as tee:
        attestation = tee.invoke(begin, commands.Bytes).data
        keepalive.keep(home, name, tee)
    return attestation


class Events(NamedTuple):
    events: list[JobEvent]
    more: bool  # The TEE has more of a checkpoint or of the results to give, before it can go on.


class SealedReplica:
    """The TEE that waits on this device for the job. It ends with this object, unless it is given back."""

    def __init__(self, manifest: bytes) -> None:
        job = require_training(parse_manifest(manifest))
        self._frame_sizes = [ExampleLayout(card).frame_size for card in job.data]
        try:
            self._tee = keepalive.AttachedTee(Home.locate(), job.digest())
        except InputError as error:
            raise TeeDied(str(error)) from None
        self._cards, self._files = job.data, contextlib.ExitStack()
        self._read_examples: BatchReader | None = None
        self._end = weakref.finalize(self, self._tee.close)
        weakref.finalize(self, self._files.close)
        self._event: JobEvent = Completed()  # the last that the TEE has sent

    @property
    def is_attached(self) -> bool:
        return self._end.alive

    def close(self) -> None:
        self._end()

    def give_back(self) -> None:
        if self._end.detach():
            self._tee.give_back()

    def window_size(self) -> int:
        return len(self._tee.window)

    def require_room(self, size: int) -> None:
        self._tee.require_room(size)

    def approve(self, command: commands.Approve) -> None:
        self._tee.invoke(command, commands.Done)

    def refusal_of(self, command: commands.Approve) -> str:
        """Gives the TEE an approval, and returns why it does not trust that, if it does not."""
        try:
            self.approve(command)
        except TrustError as error:
            return str(error)
        return ""

    def open_data(self, paths: Sequence[Path]) -> bool:
        """Opens the job's sealed data sets, and returns whether this worker finds them at these paths."""
        with contextlib.suppress(Error):
            data = [SealedData(path) for path in paths if path.is_file()]
            if tuple(dataset.card for dataset in data) == self._cards:
                self._read_examples = self._files.enter_context(reading_examples(data))
        return self._read_examples is not None

    def pass_on(self, _index: int, piece: bytes) -> bytes:
        """Returns a piece as it is, so that the other workers get it from this one."""
        return piece

    def load(self, pieces: Sequence[bytes]) -> JobEvent:
        """Gives the TEE the next piece of the weights or of the checkpoint, and returns its next event."""
        (piece,) = pieces
        return self._advance(piece)

    def compute(self, index: int, examples: bytes) -> bytes:
        """Returns the sealed share with this index. Its sealed examples are given, or else in the files."""
        rest, pieces = memoryview(examples), []
        event = self._advance(SHARE_INDEX.pack(index))
        while isinstance(event, NeedsExamples):
            if self._read_examples and not examples:
                event = self._step(self._read_examples(event.examples, self._tee.window))
            else:
                size = sum(self._frame_sizes[dataset] for dataset, _ in event.examples)
                event, rest = self._advance(rest[:size]), rest[size:]
        while isinstance(event, ShareBytes):
            pieces.append(event.data)
            event = self._advance()
        return b"".join(pieces)

    def add(self, shares: Sequence[bytes]) -> Events:
        """Gives the TEE all of a round's sealed shares, and lets it end the round."""
        rests, size = [memoryview(share) for share in shares], len(self._tee.window)
        event = self._advance()
        while isinstance(event, NeedsShare):
            piece, rests[event.index] = rests[event.index][:size], rests[event.index][size:]
            event = self._advance(piece)
        events: list[JobEvent] = []
        if isinstance(event, StepTrained):
            events.append(event)
            self._advance()
        return Events(events, isinstance(self._event, CheckpointBytes | ResultBytes))

    def read(self) -> Events:
        """Returns the next pieces of the checkpoint or of the results, and the event that ends them."""
        events = []
        for _ in range(_PIECES_IN_A_READ):
            events.append(self._event)
            if isinstance(self._event, Completed) or isinstance(self._advance(), OffersShares):
                return Events(events, False)
        return Events(events, True)

    def skip(self) -> None:
        """Passes over a checkpoint that another device has given."""
        while self.read().more:
            pass

    def _advance(self, ciphertext: bytes | memoryview = b"") -> JobEvent:
        self._tee.window[: len(ciphertext)] = ciphertext
        return self._step(len(ciphertext))

    def _step(self, size: int) -> JobEvent:
        self._event = advance(self._tee, size).event
        return self._event
