"""Gathers the shares of each round of training, in their order: by computing them, or from a cluster.

In a cluster the host chooses which TEE computes which share, and can have one computed again. That gives it
no power over the result, since each TEE then takes every share of the round in order, and a share opens only
as that very share of that very run.
"""

import itertools
import struct
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterable
from concurrent.futures import Executor, Future

import numpy as np

from client_tee.jobs.base import Events
from client_tee.jobs.resident_step import ResidentStep
from client_tee.jobs.sealed_examples import SealedExamples
from client_tee.protocol.job_events import SHARE_INDEX, JobEvent, NeedsShare, OffersShares, ShareBytes
from client_tee.protocol.tally import Tally
from client_tee.protocol.training_loop import Batch, Round, Vector
from grt_trust.boot.keys import derive_secret
from grt_trust.errors import Refused
from grt_trust.jobs.sealed_streams import FRAME_SIZE, Purpose, StreamReader, StreamWriter
from grt_trust.jobs.training_manifest import SCORE_NAMES

# The hash of the model that the sender loaded, the checksum of its weights now, and `met_bad_index`.
_CLOSING_MESSAGE = struct.Struct("<32sI?")

_Gathering = Generator[JobEvent, memoryview, bool]


class Shares(ABC):
    def __init__(self, step: ResidentStep, examples: SealedExamples, tally: Tally) -> None:
        self._step, self._examples, self._tally = step, examples, tally

    @abstractmethod
    def gather(self, each: Round) -> _Gathering:
        """Adds the round's shares to the total or to the scores. Returns whether any met a bad index."""

    def _add(self, each: Round, index: int, values: Vector, start: int = 0) -> None:
        if each.settings is None:
            self._tally.add_scores(each.epoch, values.reshape(-1, len(SCORE_NAMES)))
        else:
            self._step.add(index, values, start)


class OwnShares(Shares):
    """A lone TEE computes every share, and decrypts each batch while the GPU works on the one before."""

    def __init__(
        self,
        step: ResidentStep,
        examples: SealedExamples,
        tally: Tally,
        rounds: Iterable[Round],
        decryptor: Executor,
    ) -> None:
        super().__init__(step, examples, tally)
        self._batches_ahead = ((each.step, batch) for each in rounds for batch in each.batches)
        self._decryptor = decryptor
        self._next_batch: Future[bytes] | None = None

    def gather(self, each: Round) -> _Gathering:
        met_bad_index = False
        for index, batch in enumerate(each.batches):
            if not self._next_batch:
                yield from self._prefetch()
            assert self._next_batch
            self._step.put_batch(self._next_batch.result())
            yield from self._prefetch()
            share = self._step.compute(each, batch)
            self._add(each, index, share.vector)
            met_bad_index |= share.met_bad_index
        return met_bad_index

    def _prefetch(self) -> Events:
        for step, batch in itertools.islice(self._batches_ahead, 1):
            frames = yield from self._examples.fetch(batch)
            self._next_batch = self._decryptor.submit(self._examples.decrypt, step, batch, frames)


class ExchangedShares(Shares):
    """A TEE of a cluster computes the shares that the host asks for, and then takes them all, sealed."""

    def __init__(
        self, step: ResidentStep, examples: SealedExamples, tally: Tally, joint_key: bytes, model_hash: bytes
    ) -> None:
        super().__init__(step, examples, tally)
        self._joint_key, self._model_hash = joint_key, model_hash

    def gather(self, each: Round) -> _Gathering:
        checksum = self._step.weights_checksum()
        while choice := bytes((yield OffersShares(each.step))):
            if len(choice) != SHARE_INDEX.size or SHARE_INDEX.unpack(choice)[0] >= len(each.batches):
                raise Refused(f"step {each.step + 1} has no such share; attest again")
            yield from self._give(each, each.batches[SHARE_INDEX.unpack(choice)[0]], checksum)
        met_bad_index = False
        for index in range(len(each.batches)):
            met_bad_index |= yield from self._take(each, index, checksum)
        return met_bad_index

    def _give(self, each: Round, batch: Batch, checksum: int) -> Events:
        frames = yield from self._examples.fetch(batch)
        self._step.put_batch(self._examples.decrypt(each.step, batch, frames))
        share = self._step.compute(each, batch)
        writer = StreamWriter(self._key(batch), Purpose.SHARE)
        plaintext = share.vector.data.cast("B")
        for offset in range(0, len(plaintext), FRAME_SIZE):
            yield ShareBytes(writer.write(plaintext[offset : offset + FRAME_SIZE]))
        yield ShareBytes(writer.end(_CLOSING_MESSAGE.pack(self._model_hash, checksum, share.met_bad_index)))

    def _take(self, each: Round, index: int, checksum: int) -> _Gathering:
        noun = f"share {index + 1} of step {each.step + 1}"
        reader = StreamReader(self._key(each.batches[index]), Purpose.SHARE, noun)
        taken = 0
        while reader.closing_message is None:
            for piece in reader.frames((yield NeedsShare(index))):  # One frame holds all of a batch's scores.
                values = np.frombuffer(piece, "<f4")
                self._add(each, index, values, taken)
                taken += len(values)
        *senders_weights, met_bad_index = _CLOSING_MESSAGE.unpack(reader.closing_message)
        if senders_weights != [self._model_hash, checksum]:
            raise Refused(
                f"the device that computed {noun} has other weights than this one; "
                "give all the same sealed model, and use devices that round alike"
            )
        return bool(met_bad_index)

    def _key(self, batch: Batch) -> bytes:
        """The joint key belongs to the run, and a batch's number to one share of one step."""
        return derive_secret(self._joint_key, batch.number.to_bytes(16, "little"), b"grt share")
