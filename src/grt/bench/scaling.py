"""Times two devices on a core each beside one on one core, and projects that to more devices."""

import contextlib
import os
import statistics
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from unittest import mock

import numpy as np

from client_tee.protocol.training_loop import add_in_order
from grt.bench.training_job import TrainingJob
from grt.bench.turns import time_in_turns, warm_median, warm_ratio
from grt.cluster import Cluster
from grt.cluster.team import Team
from grt_trust.jobs.sealed_streams import Purpose, StreamReader, encrypt_whole

LINK_BITS_PER_SECOND = 10e9  # that the projection assumes, for each device
PROJECTED_DEVICES = (2, 4, 8, 16, 32, 64)

_REPEATS = 15  # of the measurements that take only milliseconds


@dataclass
class StepCosts:
    """The terms of the model of a step's time, which are measured with two devices."""

    share_seconds: float  # for one device to compute a share
    fixed_seconds: float  # the delays that do not grow with the number of devices
    coordinator_seconds: float  # of the processor, for the command and the scheduler to serve one device
    passing_seconds: float  # for a worker to send one share and receive another, on loopback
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
class Scaling:
    """The median times of a step with two shares, or the reason why there are none."""

    name: str
    skipped: str = ""
    one_device_seconds: float = 0
    two_devices_seconds: float = 0
    speed_up: float = 0  # the median within a turn
    costs: StepCosts | None = None
    estimates: list[Estimate] = field(default_factory=list)


def measure(name: str, job: TrainingJob, count: int) -> Scaling:
    """Times `count` steps of a job for two devices, which has two shares."""
    busy: list[float] = []
    share_bytes = job.step.initial.nbytes
    with (
        _one_thread_each_on(sorted(os.sched_getaffinity(0))[:2]),
        Cluster("local:2", home=job.host) as cluster,
        job.sealed() as (_, lone_steps),
        job.sealed(cluster=cluster) as (_, steps),
    ):
        two, one = time_in_turns([_noting_processor_time(steps, busy), lone_steps], count)
        passing = _seconds_to_pass(cluster, share_bytes)
    share, coordinator, adding = warm_median(one) / 2, warm_median(busy) / 2, _seconds_to_add(share_bytes)
    fixed = max(0.0, warm_median(two) - share - 2 * (coordinator + adding) - passing)
    costs = StepCosts(share, fixed, coordinator, passing, adding, share_bytes)
    estimates = [estimate(costs, devices) for devices in PROJECTED_DEVICES]
    return Scaling(name, "", warm_median(one), warm_median(two), warm_ratio(one, two), costs, estimates)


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


class _Courier:
    """A replica that only sends and receives."""

    def send(self, _index: int, size: int) -> bytes:
        return bytes(size)

    def receive(self, parts: Sequence[bytes]) -> int:
        return len(parts)


def _seconds_to_pass(cluster: Cluster, size: int) -> float:
    team = Team(cluster.client, cluster.workers(), print)
    team.hold(_Courier, dict.fromkeys(team.workers, ()))

    def rounds(sent: int) -> Iterator[int]:
        while True:
            yield team.all_gather(_Courier.send, [sent, sent], _Courier.receive)

    full, empty = time_in_turns([rounds(size), rounds(0)], _REPEATS)
    return max(0.0, warm_median(full) - warm_median(empty))


def _seconds_to_add(size: int) -> float:
    key, total = os.urandom(32), np.zeros(size // 4, "<f4")
    sealed, times = encrypt_whole(key, Purpose.SHARE, total.tobytes()), []
    for _ in range(_REPEATS):
        started, rest = time.perf_counter(), total
        for piece in StreamReader(key, Purpose.SHARE, "a share").frames(sealed):
            values = np.frombuffer(piece, "<f4")
            add_in_order(rest[: len(values)], values)
            rest = rest[len(values) :]
        times.append(time.perf_counter() - started)
    return statistics.median(times)
