"""A device among bad links, proxies, busy recorders and a failing GPU."""

import asyncio
import base64
import contextlib
import itertools
import os
import signal
import socket
import subprocess
import threading
import time
from types import SimpleNamespace

import numpy as np
import pytest

import grt
from client_tee.protocol.commands import BusAccess, BusValue
from gpuspec.registers import Reg
from grt.home.folder import Home
from grt.recordings.provider import RecordingProvider
from grt.recordings.recording import RecordOptions
from grt.recordings.remote import relay, retries
from grt.recordings.remote.link import PRESETS
from support import commands
from support.commands import WAIT_SECONDS
from support.gateways import Proxy, gateway_tls
from support.lookup import lookup_model
from support.networks import assert_same_outputs, oracle, small_network
from support.service import Phone, Wire, recorder, tiny, until

FEEDS = {"x": np.random.default_rng(0).standard_normal((1, 3, 16, 16), np.float32)}


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    with recorder(
        commands.Device(tmp_path_factory.mktemp("faults")),
        stopped_clock=True,
        workers=1,
        queue=1,
        queue_seconds=0.5,
    ) as it:
        yield it


@pytest.fixture(autouse=True)
def home(running, monkeypatch):
    monkeypatch.setenv("GRT_HOME", str(running.device.home))
    return Home(running.device.home)


def record(url, **options):
    def blocking():
        with RecordingProvider(Home.locate(), url, **options) as provider:
            return provider.record(tiny(), RecordOptions()).report

    return asyncio.to_thread(blocking)


def between_attempts(monkeypatch, action):
    """Calls `action` with the length of each pause, in place of sleeping."""
    monkeypatch.setattr(retries, "time", SimpleNamespace(monotonic=time.monotonic, sleep=action))


async def test_a_busy_recorder_is_waited_for_but_not_for_ever(running, monkeypatch):
    async def turned_away():
        recording = asyncio.create_task(record(running.url))
        await until(lambda: running.metric("grt_recordings_queued"))
        running.advance(0.5)
        return recording

    pauses, freed = [], threading.Event()
    between_attempts(monkeypatch, lambda seconds: pauses.append(seconds) or freed.wait(WAIT_SECONDS))
    async with Phone(running.device, "holder").call(running.url) as holder:
        await holder.next_message()
        monkeypatch.setenv("GRT_RETRY_SECONDS", "0")
        with pytest.raises(grt.LinkError, match=r"busy: no worker .* try again in \d+ s"):
            await (await turned_away())
        monkeypatch.delenv("GRT_RETRY_SECONDS")
        waiting = await turned_away()
    freed.set()
    assert (await waiting)["attempts"] == 2 and pauses[0] > 1


async def test_a_cut_link_is_tried_again_for_as_long_as_the_user_allows(running, monkeypatch):
    pauses = []
    monkeypatch.setattr(retries, "time", SimpleNamespace(monotonic=lambda: sum(pauses), sleep=pauses.append))
    async with Wire(running.port).open() as wire:
        wire.budgets = iter([1000, *[4000] * 5])
        assert (await record(wire.url))["attempts"] == 7
        wire.budgets = itertools.repeat(4000)
        pauses.clear()
        monkeypatch.setenv("GRT_RETRY_SECONDS", "2")
        with pytest.raises(grt.LinkError, match=r"was lost.*attempts"):
            await record(wire.url)
        assert sum(pauses) == pytest.approx(2)


async def test_a_stalled_link_is_tried_again(running, monkeypatch):
    between_attempts(monkeypatch, lambda _: monkeypatch.setattr(relay, "SILENCE_SECONDS", WAIT_SECONDS))
    async with Wire(running.port).open() as wire:
        wire.budgets, wire.stalls = iter([4000]), True
        monkeypatch.setattr(relay, "SILENCE_SECONDS", 1)
        assert (await record(wire.url))["attempts"] == 2
        wire.budgets = iter([4000])
        monkeypatch.setattr(relay, "SILENCE_SECONDS", 1)
        monkeypatch.setenv("GRT_RETRY_SECONDS", "0")
        with pytest.raises(grt.LinkError, match="fallen silent"):
            await record(wire.url)


@pytest.mark.parametrize(("listens", "attempts"), [(False, 1), (True, 5)])
async def test_an_address_where_no_recorder_has_answered_fails_fast(monkeypatch, listens, attempts):
    pauses = []
    between_attempts(monkeypatch, pauses.append)
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        url = f"ws://127.0.0.1:{reserved.getsockname()[1]}"
        hang_up = await asyncio.start_server(lambda _, out: out.close(), sock=reserved, start_serving=listens)
        async with hang_up:
            with pytest.raises(grt.LinkError, match="was lost" if listens else "connection refused"):
                await record(url)
    assert len(pauses) + 1 == attempts and sum(pauses) < 5


@pytest.mark.parametrize("when", ["during a recording", "between recordings"])
def test_a_session_outlasts_the_restart_of_its_recorder(device, monkeypatch, when):
    monkeypatch.setenv("GRT_HOME", str(device.home))
    feeds, pauses = {"ids": np.arange(3)}, []
    with contextlib.ExitStack() as stack:
        first = stack.enter_context(recorder(device))

        def kill(*_):
            first.process.kill()
            first.process.wait()

        def restart_late(seconds):
            pauses.append(seconds)
            if len(pauses) == 10:
                stack.enter_context(recorder(device, "--port", first.port, name="again"))

        between_attempts(monkeypatch, restart_late)
        session = stack.enter_context(grt.Session(lookup_model(), server=first.url))
        if when == "between recordings":
            session.run(None, {"ids": np.arange(2)})
            kill()
        else:
            monkeypatch.setattr(relay._Relay, "_arrive", calling(kill, relay._Relay._arrive))
        expected = oracle(lookup_model(), feeds)
        assert_same_outputs(dict(zip(expected, session.run(None, feeds), strict=True)), expected)
    assert len(pauses) == 10


def calling(first, function):
    return lambda *arguments: first() or function(*arguments)


@pytest.fixture
def outer_tls(tmp_path):
    return gateway_tls(tmp_path)


async def test_wss_and_a_proxy_alone_and_together(running, outer_tls, monkeypatch):
    async with Wire(running.port).open(ssl=outer_tls[0]) as gateway, Proxy(running.port).open() as proxy:
        secure, login = f"wss://127.0.0.1:{gateway.port}", f"http://me:p%40ss@127.0.0.1:{proxy.port}"
        with pytest.raises(grt.LinkError, match=r"self.signed.*SSL_CERT_FILE"):
            await record(secure)
        for user in ("", "me:wrong@"):
            with pytest.raises(grt.LinkError, match="wants a valid password") as refused:
                await record(running.url, proxy=f"http://{user}127.0.0.1:{proxy.port}")
            assert "wrong" not in str(refused.value)
        monkeypatch.setenv("SSL_CERT_FILE", outer_tls[1])
        await record(running.url)
        reports = [await record(secure), await record(running.url, proxy=login)]
        assert proxy.request.startswith(b"CONNECT 127.0.0.1:%d " % running.port)
        proxy.target = gateway.port
        monkeypatch.setenv("GRT_PROXY", login)
        reports.append(await record(secure))
    assert [report["blocking_round_trips"] for report in reports] == [6, 6, 7]


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        (b"HTTP/1.1 403 Forbidden\r\n\r\n", r"would not connect to 127.0.0.1:\d+ \(HTTP 403\)"),
        (b"SSH-2.0-OpenSSH\r\n", "is not an HTTP proxy"),
        (b"", "is not an HTTP proxy"),
        (None, "cannot reach the proxy 127.0.0.1: connection refused"),
    ],
)
async def test_a_proxy_that_fails_is_named(running, answer, cause):
    requests = []

    async def refuse(reader, writer):
        requests.append(await reader.readuntil(b"\r\n\r\n"))
        writer.write(answer)
        writer.close()

    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        proxy = f"http://zoë:%E2%82%AC@127.0.0.1:{reserved.getsockname()[1]}"
        async with await asyncio.start_server(refuse, sock=reserved, start_serving=answer is not None):
            with pytest.raises(grt.LinkError, match=cause):
                await record(running.url, proxy=proxy)
    assert answer is None or base64.b64encode("zoë:€".encode()) in requests[0]


def test_a_useless_proxy_setting_is_named(home):
    for server, proxy, cause in (
        (None, "host:1", "--server"),
        ("ws://host", "socks5://host", "like http://"),
    ):
        with pytest.raises(grt.InputError, match=cause):
            RecordingProvider(home, server, proxy=proxy)


def is_unlocked(tee):
    return tee.invoke(BusAccess("read register", Reg.GPU_ID), BusValue).value == 0x60A00002


@pytest.mark.parametrize(("kind", "cause"), [("fault", "bus"), ("hang", "timed out")])
def test_a_failing_gpu_ends_a_recording_unsigned_and_unlocked(running, home, monkeypatch, kind, cause):
    monkeypatch.setenv("GRT_GPU_FAULT", f"{kind}:2")
    signed = running.count("signed")
    with RecordingProvider(home, running.url) as provider:
        with pytest.raises(grt.GpuError, match=f"(?i){cause}"):
            provider.record(tiny(), RecordOptions())
        assert is_unlocked(provider.tee) and running.count("signed") == signed
        assert provider.record(tiny(), RecordOptions()).report["attempts"] == 1


@pytest.fixture
def recording(running):
    return grt.record(small_network(0), server=running.url, chain=0)


@pytest.mark.parametrize("kind", ["fault", "hang"])
def test_a_session_outlives_a_failing_gpu(recording, monkeypatch, kind):
    monkeypatch.setenv("GRT_GPU_FAULT", f"{kind}:4")  # the set-up has two chains
    with grt.Session(small_network(0), recording=recording) as session:
        (first,) = session.run(None, FEEDS)
        with pytest.raises(grt.GpuError, match="replay stopped in layer 0"):
            session.run(None, FEEDS)
        assert is_unlocked(session._backend.provider.tee)
        np.testing.assert_array_equal(session.run(None, FEEDS)[0], first)


@pytest.mark.parametrize("timing", ["free", " Erratic"])
def test_a_session_replays_at_any_timing(recording, monkeypatch, timing):
    monkeypatch.setenv("GRT_GPU_TIMING", timing)
    monkeypatch.setenv("GRT_GPU_SEED", "7")
    with grt.Session(small_network(0), recording=recording) as session:
        for _ in range(20):
            assert_same_outputs({"y": session.run(None, FEEDS)[0]}, oracle(small_network(0), FEEDS))


@pytest.mark.parametrize(("name", "value"), [("GRT_GPU_TIMING", "fast"), ("GRT_GPU_SEED", "-1")])
def test_an_unknown_timing_or_seed_is_refused(home, monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    with pytest.raises(grt.InputError, match=f"{name} must be .*not '{value}'"):
        grt.record(small_network(0))


def test_a_session_recovers_on_the_call_after_its_tee_is_killed(recording):
    with grt.Session(small_network(0), recording=recording) as session:
        for _ in range(2):
            os.kill(session._backend.provider.tee.pid, signal.SIGKILL)
            assert_same_outputs({"y": session.run(None, FEEDS)[0]}, oracle(small_network(0), FEEDS))


async def test_a_tee_killed_while_recording_is_an_error_and_frees_its_worker(running, home):
    with RecordingProvider(home, running.url) as provider:
        slow = asyncio.create_task(
            asyncio.to_thread(provider.record, tiny(), RecordOptions("m", PRESETS["wifi"]))
        )
        await until(running.busy_workers)
        os.kill(provider.tee.pid, signal.SIGKILL)
        with pytest.raises(grt.GpuError, match="signal 9"):
            await slow
        await until(lambda: not running.busy_workers())


def test_a_full_disk_gets_no_half_file(running, device):
    mount = "mount -t tmpfs -o size=4k tmpfs full"
    (device.folder / "full").mkdir()
    apart = ("unshare", "--map-root-user", "--mount", "sh", "-c")
    with contextlib.suppress(FileNotFoundError):
        if not subprocess.run([*apart, mount], cwd=device.folder, capture_output=True).returncode:
            script = f'{mount}; "$@"; echo $?; ls -A full'
            words = (*commands.GRT, "record", "zoo:mnist", "-o", "full/r.grt", "--server", running.url)
            done = subprocess.run(
                [*apart, script, "sh", *words], cwd=device.folder, capture_output=True, text=True
            )
            assert done.stdout == "2\n" and "space" in done.stderr and "Traceback" not in done.stderr
            return
    pytest.skip("a small file system cannot be mounted here")
