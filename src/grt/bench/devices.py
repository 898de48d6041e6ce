"""The benchmark of training on several devices, which `grt bench devices` runs.

Four devices train beside the same run unsealed, and again while one of their workers is killed. Both must
give the model of one device alone. Two devices on a core each are then timed beside one on one core.
"""

import contextlib
import os
import platform
import signal
import statistics
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

import numpy as np

import grt_models
from client_tee.protocol.training_loop import add_in_order
from grt.bench.training_job import WARM_UP_STEPS, Data, TrainingJob, random_images, same_models, time_in_turns
from grt.bench.unsealed_cluster import UnsealedRun
from grt.cluster import Cluster
from grt.cluster.connection import require_dask
from grt.errors import InputError
from grt.training import Plan
from grt_trust.jobs.sealed_streams import Purpose, decrypt_whole, encrypt_whole

NETWORK, BATCH, TIMED_STEPS, DEVICES = "resnet20", 128, 20, 4
LINK_BITS_PER_SECOND = 10e9  # that the projection assumes, for each device
PROJECTED_DEVICES = (2, 4, 8, 16, 32, 64)


@dataclass
class StepCosts:
    """The terms of the model of a step's time, which are measured with two devices and with four."""

    share_seconds: float  # for one device to compute a share
    fixed_seconds: float  # the delays that do not grow with the number of devices
    coordinator_seconds: float  # of the processor, for the command and the scheduler to serve one device
    passing_seconds: float  # of the processor, for a worker to send one share and receive another
    adding_seconds: float  # for a TEE to open one share and add it
    share_bytes: int


@dataclass
class Estimate:
    devices: int
    bytes_to_each_device: int  # of gradients, in one step
    bytes_in_all: int
    step_seconds: float
    speed_up: float  # over one device that computes as many shares


@dataclass
class DevicesResults:
    machine: str
    network: str
    batch: int  # of a share
    steps: int  # that are timed
    devices: int = DEVICES
    bitwise_equal: bool = True
    survives_loss: bool = False
    killed_after: int = 0
    sealed_seconds: float = 0
    unsealed_seconds: float = 0
    overhead: float = 0
    one_device_seconds: float = 0
    two_devices_seconds: float = 0
    speed_up: float = 0
    costs: StepCosts | None = None
    estimates: list[Estimate] = field(default_factory=list)


def measure(
    say: Callable[[str], None], network: str = NETWORK, batch: int = BATCH, timed_steps: int = TIMED_STEPS
) -> DevicesResults:
    require_dask()
    cores = sorted(os.sched_getaffinity(0))
    if len(cores) < 2:
        raise InputError("this benchmark gives two devices a core each; run it where it may use two")
    results = DevicesResults(f"{len(cores)} cores of {platform.machine()}", network, batch, timed_steps)
    with tempfile.TemporaryDirectory(prefix="grt-bench-") as folder:
        worker_seconds = _seal_and_lose(Path(folder, "four"), results, say)
        with _one_thread_each_on(cores[:2]):
            _scale(Path(folder, "two"), results, say, worker_seconds)
    return results


def estimate(costs: StepCosts, devices: int) -> Estimate:
    """Projects a step in which each device computes one share, and receives all the others'."""
    received = (devices - 1) * costs.share_bytes
    seconds = (
        costs.share_seconds
        + costs.fixed_seconds
        + devices * (costs.coordinator_seconds + costs.adding_seconds)
        + (devices - 1) * costs.passing_seconds
        + received * 8 / LINK_BITS_PER_SECOND
    )
    return Estimate(devices, received, devices * received, seconds, devices * costs.share_seconds / seconds)


def _job(folder: Path, results: DevicesResults, devices: int) -> tuple[TrainingJob, Data, Plan]:
    steps = results.steps + WARM_UP_STEPS
    data = random_images(grt_models.build(results.network), steps * devices * results.batch)
    plan = Plan(epochs=1, learning_rate=0.02, shares=devices)
    return TrainingJob(folder, results.network, results.batch, data, plan, steps, devices), data, plan


def _seal_and_lose(folder: Path, results: DevicesResults, say: Callable[[str], None]) -> float:
    """Returns the processor time that a worker, without its TEE, takes for a step."""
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
        results.bitwise_equal &= not losses and all(same_models(model, alone) for model in models)
        results.sealed_seconds, results.unsealed_seconds = _median(sealed), _median(unsealed)
        results.overhead = _median_ratio(sealed, unsealed) - 1

        say("killing a worker")
        victim = next(iter(cluster.client.run(os.getpid).values()))
        killer = threading.Timer(results.sealed_seconds / 2, os.kill, (victim, signal.SIGKILL))
        results.killed_after = count // 2
        with job.sealed(cluster=cluster) as (_, steps):
            next(steps)
            before = _workers_processor_time(cluster)
            for step in steps:
                if step == results.killed_after:
                    worker_seconds = (_workers_processor_time(cluster) - before) / (step - 1)
                    killer.start()  # It strikes in the middle of the next step.
        results.survives_loss = len(losses) == 1 and same_models(job.trained(), alone)
    return worker_seconds


def _scale(folder: Path, results: DevicesResults, say: Callable[[str], None], worker_of_four: float) -> None:
    say("timing two devices beside one")
    job, _, plan = _job(folder, results, 2)
    busy: list[float] = []
    with (
        Cluster("local:2", home=job.host) as cluster,
        job.sealed() as (_, lone_steps),
        job.sealed(cluster=cluster) as (_, steps),
    ):
        runners = [_noting_processor_time(steps, busy), lone_steps]
        warming = time_in_turns(runners, WARM_UP_STEPS)
        before = _workers_processor_time(cluster)
        timed = time_in_turns(runners, results.steps)
        worker_of_two = (_workers_processor_time(cluster) - before) / results.steps
    two, one = (first + rest for first, rest in zip(warming, timed, strict=True))
    results.two_devices_seconds, results.one_device_seconds = _median(two), _median(one)
    results.speed_up = _median_ratio(one, two)
    share_seconds, share_bytes = _median(one) / plan.share_count, job.step.initial.nbytes
    coordinator, adding = _median(busy) / 2, _seconds_to_add(share_bytes)
    passing = max(0.0, worker_of_four - worker_of_two) / (DEVICES - 2)
    fixed = max(0.0, _median(two) - share_seconds - 2 * (coordinator + adding) - passing)
    results.costs = StepCosts(share_seconds, fixed, coordinator, passing, adding, share_bytes)
    results.estimates = [estimate(results.costs, devices) for devices in PROJECTED_DEVICES]


@contextlib.contextmanager
def _one_thread_each_on(cores: Sequence[int]) -> Iterator[None]:
    """Holds all that starts in the block, Dask's processes too, to these cores."""
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cores)
    try:
        with mock.patch.dict(os.environ, GRT_THREADS="1"):
            yield
    finally:
        os.sched_setaffinity(0, before)


def _noting_processor_time(steps: Iterator[int], seconds: list[float]) -> Iterator[int]:
    started = time.process_time()
    for step in steps:
        seconds.append(time.process_time() - started)
        yield step
        started = time.process_time()


def _workers_processor_time(cluster: Cluster) -> float:
    return statistics.fmean(cluster.client.run(time.process_time).values())


def _seconds_to_add(size: int) -> float:
    key, total = os.urandom(32), np.zeros(size // 4, "<f4")
    sealed, times = encrypt_whole(key, Purpose.SHARE, total.tobytes()), []
    for _ in range(TIMED_STEPS):
        started = time.perf_counter()
        add_in_order(total, np.frombuffer(decrypt_whole(key, Purpose.SHARE, sealed, "a share"), "<f4"))
        times.append(time.perf_counter() - started)
    return _median(times)


def _median(seconds: Sequence[float]) -> float:
    return statistics.median(seconds[WARM_UP_STEPS:])


def _median_ratio(ours: Sequence[float], theirs: Sequence[float]) -> float:
    return _median([first / second for first, second in zip(ours, theirs, strict=True)])
