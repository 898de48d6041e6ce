"""A cluster that loses devices at the worst moments. Its workers are threads, and their TEEs are real."""

import errno
import threading

import pytest
from distributed import LocalCluster, get_worker

from grt.cluster import Cluster
from grt.cluster.replica import SealedReplica
from grt.cluster.team import Team
from grt.errors import InputError, LinkError, TeeDied, TrustError
from support.commands import wait_until


@pytest.fixture
def dask_cluster():
    local = {"protocol": "tcp://", "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=3, threads_per_worker=1, processes=False, **local) as cluster:
        yield cluster


@pytest.fixture
def losses():
    return []


@pytest.fixture
def cluster(fleet, dask_cluster, losses, monkeypatch):
    class WorkersHome:
        @staticmethod
        def locate():
            return fleet.homes[get_worker().name]

    monkeypatch.setattr("grt.cluster.replica.Home", WorkersHome)
    ids = fleet.ids
    monkeypatch.setattr("grt.cluster.replica.device_id", lambda dask_worker: ids[dask_worker.name])
    with Cluster(dask_cluster.scheduler_address, warn=losses.append) as cluster:
        yield cluster


def failing(monkeypatch, method, times, error=None):
    """Ends the TEE of whichever device makes the calls of this method that have these numbers."""
    calls, real = iter(range(1 << 30)), getattr(SealedReplica, method)

    def wrapper(replica, *arguments):
        if next(calls) in times:
            replica.close()
            raise error or TeeDied("the job's TEE has ended; attest again")
        return real(replica, *arguments)

    replace(monkeypatch, method, wrapper)


def replace(monkeypatch, method, wrapper):
    """Dask passes it by name, so that the workers' threads share its state."""
    real = getattr(SealedReplica, method)
    wrapper.__name__, wrapper.__qualname__, wrapper.__module__ = method, real.__qualname__, real.__module__
    monkeypatch.setattr(SealedReplica, method, wrapper)


@pytest.mark.parametrize(
    "failures",
    [
        {"compute": [11], "read": [1]},  # within a step, and within a checkpoint
        pytest.param({"load": [4], "add": [6]}, marks=pytest.mark.slow),
        pytest.param({"pass_on": [1], "skip": [0]}, marks=pytest.mark.slow),
    ],
    ids=" and ".join,
)
def test_the_others_take_over_from_a_tee_that_ends(fleet, cluster, losses, checkpoint, monkeypatch, failures):
    monkeypatch.setattr("grt.cluster.replica._PIECES_IN_A_READ", 2)
    if "skip" not in failures:  # One worker lacks the data's files, so all are sent their examples.
        answers = iter([True, False, True])
        replace(monkeypatch, "open_data", lambda *_: next(answers))
    for method, times in failures.items():
        failing(monkeypatch, method, times)
    steps, saved = [], checkpoint.with_name("first")

    def after_step(step):
        steps.append(step)
        if step == 2:
            saved.write_bytes(checkpoint.read_bytes())

    outcome = fleet.train(fleet.approved(cluster), checkpoint, after_step=after_step)
    assert fleet.receipt.statement.in_cluster and outcome == fleet.alone
    assert steps == [1, 2, 3, 4, 5, 6]
    assert [line[-15:] for line in losses] == [" goes on with 2", " goes on with 1"]
    assert fleet.train(fleet.approved(checkpoint=saved), saved, resume=True) == fleet.alone


@pytest.mark.slow
def test_a_cluster_resumes_a_lone_run_and_outlasts_the_device_that_gives_the_result(
    fleet, cluster, dask_cluster, losses, checkpoint, monkeypatch
):
    assert fleet.alone
    checkpoint.write_bytes((fleet.folder / "alone.checkpoint").read_bytes())  # of step 4, which is the last
    dask_cluster.scale(2)
    wait_until(lambda: len(cluster.client.nthreads()) == 2)
    monkeypatch.setattr("grt.cluster.replica._PIECES_IN_A_READ", 2)
    failing(monkeypatch, "read", [1])
    assert fleet.train(fleet.approved(cluster, checkpoint), checkpoint, resume=True) == fleet.alone
    assert "has no worker" in losses[0] and "is lost" in losses[1]


@pytest.mark.slow
def test_a_refusal_or_the_last_loss_stops_the_run_and_ends_every_tee(fleet, cluster, checkpoint, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(SealedReplica, "_advance", corrupting(SealedReplica._advance))
        with pytest.raises(TrustError, match=r"on device \w+, the sealed model cannot be opened"):
            fleet.train(fleet.approved(cluster), checkpoint)
    with pytest.raises(InputError, match="no TEE of the cluster is waiting"):
        cluster.attach(fleet.manifest)
    failing(monkeypatch, "compute", range(20, 100))
    with pytest.raises(TeeDied, match="the last device"):
        fleet.train(fleet.approved(cluster), checkpoint)


@pytest.mark.slow
def test_neither_a_second_command_nor_a_stale_tee_nor_a_workers_fault_stops_a_run(
    fleet, cluster, losses, checkpoint, monkeypatch
):
    cluster.attest(fleet.manifest, fleet.recordings, fleet.challenges()).give_back()
    with monkeypatch.context() as patch:  # One worker misses the second attestation.
        patch.setattr(cluster, "workers", dict([*cluster.workers().items()][:2]).copy)
        attested = cluster.attest(fleet.manifest, fleet.recordings, fleet.challenges())
    attested.give_back()
    job = cluster.attach(fleet.manifest)
    for approval in fleet.approvals(attested.attestation):
        job.add(approval)
    assert "answers an earlier attestation" in losses[-1]

    def second_command(step):
        if step == 1:
            with pytest.raises(InputError, match="another command is using this job's TEE"):
                cluster.attach(fleet.manifest)

    failing(monkeypatch, "compute", [17], OSError(errno.EMFILE, "Too many open files"))
    assert fleet.train(job, checkpoint, after_step=second_command) == fleet.alone
    assert "its worker has failed ([Errno 24] Too many open files)" in losses[-1]
    cluster.attach(fleet.manifest).close()  # the stale one, which was given back


def corrupting(advance):
    return lambda replica, data=b"": advance(replica, bytes(data[:100]) + bytes(len(data[100:])))


class Counter:
    """A replica that takes its time over a part, so that a worker can leave meanwhile."""

    started, released = threading.Event(), threading.Event()

    def __init__(self):
        self.seen = []

    def make(self, index, source):
        if source == "slow" and not self.started.is_set():
            Counter.slow_worker = get_worker().name
            self.started.set()
            self.released.wait(60)
        return f"{index} {source}"

    def take(self, parts):
        self.seen.append(list(parts))
        return list(self.seen)


def test_a_team_outlasts_a_worker_that_leaves_but_not_its_scheduler(cluster, dask_cluster, losses):
    team = Team(cluster.client, cluster.workers(), losses.append)
    team.hold(Counter, dict.fromkeys(team.workers, ()))
    assert team.all_gather(Counter.make, ["a", "b"], Counter.take) == [["0 a", "1 b"]]

    def leave():
        Counter.started.wait(60)
        dask_cluster.sync(dask_cluster.workers[Counter.slow_worker].close, executor_wait=False)
        Counter.released.set()

    leaving = threading.Thread(target=leave)
    leaving.start()
    assert team.all_gather(Counter.make, ["c", "slow", "d"], Counter.take)[1] == ["0 c", "1 slow", "2 d"]
    leaving.join()
    assert len(losses) == 1 and "its worker has left" in losses[0]
    assert [len(seen) for seen in team.ask(Counter.take, []).values()] == [3, 3]  # Nobody took a turn twice.
    cluster.client.close()
    with pytest.raises(LinkError, match="scheduler is lost"):
        team.ask(Counter.take, [])
