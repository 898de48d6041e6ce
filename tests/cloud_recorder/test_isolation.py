"""What a worker, started as the server starts it, can and cannot reach."""

import json
import os
import socket
from pathlib import Path

import pytest

from cloud_recorder.server.metrics import RecorderMetrics
from cloud_recorder.server.settings import RecorderSettings
from cloud_recorder.server.worker_pool import WorkerPool
from grt_trust.os.confinement import landlock
from grt_trust.os.confinement.syscalls import ARCHITECTURES
from support.loopback import stack

needs_seccomp = pytest.mark.skipif(
    os.uname().machine not in ARCHITECTURES or not Path("/proc/sys/kernel/seccomp").exists(),
    reason="this kernel offers no seccomp filter",
)

# Python runs this as it starts. The attempt is made then, and again when the first message is handled.
SPY = """
import json, os, socket, sys

def attempt():
    try:
        return {attempt}
    except PermissionError:
        return "denied"

def again(frame, event, _):
    if event == "call" and frame.f_code.co_name == "decode_from_device":
        sys.setprofile(None)
        os.write(report, json.dumps([at_start, attempt()]).encode())

at_start, report = attempt(), os.open({report!r}, os.O_WRONLY | os.O_CREAT)
sys.setprofile(again)
"""


async def _confinement_of_a_used_worker():
    workers = WorkerPool(stack(), RecorderSettings(warm_workers=0), RecorderMetrics())
    async with workers.fresh_worker() as worker:
        await worker.send(b"a-device")
        await worker.send(b"no hello")
        await worker.receive()
    await workers.close()
    return workers.mechanisms


@pytest.fixture
def before_and_after(tmp_path, monkeypatch):
    """What an expression gives in a worker before it is confined, and once it has a device's message."""

    async def run(attempt):
        stack()
        report = tmp_path / "report"
        (tmp_path / "sitecustomize.py").write_text(SPY.format(attempt=attempt, report=str(report)))
        monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
        assert ("landlock" in await _confinement_of_a_used_worker()) == bool(landlock.version())
        return json.loads(report.read_text())

    return run


@pytest.mark.skipif(not landlock.version(), reason="this kernel offers no Landlock")
async def test_a_worker_cannot_read_a_key(before_and_after, tmp_path, monkeypatch):
    key = tmp_path / "home" / "key"
    key.parent.mkdir()
    key.write_text("secret")
    monkeypatch.setenv("GRT_HOME", str(key.parent))
    assert await before_and_after(f"open({str(key)!r}).read()") == ["secret", "denied"]


@needs_seccomp
async def test_a_worker_has_no_network(before_and_after):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        attempt = f"socket.socket().connect_ex({listener.getsockname()})"
        assert await before_and_after(attempt) == [0, "denied"]


async def test_a_worker_has_none_of_the_servers_environment_but_how_to_start(before_and_after, monkeypatch):
    monkeypatch.setenv("CLOUD_TOKEN", "secret")
    at_start, later = await before_and_after("dict(os.environ)")
    assert at_start == later
    assert at_start["PYTHONPATH"] == os.environ["PYTHONPATH"]
    assert {"CLOUD_TOKEN", "PATH", "PYTEST_CURRENT_TEST"}.isdisjoint(at_start)


async def test_a_worker_has_none_of_the_servers_descriptors_but_its_log(before_and_after):
    with socket.socket() as connection:
        connection.set_inheritable(True)
        held = "[os.readlink(p) for p in map('/proc/self/fd/{}'.format, range(1024)) if os.path.exists(p)]"
        at_start, _ = await before_and_after(held)
        _stdin, _stdout, _log, *others = at_start
        assert others == ["/memfd:grt-stack (deleted)"]
