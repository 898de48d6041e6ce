"""Several devices from the command line: on separate `dask` processes with TLS, and on local:N."""

import contextlib
import hashlib
import json
import os
import signal
import subprocess
import sys

import pytest
from distributed import Security

from grt.bench import devices, devices_tables
from support.commands import WAIT_SECONDS, Device, descendants, is_running, wait_until
from support.language_models import like_smollm

DATA = ("--data", "alice.data", "--data", "bob.data")
APPROVALS = ("--approval", "alice.approval", "--approval", "bob.approval")


def acting_as(fleet, name):
    actor = Device(fleet.folder)
    actor.home = fleet.folder / name
    return actor


def approve(fleet, cluster, recordings):
    host = acting_as(fleet, "host")
    for party in fleet.parties:
        challenge = party.challenge((fleet.folder / "job.json").read_bytes())
        (fleet.folder / f"{party.name}.challenge").write_bytes(challenge)
    challenges = ("--challenge", "alice.challenge", "--challenge", "bob.challenge")
    said = host.run("job", "attest", "job.json", *recordings, *challenges, *cluster, "-o", "tees.report")
    for name in ("alice", "bob"):
        evidence = ("--attestation", "tees.report", *recordings)
        said += acting_as(fleet, name).run(
            "job", "approve", "job.json", *evidence, "-o", f"{name}.approval", "--yes"
        )
    return said


@contextlib.contextmanager
def dask_processes(fleet, folder, monkeypatch):
    """Yields the scheduler's address and the workers, with the TLS settings that the manual gives."""
    keys = Security.temporary()
    (folder / "cluster.pem").write_text(keys.tls_ca_file)
    (folder / "cluster.key").write_text(keys.tls_client_key)
    roles = "".join(
        f"      {role}: {{cert: {folder}/cluster.pem, key: {folder}/cluster.key}}\n"
        for role in ("scheduler", "worker", "client")
    )
    (folder / "dask.yaml").write_text(
        "distributed:\n  comm:\n    require-encryption: true\n    tls:\n"
        f"      ca-file: {folder}/cluster.pem\n{roles}"
    )
    monkeypatch.setenv("DASK_CONFIG", str(folder / "dask.yaml"))
    file, processes = folder / "scheduler.json", []
    local = (
        "--host",
        "127.0.0.1",
        "--protocol",
        "tls",
        "--no-dashboard",
        "--dashboard-address",
        "127.0.0.1:0",
    )

    def dask(*words, **env):
        command = [sys.executable, "-m", "dask", *words, *local]
        processes.append(subprocess.Popen(command, env=os.environ | env, cwd=folder, stderr=subprocess.PIPE))
        for line in processes[-1].stderr:
            if b"Registered to" in line or b"Scheduler at" in line:
                return
        raise AssertionError(f"dask {words[0]} has ended")

    try:
        dask("scheduler", "--port", "0", "--scheduler-file", file)
        address = wait_until(
            lambda: file.exists() and file.read_text().endswith("}") and json.loads(file.read_text())
        )["address"]
        for home in fleet.homes:
            dask(
                "worker", address, "--no-nanny", "--nthreads", "1", GRT_HOME=str(home.folder), GRT_THREADS="1"
            )
        yield address, processes[1:]
    finally:
        for process in processes:
            process.kill()
            process.communicate(timeout=WAIT_SECONDS)


@pytest.mark.slow
def test_separate_dask_processes_train_one_devices_model_though_a_worker_is_killed(
    fleet, tmp_path, monkeypatch
):
    host, bob = acting_as(fleet, "host"), acting_as(fleet, "bob")
    with dask_processes(fleet, tmp_path, monkeypatch) as (address, workers):
        cluster, recordings = ("--cluster", address), ("--recording", tmp_path / "recordings")
        host.run("record", "model.sealed", "--chain", 0, *cluster, "-o", tmp_path / "recordings")
        assert sorted(file.stem for file in (tmp_path / "recordings").iterdir()) == sorted(fleet.ids)
        plan = (
            "--epochs",
            2,
            "--learning-rate",
            0.05,
            "--weight-decay",
            0.01,
            "--shares",
            4,
            "--clip-norm",
            1,
        )
        rest = ("--receiver", "bob", "--allow-unconfined", "--checkpoint-steps", 1, "-o", "job.json")
        host.run("job", "new", "--model", "model.sealed", *recordings, *DATA, *plan, *rest)
        said = approve(fleet, cluster, recordings)
        assert "3 TEEs are waiting" in said and "attested by 3 devices" in said

        run = ("job", "run", "job.json", "--model", "model.sealed", *DATA, "--checkpoint", tmp_path / "saved")
        run += ("-o", tmp_path / "trained.sealed")
        # Neither slip costs the TEEs their approvals.
        assert "lacks the approval of bob" in host.refusal(3, *run, *APPROVALS[:2], *cluster)
        assert "give --cluster" in host.refusal(2, *run, *APPROVALS)
        training = host.start(*run, *APPROVALS, *cluster)
        wait_until(lambda: (tmp_path / "saved").exists() or training.poll() is not None)
        workers[0].send_signal(signal.SIGKILL)
        _, errors = training.communicate(timeout=WAIT_SECONDS)
        assert training.returncode == 0, errors
        assert f"device {fleet.ids[0]} is lost" in errors and "Traceback" not in errors
        assert "no TEE of the cluster is waiting" in host.attempt("job", "end", "job.json", *cluster).stderr
    assert "held out" in bob.run(
        "job", "open", "job.json", tmp_path / "trained.sealed", "-o", tmp_path / "m.onnx"
    )
    assert hashlib.sha256((tmp_path / "m.onnx").read_bytes()).hexdigest() == fleet.alone[0]


@pytest.mark.slow
def test_a_local_cluster_keeps_its_tees_between_commands_and_leaves_no_process(fleet, tmp_path):
    host, cluster = acting_as(fleet, "host"), ("--cluster", "local:2")
    (fleet.folder / "job.json").write_bytes(fleet.manifest)
    for device, recording in fleet.recordings.items():
        recording.save(tmp_path / f"{device}.grt")
    assert f"device {fleet.ids[2]} has not attested" in approve(fleet, cluster, ("--recording", tmp_path))
    files = ("--checkpoint", tmp_path / "saved", "-o", tmp_path / "trained")
    training = host.start(
        "job", "run", "job.json", "--model", "model.sealed", *DATA, *APPROVALS, *files, *cluster
    )
    wait_until(lambda: (tmp_path / "saved").exists() or training.poll() is not None)
    children = descendants(training.pid)
    _, errors = training.communicate(timeout=WAIT_SECONDS)
    assert training.returncode == 0, errors
    assert fleet.opened((tmp_path / "trained").read_bytes()) == fleet.alone
    wait_until(lambda: not any(map(is_running, children)))


@pytest.mark.slow
def test_ctrl_c_ends_a_local_cluster_quietly_even_while_it_starts(fleet, tmp_path):
    words = ("record", "model.sealed", "--cluster", "local:2", "-o", tmp_path / "recordings")
    for awaited in ("multiprocessing.spawn", "client_tee"):
        process = acting_as(fleet, "host").start(*words)
        wait_until(lambda: awaited in " ".join(descendants(process.pid).values()))  # noqa: B023
        children = descendants(process.pid)
        os.killpg(process.pid, signal.SIGINT)
        _, errors = process.communicate(timeout=WAIT_SECONDS)
        assert process.returncode == 130 and "Traceback" not in errors, errors
        wait_until(lambda: not any(map(is_running, children)))  # noqa: B023
        assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("address", "reason"),
    [("local:0", "from 1 to 64"), ("LOCAL", "from 1 to 64"), ("ftp://127.0.0.1:1", "Dask cannot use")],
)
def test_an_unusable_address_is_refused(fleet, tmp_path, address, reason):
    (fleet.folder / "job.json").write_bytes(fleet.manifest)
    assert reason in acting_as(fleet, "host").refusal(2, "job", "end", "job.json", "--cluster", address)


@pytest.mark.slow
@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="the benchmark needs two cores")
def test_the_benchmark_loses_a_worker_and_projects_more(tmp_path, monkeypatch):
    monkeypatch.setattr("grt.bench.lora.LENGTH", 16)
    results = devices.measure(lambda _: None, "digits", 8, 3, str(like_smollm(tmp_path / "base")))
    assert results.devices == 4 and results.bitwise_equal and results.survives_loss
    assert "NOT" not in devices_tables.preamble(results)
    _, two_devices, projection = devices_tables.tables(results)
    assert [row[0] for row in two_devices.rows] == ["digits", "LoRA on base"]
    assert "estimate" in projection.title and projection.rows[-1][1] == "64"
    scaling = results.scalings[0]
    assert scaling.estimates[-1].bytes_in_all == 64 * 63 * scaling.costs.share_bytes
