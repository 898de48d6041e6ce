"""What the host does while a TEE trains: it hands over what is asked for, and stores what comes back."""

import contextlib
import hashlib
import io
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import BinaryIO, NamedTuple

from client_tee.protocol.commands import Step, Stepped
from grt.errors import InputError, TrustError, as_user_errors
from grt.files import Draft, StrPath, draft_file, reading, reserve, trim, writing
from grt.sealed import disk_space
from grt.sealed.data_file import SealedData
from grt.sealed.manifests import of_training
from grt.sealed.model_file import SealedModel
from grt.tee.client import Tee
from grt.tee.keepalive import AttachedTee
from grt_trust.jobs.checkpoints import HEADING_SIZE, Resumption, claimed_header
from grt_trust.jobs.manifest import Agreement
from grt_trust.jobs.sealed_streams import seems_whole
from grt_trust.jobs.training_manifest import TrainingManifest


class Progress(NamedTuple):
    step: int  # how many are done, those before a checkpoint included
    steps: int
    loss: float | None  # of that step, if the manifest shows it
    saved: bool  # whether it ended with a checkpoint


def resumption(manifest: Agreement, checkpoint: StrPath) -> Resumption:
    job = of_training(manifest)
    with reading(checkpoint, "checkpoint") as file, as_user_errors():
        heading = claimed_header(start := file.read(HEADING_SIZE), str(checkpoint))
        digest = hashlib.sha256(start)
        read_ahead = io.BytesIO(start[len(heading.encode()) :])  # an earlier version's heading is shorter

        def read(size: int) -> bytes:
            piece = read_ahead.read(size)
            digest.update(more := file.read(size - len(piece)))
            return piece + more

        if not seems_whole(read):  # the TEE would find that out only after all had approved
            raise TrustError(f"{checkpoint} was altered or cut short; get a fresh copy")
    if heading.manifest != job.digest():
        raise TrustError(f"{checkpoint} is a checkpoint of another manifest; give one of this job")
    if not 0 < heading.step < job.steps or heading.epoch != heading.step // job.epoch_steps:
        raise TrustError(f"{checkpoint} was altered: the job has no such step; get a fresh copy")
    return Resumption(digest.hexdigest(), heading.run, heading.step, heading.build)


def in_order(job: TrainingManifest, data: Sequence[SealedData]) -> list[SealedData]:
    given = {each.card: each for each in data}
    if strangers := [each for each in data if each.card not in job.data]:
        raise TrustError(f"{strangers[0].path} is not a data set that the manifest names; leave it out")
    if missing := [card.owner.name for card in job.data if card not in given]:
        raise InputError(f"the job needs the sealed data of {', '.join(missing)} too; give it with --data")
    return [given[card] for card in job.data]


class Checkpoints:
    """Stores a run's checkpoints in files whose space is reserved before they are needed.

    One that cannot be stored all the same is skipped, since stopping would cost the whole run its approvals.
    """

    def __init__(self, job: TrainingManifest, path: StrPath, first: int, warn: Callable[[str], None]) -> None:
        """Raises InputError if there is no room. `first` is the number of steps that are already done."""
        self.path, self._warn = path, warn
        self._size = disk_space.checkpoint_size(job)
        self._left = (job.steps - 1) // job.checkpoint_steps - first // job.checkpoint_steps
        self._drafts: list[tuple[Draft, contextlib.ExitStack]] = []
        self._begun = False
        self._failure: InputError | None = None  # of the checkpoint that has begun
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

    def end_step(self, step: int) -> bool:
        """Publishes the checkpoint that this step has written, if any, and returns whether it did."""
        if not self._begun:
            return False
        failure = self._failure or self._publish()
        self._begun, self._failure, self._left = False, None, self._left - 1
        if self._drafts:
            self._discard()
        if self._left > 0 and not self._drafts:
            with contextlib.suppress(InputError):  # `write` tries again, and its failure is reported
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


def carry(
    tee: Tee | AttachedTee,
    job: TrainingManifest,
    model: SealedModel,
    data: Sequence[SealedData],
    results: Mapping[str, BinaryIO],
    checkpoints: Checkpoints,
) -> Iterator[Progress]:
    steps = job.steps
    with contextlib.ExitStack() as files:
        files.callback(checkpoints.close)
        weights = files.enter_context(model.weights())
        readers = [files.enter_context(each.frames()) for each in data]
        old, size = None, 0
        while not (asked := tee.invoke(Step(size), Stepped)).finished:
            size = 0
            for number, position in asked.needs_examples:
                readers[number](position, tee.window[size : (size := size + data[number].frame_size)])
            if old and not asked.needs_checkpoint:
                old.close()  # an open file would keep its space after the next checkpoint has replaced it
            if asked.needs_weights:
                size = weights.readinto1(tee.window)
            elif asked.needs_checkpoint:
                old = old or files.enter_context(reading(checkpoints.path, "checkpoint"))
                size = old.readinto1(tee.window)
            elif asked.checkpoint:
                checkpoints.write(asked.checkpoint)
            elif asked.trained:
                yield Progress(asked.trained, steps, asked.loss, checkpoints.end_step(asked.trained))
            for party, ciphertext in asked.results.items():
                with writing(results[party]):
                    results[party].write(ciphertext)
    for file in results.values():
        trim(file)
