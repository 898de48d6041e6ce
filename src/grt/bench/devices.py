"""The benchmark of training on several devices, which `grt bench devices` runs.

Four devices train beside the same run unsealed, and again while one of their workers is killed. Both must
give the model of one device alone. Two devices are then timed beside one, on a short step and on a long one.
"""

import os
import signal
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

import grt_models
from grt.bench import lora, scaling
from grt.bench.environment import describe_machine, scratch_folder
from grt.bench.scaling import Scaling
from grt.bench.training_job import CLASSES_BY_PARTY, Data, TrainingJob, random_images, same_models
from grt.bench.turns import WARM_UP_STEPS, time_in_turns, warm_median, warm_ratio
from grt.bench.unsealed_cluster import UnsealedRun
from grt.cluster import Cluster
from grt.cluster.connection import require_dask
from grt.errors import InputError
from grt.training import Plan, TrainingStep

NETWORK, BATCH, TIMED_STEPS, DEVICES = "resnet20", 128, 20, 4


@dataclass
class DevicesResults:
    machine: str
    network: str
    batch: int  # of a share
    steps: int  # that are timed; a third as many for the language model
    devices: int = DEVICES
    bitwise_equal: bool = False
    survives_loss: bool = False
    killed_after: int = 0
    sealed_seconds: float = 0
    unsealed_seconds: float = 0
    overhead: float = 0
    scalings: list[Scaling] = field(default_factory=list)


def measure(
    say: Callable[[str], None],
    network: str = NETWORK,
    batch: int = BATCH,
    timed_steps: int = TIMED_STEPS,
    language_model: str = lora.MODEL,
) -> DevicesResults:
    require_dask()
    if len(os.sched_getaffinity(0)) < 2:
        raise InputError("this benchmark gives two devices a core each; run it where it may use two")
    results = DevicesResults(describe_machine(), network, batch, timed_steps)
    with scratch_folder() as folder:
        _seal_and_lose(folder / "four", results, say)
        say("timing two devices beside one")
        job, _, _ = _job(folder / "two", results, 2)
        results.scalings.append(scaling.measure(network, job, timed_steps + WARM_UP_STEPS))
        say("timing two devices beside one, on a LoRA step")
        results.scalings.append(_scale_lora(folder / "lora", language_model, -(-timed_steps // 3)))
    return results


def _job(folder: Path, results: DevicesResults, devices: int) -> tuple[TrainingJob, Data, Plan]:
    steps, model = results.steps + WARM_UP_STEPS, grt_models.build(results.network)
    data = random_images(model, steps * devices * results.batch)
    plan = Plan(epochs=1, learning_rate=0.02, shares=devices)
    return (
        TrainingJob(folder, TrainingStep(model, batch=results.batch), data, plan, steps, devices),
        data,
        plan,
    )


def _seal_and_lose(folder: Path, results: DevicesResults, say: Callable[[str], None]) -> None:
    say("training on one device")
    job, data, plan = _job(folder, results, DEVICES)
    with job.sealed() as (_, steps):
        count = len(list(steps))
    alone = job.trained()
    losses: list[str] = []
    with Cluster(f"local:{DEVICES}", home=job.host, warn=losses.append) as cluster:
        say(f"timing {DEVICES} devices, sealed and unsealed")
        results.devices = len(cluster.workers())
        with (
            job.sealed(cluster=cluster) as (_, steps),
            UnsealedRun(cluster, results.network, results.batch, data, plan, job.recordings) as plain,
        ):
            sealed, unsealed = time_in_turns([steps, plain.steps()], count)
            list(steps)
            models = job.trained(), job.step.model(plain.weights())
        results.bitwise_equal = not losses and all(same_models(model, alone) for model in models)
        results.sealed_seconds, results.unsealed_seconds = warm_median(sealed), warm_median(unsealed)
        results.overhead = warm_ratio(sealed, unsealed) - 1

        say("killing a worker")
        victim = next(iter(cluster.client.run(os.getpid).values()))
        killer = threading.Timer(results.sealed_seconds / 2, os.kill, (victim, signal.SIGKILL))
        results.killed_after = count // 2
        with job.sealed(cluster=cluster) as (_, steps):
            for step in steps:
                if step == results.killed_after:
                    killer.start()  # It strikes in the middle of the next step.
        results.survives_loss = len(losses) == 1 and same_models(job.trained(), alone)


def _scale_lora(folder: Path, model: str, timed_steps: int) -> Scaling:
    name, count = f"LoRA on {Path(model).name}", timed_steps + WARM_UP_STEPS
    try:
        _, step = lora.step_of(model)
    except InputError as error:
        return Scaling(name, str(error))
    shape = (len(CLASSES_BY_PARTY), count * lora.BATCH, lora.LENGTH + 1)
    texts = np.random.default_rng(0).integers(step.recipe.classes, size=shape)
    data = [{"tokens": own[:, :-1], "labels": own[:, 1:]} for own in texts]
    plan = Plan(epochs=1, learning_rate=1e-4, shares=2)
    return scaling.measure(name, TrainingJob(folder, step, data, plan, count + 1, devices=2), count)
