"""Training on data that this machine may read: for trying a plan out before all the parties are asked."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Self

import msgspec
import numpy as np
import onnx

from client_tee.protocol.shuffle import Shuffle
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
    """Gives what a sealed job would, bit for bit, if `data` has each party's in the manifest's order."""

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
        self._step, self._plan = step, checked(plan)
        self._data = [load_examples(source, step.fields, step.recipe.classes) for source in data]
        if sum(sizes := [len(columns[0]) for columns in self._data]) < step.batch:
            raise InputError(f"all the data is less than a batch of {step.batch}; choose a smaller")
        self._order = Shuffle(sizes, step.batch, plan.seed)
        self.steps, self.done = plan.epochs * self._order.epoch_steps, 0
        with contextlib.ExitStack() as on_failure:
            self._device = on_failure.enter_context(
                RecordingProvider(home or Home.locate(), server, engine=engine)
            )
            self._tee, stage = self._device.tee, step.stage
            self._tee.open(
                (recording or self._device.record(step.split.skeleton, RecordOptions(chain=0))).data
            )
            self._tee.load(step.split, [io_map(step.split, stage.inputs, stage.outputs, stage.state)])
            self._tee.put_state([step.initial])  # the moments follow it, and start as zeros
            on_failure.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._device.close()

    def run(self) -> Iterator[float]:
        """Takes the steps that are left, and yields the loss of each."""
        while self.done < self.steps:
            wanted = self._order.examples(self.done)
            batch = [
                np.stack([self._data[number][field][position] for number, position in wanted])
                for field in range(len(self._step.fields))
            ]
            settings = np.array(self._plan.settings(self.done, self._order.epoch_steps), "<f4")
            (loss,) = self._tee.run([*batch, settings]).values()
            self.done += 1
            yield float(loss)

    def weights(self) -> Array:
        """Laid out as the step's `initial`."""
        return np.frombuffer(self._tee.get_state(self._step.initial.nbytes), "<f4")

    def model(self) -> onnx.ModelProto:
        return self._step.model(self.weights())


def checked(plan: Plan) -> Plan:
    try:
        plan = msgspec.convert(msgspec.structs.asdict(plan), Plan)
    except msgspec.ValidationError as error:
        raise InputError(f"the plan is unusable: {in_plain_words(error)}; correct it") from None
    with as_user_errors():
        plan.check()
    return plan
