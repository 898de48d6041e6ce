"""The benchmark of joint training, which `grt bench training` runs.

It checks that three parties learn handwritten digits, and that sealing, or killing and resuming a run, leaves
the weights the same bit for bit. It then times sealed steps beside plain ones and beside PyTorch.
"""

import contextlib
import os
import platform
import random
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import cast

import numpy as np
import onnx

import grt_models
from grt import engine_build
from grt.bench.environment import scratch_folder
from grt.bench.table import ResultTable
from grt.bench.training_job import CLASSES_BY_PARTY, TrainingJob, random_images, same_models
from grt.bench.turns import WARM_UP_STEPS, time_in_turns, warm_median, warm_ratio
from grt.errors import InputError, TeeDied
from grt.model import Model
from grt.recordings.provider import RecordingProvider
from grt.recordings.recording import RecordOptions
from grt.tee.client import Tee
from grt.tensors.arrays import Array
from grt.training import Plan, TrainingStep

NETWORKS = ("resnet20", "resnet56", "resnet110")
BATCH, TIMED_STEPS = 64, 120
DIGITS_PLAN = Plan(epochs=12, learning_rate=0.05, weight_decay=5e-4)

_HELD_OUT = 360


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


def measure(
    networks: Sequence[str], say: Callable[[str], None], batch: int = BATCH, timed_steps: int = TIMED_STEPS
) -> TrainingResults:
    if not find_spec("sklearn"):
        raise InputError("this benchmark needs scikit-learn, which grt's extra `bench` installs")
    results = TrainingResults(f"{engine_build.threads()} threads on {platform.machine()}")
    with scratch_folder() as folder:
        say("training on the digits")
        _learn_digits(folder / "digits", results)
        for number, network in enumerate(networks):
            say(f"timing {network}")
            count = timed_steps // 4 if number else timed_steps  # The later ones are deeper.
            results.timings.append(_time(folder / str(number), network, batch, count, results))
    results.overhead = results.timings[0].overhead
    return results


def split_digits() -> tuple[list[dict[str, Array]], dict[str, Array]]:
    """Returns each party's digits, and those that are held out to measure accuracy."""
    from sklearn.datasets import load_digits

    images, labels = load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(labels))
    images, labels = (images[order] / 16).astype("f4").reshape(-1, 1, 8, 8), labels[order]
    kept = np.arange(len(labels)) >= _HELD_OUT
    masks = [*(kept & np.isin(labels, classes) for classes in CLASSES_BY_PARTY.values()), ~kept]
    *own, held_out = [{"x": images[mask], "y": labels[mask]} for mask in masks]
    return own, held_out


def _learn_digits(folder: Path, results: TrainingResults) -> None:
    data, held_out = split_digits()
    job_setup = TrainingJob(
        folder, TrainingStep(grt_models.serialize("digits"), batch=32), data, DIGITS_PLAN, checkpoint_steps=25
    )
    with job_setup.sealed() as (_, steps):
        times = [time.perf_counter() for _ in steps]
    model, results.steps = job_setup.trained(), len(times)
    with job_setup.plain() as trainer:
        list(trainer.run())
        results.bitwise_equal &= same_models(trainer.model(), model)

    with job_setup.sealed() as (job, steps), contextlib.suppress(TeeDied):
        # A timer ends the TEE, so that it can be in the middle of a step or of a checkpoint.
        delay, last = random.uniform(0, times[len(times) // 2] - times[0]), results.steps * 9 // 10
        killer = threading.Timer(delay, os.kill, (cast(Tee, job.tee).pid, signal.SIGKILL))
        for step in steps:
            results.killed_after = step
            if job_setup.checkpoint.exists() and not killer.ident:
                killer.start()
            if step == last:
                killer.join()
    with job_setup.sealed(resume=True) as (_, steps):
        results.resumed_after = min(steps) - 1
    results.resume_equal = same_models(job_setup.trained(), model)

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


def _time(folder: Path, network: str, batch: int, count: int, results: TrainingResults) -> StepTiming:
    """Times one epoch on random images."""
    model, total = grt_models.build(network), count + WARM_UP_STEPS
    data = random_images(model, total * batch)
    plan = Plan(epochs=1, learning_rate=0.02)
    job_setup = TrainingJob(folder, TrainingStep(model, batch=batch), data, plan, checkpoint_steps=total)
    with job_setup.plain() as trainer, job_setup.sealed() as (_, steps):
        baselines = _pytorch(model, plan, data[0]["x"][:batch], data[0]["y"][:batch])
        sealed, plain, *others = time_in_turns([steps, trainer.run(), *baselines.values()], total)
        list(steps)
        results.bitwise_equal &= same_models(trainer.model(), job_setup.trained())
    by_layout = {name: warm_median(times) for name, times in zip(baselines, others, strict=True)}
    overhead = warm_ratio(sealed, plain) - 1
    return StepTiming(network, count, warm_median(sealed), warm_median(plain), overhead, by_layout)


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
