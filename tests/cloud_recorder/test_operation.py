"""The recorder as an operator sees it: probes, logs, signals, faults, and a long day."""

import asyncio
import contextlib
import os
import random
import shutil
import signal
import socket
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import aiohttp
import pytest

import grt.recordings.provider
from gpushim.messages import Finished
from grt.home.folder import Home
from grt.home.policy_editor import revoke
from grt.recordings.recording import RecordOptions
from support.commands import WAIT_SECONDS, Device, descendants, is_running, wait_until
from support.paths import ROOT
from support.service import Phone, Wire, is_asleep, recorder, tiny, until

HAPROXY = shutil.which("haproxy", path=f"{os.environ['PATH']}:/usr/sbin")
DEPLOY = ROOT / "deploy"


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    with recorder(
        Device(tmp_path_factory.mktemp("operated")), stopped_clock=True, worker_seconds=2
    ) as running:
        yield running


@pytest.fixture
def phone(running):
    return Phone(running.device, os.urandom(4).hex())


async def test_a_recording_shows_in_the_metrics_and_the_log_but_its_model_does_not(running, phone):
    signed = running.count("signed")
    assert isinstance(await phone.record(running.url), Finished)
    failed = await phone.record(running.url, skeleton=tiny().replace(b"Tanh", b"Sssh"))
    assert "Sssh" in failed.reason
    assert (running.count("signed"), running.count("bad_request")) == (signed + 1, 1)

    device_id = phone.identity.id

    def endings():
        return [
            entry for entry in running.log() if entry["event"] == "ended" and entry["device"] == device_id
        ]

    wait_until(lambda: len(endings()) == 2)
    assert [entry["outcome"] for entry in endings()] == ["signed", "bad_request"]
    events = [
        entry["event"] for entry in running.log() if entry.get("recording") == endings()[0]["recording"]
    ]
    assert (events[0], events[-1]) == ("admitted", "ended")
    assert not any(word in f"{running.log()}{running.get('/metrics')}" for word in ("Sssh", "Tanh", "Gemm"))
    assert [running.get(path)[0] for path in ("/healthz", "/readyz", "/", "/other")] == [200, 200, 426, 404]


async def test_the_policy_reloads_and_a_broken_one_admits_nobody(running, phone):
    policy = running.device.home / "policy.toml"
    good = policy.read_text()
    policy.write_text("roots = [")
    assert (running.get("/readyz")[0], running.get("/healthz")[0]) == (503, 200)
    with pytest.raises(aiohttp.WSServerHandshakeError, match="503"):
        await phone.record(running.url)
    policy.write_text(good)
    assert isinstance(await phone.record(running.url), Finished)
    revoke(Home(running.device.home), phone.identity.id, False)
    assert (await phone.record(running.url)).blame == "trust"
    wait_until(
        lambda: {"admitting no device", "policy loaded"} <= {entry["event"] for entry in running.log()}
    )


@pytest.mark.parametrize(
    ("victim", "number", "cause"),
    [
        ("worker", signal.SIGKILL, "died"),
        ("worker", signal.SIGSTOP, "hung"),
        ("fork_server", signal.SIGKILL, "died"),
    ],
)
async def test_a_lost_worker_signs_nothing_leaves_nothing_and_harms_no_other(
    running, phone, victim, number, cause
):
    wait_until(lambda: not running.busy_workers())
    signed = running.count("signed")
    async with phone.call(running.url) as call:
        (family,) = await until(running.busy_workers)
        worker, _runner = family
        os.kill(worker if victim == "worker" else running.fork_server(), number)
        ending = asyncio.create_task(call.finish(obeying=False))
        while cause == "hung" and not (await asyncio.wait([ending], timeout=0.2))[0]:
            running.advance(2)
        failed = await ending
    assert f"worker {cause}" in failed.reason and (failed.retry_after, running.count("signed")) == (0, signed)
    wait_until(lambda: not any(map(is_running, family)))
    assert isinstance(await phone.record(running.url), Finished)


async def test_sigterm_lets_recordings_finish_and_admits_no_more(device):
    with recorder(device) as running:
        phone = Phone(device, "phone")
        async with phone.call(running.url) as call:
            await call.next_message()
            family = descendants(running.process.pid)
            running.process.terminate()
            await until(lambda: running.get("/readyz")[0] == 503)
            with pytest.raises(aiohttp.WSServerHandshakeError, match="503"):
                await phone.record(running.url)
            assert isinstance(await call.finish(), Finished)
        assert running.process.wait(WAIT_SECONDS) == 0 and not any(map(is_running, family))


async def test_draining_ends_in_time_and_a_full_log_stops_nothing(device):
    (device.folder / "serve.toml").write_text("port = 0\ndrain_seconds = 0.5\n")
    with (
        Path("/dev/full").open("w") as full,
        device.start("serve", "--config", "serve.toml", errors=full) as process,
        contextlib.ExitStack() as stack,
    ):
        stack.callback(process.kill)  # or a failure would wait for it for ever
        url = process.stdout.readline().split()[-1]
        phone = Phone(device, "phone")
        assert isinstance(await phone.record(url), Finished)
        async with phone.call(url, mode="m") as call:
            await call.next_message()
            process.terminate()
            assert await asyncio.to_thread(process.wait, 50) == 0  # less than the default of drain_seconds


async def test_after_many_recordings_and_cuts_the_server_is_as_it_began(device):
    """GRT_TEST_RECORDINGS=500 gives the long run."""
    total, rng = int(os.environ.get("GRT_TEST_RECORDINGS", 30)), random.Random(0)

    async def crowd(running, phone, count):
        async with Wire(running.port).open() as wire:
            for _ in range(2):
                await phone.record(wire.url)
            endings, shortest = [], wire.carried
            for number in range(count):
                wire.budgets = iter([None if number % 10 else rng.randrange(int(0.8 * shortest))])
                with contextlib.suppress(aiohttp.ClientError, ConnectionError):
                    endings.append(type(await phone.record(wire.url)))
                    shortest = min(shortest, wire.carried)
        assert endings == [Finished] * (count - count // 10)

    def holdings(running):
        pids = (running.process.pid, running.fork_server())
        return [len(list(Path(f"/proc/{pid}/fd").iterdir())) for pid in pids], len(descendants(pids[0]))

    def at_rest(running):
        """The fork server has started both warm workers, and the server has taken them over."""
        wait_until(lambda: len(descendants(running.process.pid)) == 3)
        seen = []

        def is_steady():
            running.catch_up()
            wait_until(lambda: is_asleep(running.process.pid) and is_asleep(running.fork_server()))
            seen.append(holdings(running))
            return seen[-15:] == seen[-1:] * 15

        wait_until(is_steady)
        return seen[-1]

    with recorder(device, per_device_minute=10**6) as running:
        phone, before = Phone(device, "phone"), at_rest(running)
        await crowd(running, phone, 10)  # allocators and threads find their size
        memory = running.memory("VmRSS")
        await crowd(running, phone, total)
        wait_until(lambda: at_rest(running) == before)
        print(f"descriptors and processes {before}; memory {memory} to {running.memory('VmRSS')}")
        assert running.memory("VmRSS") - memory < 4 << 20
        assert running.metric("grt_recordings_running") == running.metric("grt_recordings_queued") == 0


@pytest.mark.skipif(not HAPROXY, reason="HAProxy is not installed")
def test_behind_haproxy_a_killed_replica_costs_no_recording_and_histories_are_shared(device):
    with contextlib.ExitStack() as stack:
        Home(device.home).ensure()
        doomed, survivor = (stack.enter_context(recorder(device, name=name)) for name in ("one", "two"))
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        addresses = {
            f"GRT_REPLICA_{n}": f"127.0.0.1:{replica.port}" for n, replica in enumerate((doomed, survivor), 1)
        }
        balancer = subprocess.Popen(
            [HAPROXY, "-db", "-f", DEPLOY / "haproxy.cfg"],
            env={"GRT_LISTEN": f"fd@{listener.fileno()}", **addresses},
            pass_fds=[listener.fileno()],
            stderr=subprocess.DEVNULL,
        )
        stack.enter_context(balancer)
        stack.callback(balancer.kill)
        home, url = Home(device.home), f"ws://127.0.0.1:{listener.getsockname()[1]}"

        with grt.recordings.provider.RecordingProvider(home, doomed.url) as first:
            assert first.record(tiny(), RecordOptions()).report["blocking_round_trips"] > 20
        clients = [
            stack.enter_context(grt.recordings.provider.RecordingProvider(home, url)) for _ in range(4)
        ]

        killed = threading.Event()

        def hold(*_):
            """So that no recording can end before the replica is killed."""
            killed.wait(WAIT_SECONDS)

        def record_some(client):
            modes = ("m", "pipelined", "m")
            return [client.record(tiny(), RecordOptions(mode), hold).report for mode in modes]

        wait_until(lambda: not doomed.busy_workers())
        with ThreadPoolExecutor(len(clients)) as pool:
            futures = [pool.submit(record_some, client) for client in clients]
            wait_until(doomed.busy_workers)
            doomed.process.kill()
            killed.set()
            reports = [report for future in futures for report in future.result()]
        assert max(report["attempts"] for report in reports) > 1
        assert {report["blocking_round_trips"] for report in reports[1::3]} == {5}
        assert survivor.count("signed") >= len(clients) * 2
