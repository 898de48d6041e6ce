"""Defines `Trainer`, which trains on plain data, so that a plan can be tried before the parties are asked."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Self

import msgspec
import numpy as np
import onnx

from client_tee.protocol.tally import HeldOutScore, Tally
from client_tee.protocol.training_loop import Batch, TrainingLoop
from grt.errors import InputError, as_user_errors
from grt.home.folder import Home
from grt.recordings.provider import RecordingProvider
from grt.recordings.recording import Recording, RecordOptions
from grt.tensors.arrays import Array
from grt.training.datasets import Dataset, DataSource
from grt.training.hold_out import Share
from grt.training.loaded_step import LoadedStep
from grt.training.readers.examples import ExampleKind
from grt.training.step import TrainingStep
from grt_trust.jobs.documents import in_plain_words
from grt_trust.jobs.naming import require_same_naming
from grt_trust.jobs.training_manifest import Plan


class Trainer:
    """Trains a model in the TEE on data that this machine can read.

    If `data` has each party's data set in the manifest's order, the result is a sealed job's, bit for bit.
    A data set is one source, or a list of those that the party seals together. `hold_out` is the share of
    each that is not trained on, or a list with a share for each. Those examples, and the data sets in
    `held_out`, are scored before training and after each epoch.
    """

    def __init__(
        self,
        step: TrainingStep,
        data: Sequence[DataSource | list[DataSource]],
        plan: Plan,
        *,
        recording: Recording | None = None,
        server: str | None = None,
        engine: str | None = None,
        home: Home | None = None,
        held_out: Sequence[DataSource] = (),
        hold_out: Share | Sequence[Share] = 0,
    ) -> None:
        plan = checked(plan)
        self._step = step
        held = [hold_out] * len(data) if isinstance(hold_out, str | int | float) else hold_out
        if len(held) != len(data):
            raise InputError(f"`hold_out` has {len(held)} shares for {len(data)} data sets; give one each")
        kind = ExampleKind(step.fields, step.recipe.classes, step.recipe.loss, step.tokeniser)
        sets = [
            Dataset(sources if isinstance(sources, list) else [sources], kind, share)
            for sources, share in zip(data, held, strict=True)
        ]
        sizes = [*(each.count - each.held_out for each in sets), *(0 for _ in held_out)]
        sets += [Dataset([source], kind) for source in held_out]
        with as_user_errors():
            require_same_naming((f"data set {number}", each.naming) for number, each in enumerate(sets, 1))
        counts = [each.count for each in sets]
        if sum(sizes) < (batch := step.batch * plan.share_count):
            raise InputError(f"only {sum(sizes)} examples for a batch size of {batch}; lower `batch`")
        self._data = [each.load() for each in sets]
        self._loop = TrainingLoop(plan, sizes, step.batch, counts)
        self._tally = Tally(plan.epochs, sizes != counts)
        self.steps: int = self._loop.steps  # the number of steps in the whole plan
        self.done: int = 0  # the number of steps taken so far
        with contextlib.ExitStack() as on_failure:
            self._provider = on_failure.enter_context(
                RecordingProvider(home or Home.locate(), server, engine=engine)
            )
            recording = recording or self._provider.record(step.split.skeleton, RecordOptions(chain=0))
            self._loaded = LoadedStep(self._provider.tee, step, plan, recording)
            if self._loaded.is_fused:
                self._require_fusable(plan, sizes != counts)
            on_failure.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Ends the TEE, and any local recorder."""
        self._provider.close()

    def run(self) -> Iterator[float]:
        """Takes the steps that are left, and yields the loss of each."""
        loss = 0.0
        for each in self._loop.rounds_from(self.done):
            if each.settings is not None:
                batches = ((self._examples(batch), batch.number) for batch in each.batches)
                loss = self._loaded.take(batches, each.settings)
            else:
                for batch in each.batches:
                    scores = self._loaded.scores(self._examples(batch), batch.number)
                    self._tally.add_scores(each.epoch, scores[: batch.counted])
            if each.ends_step:
                self.done += 1
                yield loss

    @property
    def held_out(self) -> tuple[HeldOutScore, ...]:
        """The scores of the held-out data so far: before training, and after each epoch."""
        epochs_done = self.done // self._loop.epoch_steps
        return self._tally.held_out(self._step.recipe)[: 1 + epochs_done if self.done else 0]

    def weights(self) -> Array:
        """Returns the trained weights so far, as one flat array laid out like the step's `initial`."""
        return self._loaded.weights()

    def model(self) -> onnx.ModelProto:
        """Returns the model with the weights that have been trained so far."""
        return self._step.model(self.weights())

    def _examples(self, batch: Batch) -> list[Array]:
        return [
            np.stack([self._data[dataset][field][position] for dataset, position in batch.examples])
            for field in range(len(self._step.fields))
        ]

    def _require_fusable(self, plan: Plan, has_held_out: bool) -> None:
        ignores = self._step.recipe.classes and any((fields[-1] < 0).any() for fields in self._data)
        if plan.share_count > 1 or plan.clip_norm or has_held_out or ignores:
            raise InputError(
                "the recording is from a release that had no shares, clipping, held-out data or ignored "
                "labels; leave it out, to have the step recorded again"
            )


def checked(plan: Plan) -> Plan:
    """Returns the plan with its types and ranges validated, which its constructor does not do."""
    try:
        given = msgspec.structs.asdict(plan).items()
        plan = msgspec.convert({name: value for name, value in given if value is not msgspec.UNSET}, Plan)
    except msgspec.ValidationError as error:
        raise InputError(f"the plan is unusable: {in_plain_words(error)}; correct it") from None
    with as_user_errors():
        plan.check()
    return plan
