"""The benchmark of joint training, which `grt bench training` runs.

It checks that three parties learn handwritten digits, and that sealing, or killing and resuming a run, leaves
the weights the same bit for bit. It then times sealed steps beside plain ones and beside PyTorch.
"""

import contextlib
import io
import math
import os
import platform
import random
import signal
import statistics
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import cast

import numpy as np
import onnx

import grt_models
from grt import engine_build
from grt.bench.parties import approved
from grt.bench.table import ResultTable
from grt.errors import InputError, TeeDied
from grt.model import Model
from grt.recordings.provider import RecordingProvider
from grt.recordings.recording import RecordOptions
from grt.sealed import Job, SealedData, SealedModel, new_training_manifest
from grt.sealed.local_parties import gather
from grt.tee.client import Tee
from grt.tensors.arrays import Array
from grt.training import Plan, Trainer, TrainingStep

NETWORKS = ("resnet20", "resnet56", "resnet110")
BATCH, TIMED_STEPS = 64, 120
DIGITS_PLAN = Plan(epochs=12, learning_rate=0.05, weight_decay=5e-4)

_CLASSES_BY_PARTY = {"alice": (0, 1, 2), "bob": (3, 4, 5), "carol": (6, 7, 8, 9)}  # Alice owns the model too.
_HELD_OUT = 360
_WARM_UP_STEPS = 3
_PAUSE_SECONDS = 0.02  # This lets the last runner's threads stop spinning.

_Data = Sequence[Mapping[str, Array]]


@dataclass
class StepTiming:
    """The median times of one training step on one network."""

    network: str
    steps: int
    sealed_seconds: float
    plain_seconds: float
    overhead: float
    pytorch_seconds: dict[str, float]  # By memory layout.


@dataclass
class TrainingResults:
    machine: str
    accuracy: float = 0
    bitwise_equal: bool = True
    resume_equal: bool = False
    steps: int = 0
    killed_after: int = 0
    resumed_after: int = 0
    overhead: float = 0  # This is measured on the first network.
    timings: list[StepTiming] = field(default_factory=list)


class _TrainingJob:
    """Three parties, with their model and data sealed and recorded."""

    def __init__(
        self, folder: Path, network: str, batch: int, data: _Data, plan: Plan, checkpoint_steps: int
    ) -> None:
        self.host, self._parties = gather(folder, list(_CLASSES_BY_PARTY))
        self.checkpoint, self._data, self._plan = folder / "checkpoint", data, plan
        self._owner, self._step = self._parties[0], TrainingStep(grt_models.serialize(network), batch=batch)
        self._owner.seal_step(self._step, folder / "model")
        self._model, self._sets, self._result = SealedModel(folder / "model"), [], io.BytesIO()
        for party, examples in zip(self._parties, data, strict=True):
            party.seal_data(self._model, [examples], folder / f"{party.name}.data")
            self._sets.append(SealedData(folder / f"{party.name}.data"))
        with RecordingProvider(self.host) as provider:
            self._recording = provider.record(self._model.skeleton, RecordOptions(chain=0))
        self._manifest = new_training_manifest(
            self._model,
            self._recording,
            self._sets,
            plan,
            [self._owner.name],
            checkpoint_steps=checkpoint_steps,
            allow_unconfined=True,
            home=self.host,
        )

    def plain(self) -> Trainer:
        return Trainer(self._step, self._data, self._plan, recording=self._recording, home=self.host)

    @contextlib.contextmanager
    def sealed(self, resume: bool = False) -> Iterator[tuple[Job, Iterator[int]]]:
        if not resume:
            self.checkpoint.unlink(missing_ok=True)
        with approved(
            self._manifest, self._recording, self.host, self._parties, self.checkpoint if resume else None
        ) as job:
            self._result = io.BytesIO()
            steps = job.train(
                self._model, self._sets, {self._owner.name: self._result}, self.checkpoint, resume
            )
            yield job, (progress.step for progress in steps)

    def trained(self) -> onnx.ModelProto:
        return self._owner.open_model(self._manifest, io.BytesIO(self._result.getvalue())).model


def measure(
    networks: Sequence[str], say: Callable[[str], None], batch: int = BATCH, timed_steps: int = TIMED_STEPS
) -> TrainingResults:
    if not find_spec("sklearn"):
        raise InputError("this benchmark needs scikit-learn, which grt's extra `bench` installs")
    results = TrainingResults(f"{engine_build.threads()} threads on {platform.machine()}")
    with tempfile.TemporaryDirectory(prefix="grt-bench-") as folder:
        say("training on the digits")
        _learn_digits(Path(folder, "digits"), results)
        for number, network in enumerate(networks):
            say(f"timing {network}")
            count = timed_steps // 4 if number else timed_steps  # The later ones are deeper.
            results.timings.append(_time(Path(folder, str(number)), network, batch, count, results))
    results.overhead = results.timings[0].overhead
    return results


def split_digits() -> tuple[list[dict[str, Array]], dict[str, Array]]:
    """Returns each party's digits, and those that are held out to measure accuracy."""
    from sklearn.datasets import load_digits

    images, labels = load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(labels))
    images, labels = (images[order] / 16).astype("f4").reshape(-1, 1, 8, 8), labels[order]
    kept = np.arange(len(labels)) >= _HELD_OUT
    *own, held_out = [*(kept & np.isin(labels, classes) for classes in _CLASSES_BY_PARTY.values()), ~kept]
    return [{"x": images[mask], "y": labels[mask]} for mask in own], {
        "x": images[held_out],
        "y": labels[held_out],
    }


def _learn_digits(folder: Path, results: TrainingResults) -> None:
    data, held_out = split_digits()
    job_setup = _TrainingJob(folder, "digits", 32, data, DIGITS_PLAN, checkpoint_steps=25)
    with job_setup.sealed() as (_, steps):
        times = [time.perf_counter() for _ in steps]
    model, results.steps = job_setup.trained(), len(times)
    with job_setup.plain() as trainer:
        list(trainer.run())
        results.bitwise_equal &= _same(trainer.model(), model)

    with job_setup.sealed() as (job, steps), contextlib.suppress(TeeDied):
        # A timer ends the TEE, so that it can be in the middle of a step or of a checkpoint.
        delay, last = random.uniform(0, times[len(times) // 2] - times[0]), results.steps * 9 // 10
        killer = threading.Timer(delay, os.kill, (cast(Tee, job.tee).pid, signal.SIGKILL))
        for results.killed_after in steps:
            if job_setup.checkpoint.exists() and not killer.ident:
                killer.start()
            if results.killed_after == last:
                killer.join()
    with job_setup.sealed(resume=True) as (_, steps):
        results.resumed_after = min(steps) - 1
    results.resume_equal = _same(job_setup.trained(), model)

    split = Model.load(_for_any_batch(model)).split({"input": held_out["x"].shape})
    with RecordingProvider(job_setup.host) as provider:
        provider.tee.open(provider.record(split.skeleton, RecordOptions(chain=0)).data)
        provider.tee.load(split)
        results.accuracy = float(
            np.mean(provider.tee.run([held_out["x"]])["output"].argmax(1) == held_out["y"])
        )


def _for_any_batch(model: onnx.ModelProto) -> onnx.ModelProto:
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "batch"
    return model


def _same(first: onnx.ModelProto, second: onnx.ModelProto) -> bool:
    return bool(first.SerializeToString() == second.SerializeToString())


def _time(folder: Path, network: str, batch: int, count: int, results: TrainingResults) -> StepTiming:
    """Times one epoch on random images."""
    generator, model, total = np.random.default_rng(0), grt_models.build(network), count + _WARM_UP_STEPS
    shape = [dim.dim_value for dim in model.graph.input[0].type.tensor_type.shape.dim[1:]]
    size = math.ceil(total * batch / len(_CLASSES_BY_PARTY))
    data: _Data = [
        {"x": generator.random((size, *shape), "f4"), "y": generator.choice(classes, size)}
        for classes in _CLASSES_BY_PARTY.values()
    ]
    plan = Plan(epochs=1, learning_rate=0.02)
    job_setup = _TrainingJob(folder, network, batch, data, plan, checkpoint_steps=total)
    with job_setup.plain() as trainer, job_setup.sealed() as (_, steps):
        baselines = _pytorch(model, plan, data[0]["x"][:batch], data[0]["y"][:batch])
        sealed, plain, *others = time_in_turns([steps, trainer.run(), *baselines.values()], total)
        list(steps)
        results.bitwise_equal &= _same(trainer.model(), job_setup.trained())
    sealed, plain = sealed[_WARM_UP_STEPS:], plain[_WARM_UP_STEPS:]
    overhead = statistics.median(ours / theirs for ours, theirs in zip(sealed, plain, strict=True)) - 1
    by_layout = {
        name: statistics.median(times[_WARM_UP_STEPS:]) for name, times in zip(baselines, others, strict=True)
    }
    return StepTiming(
        network, count, statistics.median(sealed), statistics.median(plain), overhead, by_layout
    )


def _pytorch(model: onnx.ModelProto, plan: Plan, images: Array, labels: Array) -> dict[str, Iterator[float]]:
    if not find_spec("torch"):
        return {}
    import torch

    from grt.bench.pytorch import TorchNetwork

    def steps(network: TorchNetwork) -> Iterator[float]:
        optimiser = torch.optim.SGD(network.parameters, plan.learning_rate, plan.momentum)
        while True:
            yield network.step(optimiser, images, labels)

    torch.set_num_threads(engine_build.threads())
    return {
        "default": steps(TorchNetwork(model)),
        "channels last": steps(TorchNetwork(model, channels_last=True)),
    }


def time_in_turns(runners: Sequence[Iterator[object]], count: int) -> list[list[float]]:
    """Times a step of each runner in turn. The first two swap places, so that neither is always second."""
    times: list[list[float]] = [[] for _ in runners]
    for turn in range(count):
        for number in (turn % 2, 1 - turn % 2, *range(2, len(runners))):
            time.sleep(_PAUSE_SECONDS)
            started = time.perf_counter()
            next(runners[number])
            times[number].append(time.perf_counter() - started)
    return times


def preamble(results: TrainingResults) -> str:
    def verdict(equal: bool) -> str:
        return "the same, bit for bit," if equal else "NOT THE SAME"

    return (
        f"Measured with {results.machine}. Three parties, each with three or four classes of scikit-learn's "
        f"handwritten digits, trained a small residual network for {results.steps} steps, to "
        f"{results.accuracy:.1%} on {_HELD_OUT} held-out digits. Each sealed run's weights were "
        f"{verdict(results.bitwise_equal)} as the plain run's. Another was killed after step "
        f"{results.killed_after}, and resumed after step {results.resumed_after}; its weights were "
        f"{verdict(results.resume_equal)} as the whole run's."
    )


def tables(results: TrainingResults) -> Iterator[ResultTable]:
    header = [
        "",
        "Steps",
        "Plain",
        "Sealed",
        "Overhead",
        "PyTorch",
        "channels last",
        "Sealed / faster PyTorch",
    ]
    rows = []
    for timing in results.timings:
        ours = [f"{seconds * 1e3:.0f}" for seconds in (timing.plain_seconds, timing.sealed_seconds)]
        theirs = [f"{seconds * 1e3:.0f}" for seconds in timing.pytorch_seconds.values()]
        ratio = (
            [f"{timing.sealed_seconds / min(timing.pytorch_seconds.values()):.2f}"] if theirs else ["-"] * 3
        )
        rows.append([timing.network, str(timing.steps), *ours, f"{timing.overhead:+.1%}", *theirs, *ratio])
    note = (
        f"Medians of steps of SGD on {BATCH} random images of CIFAR's shape. The runners take "
        "turns, and the overhead is the median ratio within a turn: it covers reading and decrypting a "
        "batch, but no checkpoint. PyTorch is eager, if it is installed, and is given a ready batch. "
        "ITX reports overheads of 3% to 58%."
    )
    yield ResultTable("Milliseconds for a step", header, rows, note)
