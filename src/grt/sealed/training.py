"""What the host does while a TEE trains: it hands over what is asked for, and stores what comes back."""

import contextlib
import hashlib
from collections.abc import Iterator, Mapping, Sequence
from typing import BinaryIO, NamedTuple

from client_tee.commands import Step, Stepped
from grt.errors import InputError, TrustError, as_user_errors
from grt.files import StrPath, reading, whole_file
from grt.keeper import Borrowed
from grt.sealed.data_file import SealedData
from grt.sealed.manifests import of_training
from grt.sealed.model_file import SealedModel
from grt.tee import Tee
from trust.checkpoints import HEADING_SIZE, Resumption, claimed_heading
from trust.manifest import Agreement
from trust.streams import seems_whole
from trust.training import TrainingManifest


class Progress(NamedTuple):
    step: int  # how many are done, those before a checkpoint included
    steps: int
    loss: float | None  # of that step, if the manifest shows it
    saved: bool  # whether it ended with a checkpoint


def resumption(manifest: Agreement, checkpoint: StrPath) -> Resumption:
    job = of_training(manifest)
    with reading(checkpoint, "checkpoint") as file, as_user_errors():
        heading = claimed_heading(start := file.read(HEADING_SIZE), str(checkpoint))
        digest = hashlib.sha256(start)

        def read(size: int) -> bytes:
            digest.update(piece := file.read(size))
            return piece

        if not seems_whole(read):  # the TEE would find that out only after all had approved
            raise TrustError(f"{checkpoint} was altered or cut short; get a fresh copy")
    if heading.manifest != job.digest():
        raise TrustError(f"{checkpoint} is a checkpoint of another manifest; give one of this job")
    if not 0 < heading.step < job.steps or heading.epoch != heading.step // job.epoch_steps:
        raise TrustError(f"{checkpoint} was altered: the job has no such step; get a fresh copy")
    return Resumption(digest.hexdigest(), heading.run, heading.step)


def in_order(job: TrainingManifest, data: Sequence[SealedData]) -> list[SealedData]:
    given = {each.card: each for each in data}
    if strangers := [each for each in data if each.card not in job.data]:
        raise TrustError(f"{strangers[0].path} is not a data set that the manifest names; leave it out")
    if missing := [card.owner.name for card in job.data if card not in given]:
        raise InputError(f"the job needs the sealed data of {', '.join(missing)} too; give it with --data")
    return [given[card] for card in job.data]


def carry(
    tee: Tee | Borrowed,
    job: TrainingManifest,
    model: SealedModel,
    data: Sequence[SealedData],
    results: Mapping[str, BinaryIO],
    checkpoint: StrPath,
) -> Iterator[Progress]:
    steps, frame_size = job.steps, data[0].frame_size
    with contextlib.ExitStack() as files, contextlib.ExitStack() as saving:
        weights = files.enter_context(model.weights())
        readers = [files.enter_context(each.frames()) for each in data]
        old, new, size = None, None, 0
        while not (asked := tee.invoke(Step(size), Stepped)).finished:
            size = 0
            for number, position in asked.needs_examples:
                readers[number](position, tee.window[size : (size := size + frame_size)])
            if asked.needs_weights:
                size = weights.readinto1(tee.window)
            elif asked.needs_checkpoint:
                old = old or files.enter_context(reading(checkpoint, "checkpoint"))
                size = old.readinto1(tee.window)
            elif asked.checkpoint:
                new = new or saving.enter_context(whole_file(checkpoint))
                new.write(asked.checkpoint)
            elif asked.trained:
                saving.close()
                saved, new = new is not None, None
                yield Progress(asked.trained, steps, asked.loss, saved)
            for party, ciphertext in asked.results.items():
                results[party].write(ciphertext)
