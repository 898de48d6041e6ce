"""Sets up three parties' training job on one machine, for the benchmarks that train."""

import contextlib
import io
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx

from grt.bench.parties import approved, record_in_one_chain
from grt.cluster import Cluster
from grt.cluster.connection import local_homes
from grt.sealed import Job, SealedData, SealedModel, new_training_manifest
from grt.sealed.local_parties import gather
from grt.tensors.arrays import Array
from grt.training import Plan, Trainer, TrainingStep

CLASSES_BY_PARTY = {"alice": (0, 1, 2), "bob": (3, 4, 5), "carol": (6, 7, 8, 9)}  # Alice owns the model too.

Data = Sequence[Mapping[str, Array]]


class TrainingJob:
    """Three parties, with their model and data sealed, and recorded on the host's first `devices`."""

    def __init__(
        self,
        folder: Path,
        step: TrainingStep,
        data: Data,
        plan: Plan,
        checkpoint_steps: int,
        devices: int = 1,
    ) -> None:
        self.host, self._parties = gather(folder, list(CLASSES_BY_PARTY))
        self.checkpoint, self._data, self._plan = folder / "checkpoint", data, plan
        self._owner, self.step = self._parties[0], step
        self._owner.seal_step(self.step, folder / "model")
        self._model, self._sets, self._result = SealedModel(folder / "model"), [], io.BytesIO()
        for party, examples in zip(self._parties, data, strict=True):
            party.seal_data(self._model, [examples], folder / f"{party.name}.data")
            self._sets.append(SealedData(folder / f"{party.name}.data"))
        self.recordings = {
            home.device: record_in_one_chain(home, self._model.skeleton)
            for home in local_homes(self.host, devices)
        }
        self._manifest = new_training_manifest(
            self._model,
            self.recordings,
            self._sets,
            plan,
            [self._owner.name],
            checkpoint_steps=checkpoint_steps,
            allow_unconfined=True,
            home=self.host,
        )

    def plain(self) -> Trainer:
        recording = self.recordings[self.host.device]
        return Trainer(self.step, self._data, self._plan, recording=recording, home=self.host)

    @contextlib.contextmanager
    def sealed(
        self, resume: bool = False, cluster: Cluster | None = None
    ) -> Iterator[tuple[Job, Iterator[int]]]:
        """Yields the job and its steps, on the cluster's devices or else on the host's own."""
        if not resume:
            self.checkpoint.unlink(missing_ok=True)
        recording = self.recordings if cluster else self.recordings[self.host.device]
        checkpoint = self.checkpoint if resume else None
        with approved(self._manifest, recording, cluster or self.host, self._parties, checkpoint) as job:
            self._result = io.BytesIO()
            steps = job.train(
                self._model, self._sets, {self._owner.name: self._result}, self.checkpoint, resume
            )
            yield job, (progress.step for progress in steps)

    def trained(self) -> onnx.ModelProto:
        """Returns the model from the run that was started last."""
        return self._owner.open_model(self._manifest, io.BytesIO(self._result.getvalue())).model


def random_images(model: onnx.ModelProto, count: int) -> Data:
    """Returns each party's share of at least `count` examples for this classifier."""
    generator = np.random.default_rng(0)
    shape = [dim.dim_value for dim in model.graph.input[0].type.tensor_type.shape.dim[1:]]
    size = math.ceil(count / len(CLASSES_BY_PARTY))
    return [
        {"x": generator.random((size, *shape), "f4"), "y": generator.choice(classes, size)}
        for classes in CLASSES_BY_PARTY.values()
    ]


def same_models(first: onnx.ModelProto, second: onnx.ModelProto) -> bool:
    return bool(first.SerializeToString() == second.SerializeToString())
