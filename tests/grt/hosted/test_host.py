"""`grt host` as its operator sees it: settings, probes, limits, faults and draining."""

import asyncio
import contextlib
import json
import os
import shutil
import signal
import socket

import aiohttp
import numpy as np
import onnx
import pytest
from onnx import helper

from client_tee.protocol import party_messages as messages
from gpushim.websocket import MAX_MESSAGE_SIZE
from grt.errors import GpuError, InputError, LinkError, Transient, TrustError
from grt.home.folder import Home
from grt.hosted import link, owner
from grt.hosted.errors import HostBusy, NotAdmitted, NotReleased
from grt.hosted.host import rate_limit
from grt.hosted.host.settings import READER, HostSettings
from grt.recordings.remote.endpoint import Route
from grt.sealed import Sampling
from grt.sealed.model_file import HostedFile
from grt_trust.errors import Malformed
from support.commands import WAIT_SECONDS, descendants, is_running, wait_until
from support.host_operator import hosting, until
from support.hosting import Parties, tiny_chat_model
from support.networks import graph_model

WIDTH = 1024
COLUMN = np.arange(512, dtype=np.float32)[:, None]  # so that an answer has 2 MiB


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    """The parties, with a hidden model whose answers are far larger than its requests."""
    world = Parties(tmp_path_factory.mktemp("host"))
    feeds = {"x": np.zeros((1, WIDTH), np.float32)}
    model = graph_model([helper.make_node("Mul", ["x", "w"], ["y"])], feeds, weights={"w": COLUMN})
    onnx.save(model, world.folder / "outer.onnx")
    world.sealed = world.seal(world.folder / "outer.onnx", "--hide-architecture")
    return world


@pytest.fixture
def nowhere():
    """The address of a port that is reserved, and refuses connections."""
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield f"ws://127.0.0.1:{reserved.getsockname()[1]}"


@pytest.fixture(scope="module")
def shared_host(world):
    limits = {"connections": 3, "handshakes": 8, "handshakes_per_second": 10_000, "backlog_mib": 8}
    with hosting(world.host, world.sealed, **limits) as host:
        yield host


@pytest.fixture
def host(world, shared_host):
    """The shared host, with its model released and no connection."""
    if shared_host.status()["phase"] != "ready":
        world.release(shared_host.url, world.sealed, "alice", "bob")
    wait_until(lambda: not shared_host.metric("grt_host_connections_admitted"))
    return shared_host


@contextlib.asynccontextmanager
async def user(world, host, name="alice"):
    client = world.client(host.url, name)
    await client.connect()
    try:
        yield client
    finally:
        await client.close()


async def assert_served(client, value=3):
    x = np.full((1, WIDTH), value, np.float32)
    assert await client.infer(x.tobytes()) == (x * COLUMN).tobytes()


@contextlib.asynccontextmanager
async def bare_link(world, host, name="bob"):
    """An admitted connection that is read only when the test says so."""
    route, party = Route.to_host(host.url), world.parties[name]
    async with link.connect(route, party, as_owner=False, allow_unconfined=True) as tee:
        await tee.expect(messages.Welcome)
        yield tee


async def ask_without_reading(tee, count):
    for number in range(1, count + 1):
        await tee.send(messages.Infer(number, np.full(WIDTH, number, np.float32).tobytes(), False, None))


async def read_to_the_end(websocket):
    async with asyncio.timeout(WAIT_SECONDS):
        async for _ in websocket:
            pass


def test_it_is_ready_only_once_the_model_is_released(world, shared_host):
    host, digest = shared_host, HostedFile(world.sealed).digest
    assert host.status() == {"phase": "waiting", "model": digest, "owner": "owner", "local_recorder": True}
    assert (host.get("/healthz"), host.get("/readyz")) == ((200, "ok\n"), (503, "waiting\n"))
    assert host.get("/channel")[0] == 426 and "`grt proxy`" in host.get("/")[1]
    assert "`grt proxy`" in json.loads(host.get("/v1/models")[1])["error"]["message"]
    world.release(host.url, world.sealed, "alice", "bob")
    assert host.get("/readyz") == (200, "ready\n")
    assert host.metric("grt_host_phase", grt_host_phase="ready") == 1
    host.logged("model loaded")
    assert any("hidden architecture" in entry["event"] for entry in host.log() if entry["level"] == "warning")


async def test_metrics_count_and_neither_they_nor_the_log_name_a_user_or_an_operator(world, host):
    requests, sent = host.metric("grt_host_requests_total"), host.metric("grt_host_sent_bytes_total")
    async with user(world, host) as alice:
        await assert_served(alice)
        assert host.metric("grt_host_connections_admitted") == 1
    assert host.metric("grt_host_requests_total") == requests + 1
    assert 2 << 20 < host.metric("grt_host_sent_bytes_total") - sent < 3 << 20
    shown = json.dumps(host.log()) + host.get("/metrics")[1]
    assert not [word for word in ("alice", world.owner.known()["alice"], "Mul") if word in shown]


async def test_the_owner_gets_in_when_users_have_filled_the_connections(world, host):
    async with user(world, host) as alice, user(world, host), user(world, host, "bob") as bob:
        with pytest.raises(HostBusy, match="as many connections as it allows"):
            await world.client(host.url, "bob").connect()
        await world.release_async(host.url, world.sealed, world.terms("alice"))
        await assert_served(alice)
        await until(lambda: host.metric("grt_host_connections_admitted") == 2)
        with pytest.raises(NotAdmitted):
            await assert_served(bob)
    await world.release_async(host.url, world.sealed, world.terms("alice", "bob"))


async def test_silent_strangers_cut_each_other_and_no_user(world, host):
    async with user(world, host) as alice, aiohttp.ClientSession() as http:
        strangers = [await http.ws_connect(f"{host.url}/channel") for _ in range(20)]
        await asyncio.gather(*map(read_to_the_end, strangers[:12]))
        assert host.metric("grt_host_handshakes") <= 8
        async with user(world, host, "bob") as bob:
            await asyncio.gather(assert_served(alice), assert_served(bob))
        assert alice.connections == 1


@pytest.mark.parametrize(
    "garbage", [b"\x16\x03\x03\x00\x04junk", "text", bytes(MAX_MESSAGE_SIZE + 2)], ids=len
)
async def test_garbage_ends_only_its_own_connection(world, host, garbage):
    async with user(world, host) as alice, aiohttp.ClientSession() as http:
        stranger = await http.ws_connect(f"{host.url}/channel")
        with contextlib.suppress(ConnectionError):
            await (stranger.send_str if isinstance(garbage, str) else stranger.send_bytes)(garbage)
        await read_to_the_end(stranger)
        await assert_served(alice)
        assert alice.connections == 1


async def test_a_flood_is_read_no_faster_than_the_tee_takes_it(world, host):
    async def flood(websocket):
        for _ in range(256):
            await websocket.send_bytes(bytes(MAX_MESSAGE_SIZE))

    memory, received = (
        host.metric("process_resident_memory_bytes"),
        host.metric("grt_host_received_bytes_total"),
    )
    async with aiohttp.ClientSession() as http:
        with host.tee_paused(), pytest.raises(TimeoutError):
            await asyncio.wait_for(flood(await http.ws_connect(f"{host.url}/channel")), 1)
        async with user(world, host) as alice:
            assert host.metric("process_resident_memory_bytes") < memory + (16 << 20)
            await assert_served(alice)
    assert host.metric("grt_host_received_bytes_total") - received < 128 << 10


async def test_a_user_who_does_not_read_is_cut_and_holds_up_nobody(world, host):
    slow = host.ended("slow")
    async with user(world, host) as alice, bare_link(world, host) as bob:
        with host.tee_paused():
            await ask_without_reading(bob, 24)
        await assert_served(alice)
        await until(lambda: host.ended("slow") == slow + 1)
        await assert_served(alice)
        assert (alice.connections, host.metric("grt_host_backlog_bytes")) == (1, 0)


async def test_a_dismissed_user_gets_its_answers_and_then_the_reason(world, host):
    requests = host.metric("grt_host_requests_total")
    async with bare_link(world, host) as bob:
        await ask_without_reading(bob, 3)
        await until(lambda: host.metric("grt_host_requests_total") == requests + 3)
        await world.release_async(host.url, world.sealed, world.terms("alice"))
        for number in (1, 2, 3):
            assert (await bob.receive()).record == (np.full(WIDTH, number, np.float32) * COLUMN).tobytes()
        with pytest.raises(NotAdmitted):
            await bob.receive()
    await world.release_async(host.url, world.sealed, world.terms("alice", "bob"))


async def test_a_dead_tee_is_replaced_and_waits_for_a_release(world, host):
    async with bare_link(world, host) as bob:
        os.kill(host.tee_pid(), signal.SIGKILL)
        with pytest.raises(Transient, match="was lost"):
            await bob.receive()
    assert "signal 9" in host.logged("the TEE was lost")["reason"]
    await until(lambda: host.status()["phase"] == "waiting")
    with pytest.raises(NotReleased):
        await world.client(host.url, "alice").connect()
    await world.release_async(host.url, world.sealed, world.terms("alice", "bob"))
    async with user(world, host) as alice:
        await assert_served(alice)
    assert host.metric("grt_host_tees_lost_total") == 1


async def test_sigterm_delivers_the_answers_and_refuses_new_connections(world, host, nowhere):
    """The recorder is unreachable, so this host must load the recording that the shared one has cached."""
    with hosting(world.host, world.sealed, server=nowhere) as second:
        assert second.status()["local_recorder"] is False
        await world.release_async(second.url, world.sealed, world.terms("alice", "bob"))
        family = descendants(second.process.pid)
        async with bare_link(world, second) as bob:
            await ask_without_reading(bob, 12)
            await until(lambda: second.metric("grt_host_requests_total") == 12)
            second.process.terminate()
            await until(lambda: second.get("/readyz") == (503, "draining\n"))
            with pytest.raises(Transient, match="busy or not ready"):
                await world.client(second.url, "alice").connect()
            for number in range(1, 13):
                assert (await bob.receive()).record == (np.full(WIDTH, number, np.float32) * COLUMN).tobytes()
        assert await asyncio.to_thread(second.process.wait, WAIT_SECONDS) == 0
        assert second.log()[-1]["event"] == "stopped" and not any(map(is_running, family))


def test_the_cache_lists_and_prunes_the_sealed_recording(world, host):
    (entry,) = world.host.report("cache", "list")["recordings"]
    assert (entry["model"], entry["inputs"]) == ("model.sealed", "sealed, for `grt host`")
    assert world.host.report("cache", "prune", "--model", world.sealed)["removed"] == 1
    assert not list(Home(world.host.home).recordings.iterdir())


def test_settings_come_from_a_file_variables_and_flags():
    file = ("host.toml", b'format = 1\nqueue = 1\nper_user = 1\nserver = "ws://a"\nengine = "numpy"\n')
    environment = {"GRT_HOST_QUEUE": "2", "GRT_HOST_PER_USER": "2", "GRT_SERVE_PORT": "9"}
    chosen = READER.gather(file, environment, {"queue": "3"})
    assert chosen == HostSettings(port=8471, queue=3, per_user=2, server="ws://a", engine="numpy")
    with pytest.raises(Malformed, match=r"no setting GRT_HOST_WORKERS; `grt host --help`"):
        READER.gather(None, {"GRT_HOST_WORKERS": "1"}, {})
    with pytest.raises(Malformed, match="--server must be an address"):  # It must not mean a local recorder.
        READER.gather(None, {}, {"server": ""})


def test_a_rate_limit_allows_a_burst_and_then_its_rate(monkeypatch):
    now = 100.0
    monkeypatch.setattr(rate_limit.time, "monotonic", lambda: now)
    limit, delays = rate_limit.RateLimit(4), []
    for _ in range(8):
        delays.append(limit.delay())
        limit.spend()
    assert delays == [0, 0, 0, 0, 0, 0.25, 0.5, 0.75]
    now += 1000  # A long quiet saves up no more than one burst.
    limit.spend(6)
    assert limit.delay() == 0.5


@pytest.mark.slow
def test_what_cannot_be_hosted_is_refused_at_the_start(world, device, nowhere):
    def refusal(*words, **env):
        return device.refusal(2, "host", *words, *(() if "--port" in words else ("--port", 0)), **env)

    Home(device.home).ensure(maker=world.host.home, recorder=False)
    assert "no recorder's key" in refusal(world.sealed)
    assert "is not a sealed model" in refusal(world.folder / "outer.onnx")
    assert "no regular file" in refusal(world.folder)
    assert "cannot read" in refusal("missing.sealed")
    assert "not a recorder's address" in refusal(world.sealed, "--server", nowhere.replace("ws", "ftp"))
    assert "warp" in refusal(world.sealed, "--server", nowhere, "--engine", "warp")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "cannot listen" in refusal(world.sealed, "--port", taken.getsockname()[1])
    feeds, weights = {"x": np.zeros(1, np.float32)}, {"w": np.arange(1 << 19, dtype=np.float32)}
    onnx.save(
        graph_model([helper.make_node("Mul", ["x", "w"], ["y"])], feeds, weights=weights),
        device.folder / "m.onnx",
    )
    large = world.seal(device.folder / "m.onnx", name="large")
    assert "GRT_SECURE_MEMORY" in refusal(large, GRT_SECURE_MEMORY="1")


@pytest.mark.slow
async def test_a_draining_host_refuses_requests_on_open_connections(world):
    sealed = world.seal(f"hf:{tiny_chat_model(world.folder / 'chat')}", "--conversations", 2, name="chat")
    with hosting(world.host, sealed, drain_seconds=WAIT_SECONDS) as host:
        await world.release_async(host.url, sealed, world.terms("alice", "bob"))
        async with user(world, host) as alice, bare_link(world, host) as bob:
            async with alice.generate([1, 2], 200, Sampling(), pad=messages.MAX_PAD) as answer:
                tokens = await anext(aiter(answer))
                with host.tee_paused():
                    host.process.terminate()
                    await until(lambda: host.get("/readyz")[0] == 503)
                    settings, seed = (array.tobytes() for array in Sampling().inputs().values())
                    await bob.send(messages.Generate(1, bytes(4), 1, settings, seed, b"", 1))
                refusal = await bob.receive()
                assert (refusal.cause, "shutting down" in refusal.reason) == ("busy", True)
                tokens += [token async for more in answer for token in more]
            assert (len(tokens), answer.ending) == (200, "length")
        assert await asyncio.to_thread(host.process.wait, WAIT_SECONDS) == 0


@pytest.mark.slow
async def test_each_wait_has_its_limit(world):
    limits = {"idle_seconds": 3, "handshake_seconds": 8, "tee_seconds": 10, "handshakes_per_second": 2}
    with hosting(world.host, world.sealed, **limits) as host:
        async with aiohttp.ClientSession() as http:
            silent = await http.ws_connect(f"{host.url}/channel", autoping=False)
            heard = [message.type async for message in silent]
            assert aiohttp.WSMsgType.PONG in heard
            await until(lambda: host.ended("silent") == 1)
            lingering = await http.ws_connect(f"{host.url}/channel", autoping=False)
            with contextlib.suppress(ConnectionError):
                async for _ in lingering:
                    await lingering.pong()
            await until(lambda: host.ended("not_admitted") == 1)
            crowd = await asyncio.gather(
                *(http.ws_connect(f"{host.url}/channel") for _ in range(40)), return_exceptions=True
            )
            refused = [each for each in crowd if isinstance(each, aiohttp.WSServerHandshakeError)]
            assert 0 < len(refused) <= 32 and all(each.headers["Retry-After"] for each in refused)
        with host.tee_paused():
            assert "--tee-seconds" in host.logged("the TEE was lost")["reason"]
        wait_until(lambda: host.status()["phase"] == "waiting")


@pytest.mark.slow
async def test_a_failed_load_is_told_to_the_owner_and_another_release_works(world, tmp_path):
    other = world.seal(world.folder / "outer.onnx", name="other")
    with hosting(world.host, path := shutil.copy(world.sealed, tmp_path)) as host:
        shutil.copy(other, path)
        with pytest.raises(InputError, match="replaced by another model"):
            await world.release_async(host.url, world.sealed, world.terms("alice"))
        assert "replaced" in host.logged("the model was not loaded")["reason"]
        assert host.status()["phase"] == "waiting"
        shutil.copy(world.sealed, path)
        await world.release_async(host.url, world.sealed, world.terms("alice"))
        async with user(world, host) as alice:
            await assert_served(alice)


@pytest.mark.slow
async def test_a_load_that_waits_for_its_recorder_holds_up_no_later_release_and_no_shutdown(world):
    sealed = world.seal(world.folder / "outer.onnx", name="unrecorded")
    with socket.create_server(("127.0.0.1", 0)) as mute:
        mute.settimeout(WAIT_SECONDS)
        server = f"ws://127.0.0.1:{mute.getsockname()[1]}"
        with hosting(world.host, sealed, {"GRT_RETRY_SECONDS": "3600"}, server=server) as host:
            withdrawn = asyncio.create_task(world.release_async(host.url, sealed, world.terms("bob")))
            with (await asyncio.to_thread(mute.accept))[0]:
                route = Route.to_host(host.url)
                async with link.connect(route, world.owner, as_owner=True, allow_unconfined=True) as tee:
                    await owner.withdraw(tee)
                with pytest.raises(TrustError, match="withdrawn"):
                    await withdrawn
                releasing = asyncio.create_task(world.release_async(host.url, sealed, world.terms("alice")))
                await until(lambda: host.status()["phase"] == "loading")
            with (await asyncio.to_thread(mute.accept))[0]:
                assert host.get("/readyz") == (503, "loading\n")
                assert host.metric("grt_host_loads_total", outcome="failed") == 0
                host.process.terminate()
                assert await asyncio.to_thread(host.process.wait, WAIT_SECONDS) == 0
            with pytest.raises(LinkError):
                await releasing
            assert host.log()[-1]["event"] == "stopped"


@pytest.mark.slow
async def test_a_gpu_fault_costs_the_connections_and_brings_a_new_tee(world):
    with hosting(world.host, world.sealed, {"GRT_GPU_FAULT": "fault:6"}) as host:
        first = host.tee_pid()
        await world.release_async(host.url, world.sealed, world.terms("alice"))
        async with user(world, host) as alice:
            with pytest.raises((Transient, GpuError)):
                for _ in range(6):
                    await assert_served(alice)
        host.logged("the TEE was lost")
        wait_until(lambda: host.status()["phase"] == "waiting")
        assert host.tee_pid() != first and not is_running(first)


@pytest.mark.slow
async def test_memory_stays_flat_over_thousands_of_connections(world, host):
    async def churn(count):
        async with aiohttp.ClientSession() as http:
            for number in range(count):
                if number % 10:
                    async with http.ws_connect(f"{host.url}/channel") as stranger:
                        await stranger.send_bytes(bytes(20_000))
                        await stranger.receive()
                else:
                    async with user(world, host):
                        pass
        return [host.metric(f"{each}process_resident_memory_bytes") for each in ("", "grt_host_tee_")]

    before, after = await churn(500), await churn(2000)
    assert max(np.subtract(after, before)) < 8 << 20, (before, after)
    await until(lambda: host.metric("process_open_fds") < 30)
