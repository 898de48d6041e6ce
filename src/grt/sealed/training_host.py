"""The host's work while a TEE trains.

It supplies the sealed weights, examples and checkpoint that the TEE asks for, and stores the encrypted
checkpoints and trained models that come back.
"""

import contextlib
import hashlib
import io
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import BinaryIO, NamedTuple

from client_tee.protocol.job_events import (
    CheckpointBytes,
    Completed,
    NeedsCheckpoint,
    NeedsExamples,
    NeedsWeights,
    ResultBytes,
    StartsOver,
    StepTrained,
)
from grt.errors import InputError, TrustError, as_user_errors
from grt.files import Draft, StrPath, draft_file, reading, reserve, trim, writing
from grt.sealed import disk_space
from grt.sealed.data_file import SealedData, reading_examples
from grt.sealed.manifests import require_training
from grt.sealed.model_file import SealedModel
from grt.tee.connection import TeeConnection
from grt.tee.job_steps import advance
from grt_trust.jobs.checkpoints import HEADER_SIZE, Resumption, claimed_header
from grt_trust.jobs.manifest import BaseManifest
from grt_trust.jobs.sealed_streams import looks_complete
from grt_trust.jobs.training_manifest import TrainingManifest


class Progress(NamedTuple):
    """How far training has come, after one step."""

    step: int  # The number of steps that are done, including any before the checkpoint that was resumed.
    steps: int  # The number of steps in the whole job.
    loss: float | None  # This step's loss, if the manifest lets the host see it.
    saved: bool  # Whether this step ended with a checkpoint.


def resumption(manifest: BaseManifest, checkpoint: StrPath) -> Resumption:
    """Checks a checkpoint as far as can be done without its key, and describes it for the parties."""
    job = require_training(manifest)
    with reading(checkpoint, "checkpoint") as file, as_user_errors():
        header = claimed_header(start := file.read(HEADER_SIZE), str(checkpoint))
        digest = hashlib.sha256(start)
        read_ahead = io.BytesIO(start[len(header.encode()) :])  # Version 1 has a shorter header.

        def read(size: int) -> bytes:
            piece = read_ahead.read(size)
            digest.update(more := file.read(size - len(piece)))
            return piece + more

        if not looks_complete(read):  # The TEE would find that out only after all had approved.
            raise TrustError(f"{checkpoint} was altered or cut short; get a fresh copy")
    if header.manifest != job.digest():
        raise TrustError(f"{checkpoint} is a checkpoint of another manifest; give one of this job")
    if not 0 < header.step < job.steps or header.epoch != header.step // job.epoch_steps:
        raise TrustError(f"{checkpoint} was altered: the job has no such step; get a fresh copy")
    return Resumption(digest.hexdigest(), header.run, header.step, header.build)


def in_manifest_order(job: TrainingManifest, data: Sequence[SealedData]) -> list[SealedData]:
    """Sorts the data sets as the manifest lists them, and refuses any that is missing or not listed."""
    given = {dataset.card: dataset for dataset in data}
    if unlisted := [dataset for dataset in data if dataset.card not in job.data]:
        raise TrustError(f"{unlisted[0].path} is not a data set that the manifest names; leave it out")
    if missing := [card.owner.name for card in job.data if card not in given]:
        raise InputError(f"the job needs the sealed data of {', '.join(missing)} too; give it with --data")
    return [given[card] for card in job.data]


class Checkpoints:
    """Stores a run's checkpoints in files whose space is reserved before they are needed.

    If one still cannot be stored, it is skipped, since stopping would cost the whole run its approvals.
    """

    def __init__(self, job: TrainingManifest, path: StrPath, first: int, warn: Callable[[str], None]) -> None:
        """Reserves the space, or raises InputError. `first` is the number of steps that are already done."""
        self.path = path
        self._warn = warn
        self._size = disk_space.checkpoint_size(job)
        self._left = (job.steps - 1) // job.checkpoint_steps - first // job.checkpoint_steps
        self._drafts: list[tuple[Draft, contextlib.ExitStack]] = []
        self._begun = False
        self._failure: InputError | None = None  # Why the checkpoint that has begun cannot be stored.
        try:
            # The last checkpoint stays until the next is whole. A resumed run has the first of the two.
            for _ in range(min(self._left, 1 if first else 2)):
                self._reserve()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        while self._drafts:
            self._discard()

    def write(self, piece: bytes) -> None:
        self._begun = True
        if self._failure:
            return
        try:
            if not self._drafts:
                self._reserve()
            with writing(file := self._drafts[0][0].file):
                file.write(piece)
        except InputError as error:
            self._failure = error

    def start_over(self) -> bool:
        """Forgets the pieces of the checkpoint that has begun, and returns whether one had."""
        if self._begun and self._drafts and not self._failure:
            try:
                _rewind(self._drafts[0][0].file, 0)
            except InputError as error:
                self._failure = error
        return self._begun

    def end_step(self, step: int) -> bool:
        """Publishes the checkpoint that this step has written, if any, and returns whether it did."""
        if not self._begun:
            return False
        failure = self._failure or self._publish()
        self._begun = False
        self._failure = None
        self._left -= 1
        if self._drafts:
            self._discard()
        if self._left > 0 and not self._drafts:
            with contextlib.suppress(InputError):  # `write` tries again, and reports its failure.
                self._reserve()
        if failure:
            self._warn(f"training goes on without the checkpoint of step {step:,}: {failure}")
        return not failure

    def _publish(self) -> InputError | None:
        draft, _ = self._drafts[0]
        try:
            trim(draft.file)
            with writing(draft.file):
                draft.publish()
        except InputError as error:
            return error
        return None

    def _reserve(self) -> None:
        with contextlib.ExitStack() as stack:
            draft = stack.enter_context(draft_file(self.path))
            reserve(draft.file, self._size)
            self._drafts.append((draft, stack.pop_all()))

    def _discard(self) -> None:
        _, stack = self._drafts.pop(0)
        stack.close()


def feed_training(
    tee: TeeConnection,
    job: TrainingManifest,
    model: SealedModel,
    data: Sequence[SealedData],
    results: Mapping[str, BinaryIO],
    checkpoints: Checkpoints,
) -> Iterator[Progress]:
    """Serves the TEE's events until the training is complete, and yields after each step."""
    steps = job.steps
    with contextlib.ExitStack() as files:
        files.callback(checkpoints.close)
        weights = files.enter_context(model.weights())
        read_examples = files.enter_context(reading_examples(data))
        written = dict.fromkeys(results, 0)
        resumed_file = None
        size = 0
        while not isinstance(event := advance(tee, size).event, Completed):
            size = 0
            if resumed_file and not isinstance(event, NeedsCheckpoint):
                resumed_file.close()  # While open, it would keep its space after being replaced.
            match event:
                case NeedsExamples(examples):
                    size = read_examples(examples, tee.window)
                case NeedsWeights():
                    size = weights.readinto1(tee.window)
                case NeedsCheckpoint():
                    resumed_file = resumed_file or files.enter_context(
                        reading(checkpoints.path, "checkpoint")
                    )
                    size = resumed_file.readinto1(tee.window)
                case CheckpointBytes(piece):
                    checkpoints.write(piece)
                case StepTrained(steps_done, loss):
                    yield Progress(steps_done, steps, loss, checkpoints.end_step(steps_done))
                case ResultBytes(by_receiver):
                    for party, ciphertext in by_receiver.items():
                        with writing(results[party]):
                            results[party].write(ciphertext)
                        written[party] += len(ciphertext)
                case StartsOver() if not checkpoints.start_over():
                    for party in filter(written.get, results):
                        _rewind(results[party], -written[party], os.SEEK_CUR)
                        written[party] = 0
    for file in results.values():
        trim(file)


def _rewind(file: BinaryIO, offset: int, whence: int = os.SEEK_SET) -> None:
    """What is written next is as long as what it replaces would have been, so nothing of that is left."""
    with writing(file, "go back, after the loss of a device, in"):
        file.seek(offset, whence)
