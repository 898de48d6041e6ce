"""Defines `Trainer`, which trains on plain data, so that a plan can be tried before the parties are asked."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Self

import msgspec
import numpy as np
import onnx

from client_tee.protocol.training_loop import TrainingLoop
from grt.errors import InputError, as_user_errors
from grt.home.folder import Home
from grt.recordings.provider import RecordingProvider
from grt.recordings.recording import Recording, RecordOptions
from grt.tee.client import io_map
from grt.tensors.arrays import Array
from grt.training.datasets import DataSource, load_examples
from grt.training.step import TrainingStep
from grt_trust.jobs.documents import in_plain_words
from grt_trust.jobs.training_manifest import Plan


class Trainer:
    """Trains a model in the TEE on data that this machine can read.

    If `data` has each party's data set in the manifest's order, the result is a sealed job's, bit for bit.
    """

    def __init__(
        self,
        step: TrainingStep,
        data: Sequence[DataSource],
        plan: Plan,
        *,
        recording: Recording | None = None,
        server: str | None = None,
        engine: str | None = None,
        home: Home | None = None,
    ) -> None:
        plan = checked(plan)
        self._step = step
        self._data = [load_examples(source, step.fields, step.recipe.classes) for source in data]
        sizes = [len(fields[0]) for fields in self._data]
        if sum(sizes) < step.batch:
            raise InputError(f"only {sum(sizes)} examples for a batch size of {step.batch}; lower `batch`")
        self._loop = TrainingLoop(plan, sizes, step.batch)
        self.steps: int = self._loop.steps  # the number of steps in the whole plan
        self.done: int = 0  # the number of steps taken so far
        with contextlib.ExitStack() as on_failure:
            self._provider = on_failure.enter_context(
                RecordingProvider(home or Home.locate(), server, engine=engine)
            )
            self._tee = self._provider.tee
            recording = recording or self._provider.record(step.split.skeleton, RecordOptions(chain=0))
            self._tee.open(recording.data)
            stage = step.stage
            self._tee.load(step.split, [io_map(step.split, stage.inputs, stage.outputs, stage.state)])
            self._tee.put_state([step.initial])  # The optimiser's moments follow it, and start as zeros.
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
        for step in self._loop.steps_from(self.done):
            batch = [
                np.stack([self._data[dataset][field][position] for dataset, position in step.examples])
                for field in range(len(self._step.fields))
            ]
            (loss,) = self._tee.run([*batch, step.settings]).values()
            self.done += 1
            yield float(loss)

    def weights(self) -> Array:
        """Returns the trained weights so far, as one flat array laid out like the step's `initial`."""
        return np.frombuffer(self._tee.get_state(self._step.initial.nbytes), "<f4")

    def model(self) -> onnx.ModelProto:
        """Returns the model with the weights that have been trained so far."""
        return self._step.model(self.weights())


def checked(plan: Plan) -> Plan:
    """Returns the plan with its types and ranges validated, which its constructor does not do."""
    try:
        plan = msgspec.convert(msgspec.structs.asdict(plan), Plan)
    except msgspec.ValidationError as error:
        raise InputError(f"the plan is unusable: {in_plain_words(error)}; correct it") from None
    with as_user_errors():
        plan.check()
    return plan
