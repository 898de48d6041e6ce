"""Each of the recorder's limits, just below and just above. Those on a worker's cost are in test_worker."""

import asyncio
import contextlib
import os
import socket

import aiohttp
import numpy as np
import pytest
from msgspec.structs import replace
from onnx import helper

import grt_models
from gpushim import messages
from gpushim.messages import Finished, RecordingPlan, Request
from gpushim.websocket import MAX_MESSAGE_SIZE
from gpustack import skeleton
from support.commands import WAIT_SECONDS, Device, descendants
from support.loopback import TracedGpu, hello_for, skeleton_of
from support.networks import graph_model
from support.service import Phone, cpu_seconds, recorder, tiny, until

NODES, SKELETON_KIB, MESSAGE_KIB = 30, 2, 64
MOMENT = 1 / 16  # of a second, so that sums of them are exact


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    sizes = {"nodes": NODES, "skeleton_kib": SKELETON_KIB, "message_kib": MESSAGE_KIB, "gpu_memory_mib": 1}
    crowd = {"workers": 2, "queue": 1, "queue_seconds": 2, "per_device": 2, "handshakes": 4}
    with recorder(Device(tmp_path_factory.mktemp("small")), stopped_clock=True, **sizes, **crowd) as running:
        yield running


@pytest.fixture(scope="module")
def hasty(tmp_path_factory):
    times = {"handshake_seconds": 2, "idle_seconds": 3, "recording_seconds": 6, "per_device_minute": 3}
    with recorder(Device(tmp_path_factory.mktemp("hasty")), stopped_clock=True, **times) as running:
        yield running


def phones(running, count):
    return [Phone(running.device, os.urandom(4).hex()) for _ in range(count)]


def relus(count, width=4):
    nodes = [helper.make_node("Relu", [str(n)], [str(n + 1)]) for n in range(count)]
    return skeleton_of(graph_model(nodes, {"0": np.zeros(width, np.float32)}, [str(count)]))


def skeleton_of_size(size):
    plan = skeleton.decode(tiny())
    padded = (skeleton.encode(replace(plan, input_spec=bytes(extra))) for extra in range(size))
    return next(encoded for encoded in padded if len(encoded) == size)


def history_for_hello_of(size):
    shorter = len(
        messages.encode(hello_for(TracedGpu(), Request(tiny(), "pipelined", history=bytes(1000))), False)
    )
    return {"history": bytes(1000 + size - shorter)}


SIZES = {
    "31 nodes": lambda over: {"skeleton": relus(NODES + over)},
    "2,049 bytes of skeleton": lambda over: {"skeleton": skeleton_of_size(1024 * SKELETON_KIB + over)},
    "bytes of tensors": lambda over: {"skeleton": relus(1, (1 << 17) - 16 * (1 - over))},
    "limit of 64 KiB": lambda over: history_for_hello_of(1024 * MESSAGE_KIB + over),
}


@pytest.mark.parametrize("cause", SIZES)
async def test_a_limit_on_size(small, cause):
    (phone,) = phones(small, 1)
    assert isinstance(await phone.record(small.url, **SIZES[cause](0)), Finished)
    with small.capped():
        failed = await phone.record(small.url, **SIZES[cause](1))
    assert (failed.blame, failed.retry_after) == ("input", None) and cause in failed.reason


async def test_a_message_far_above_the_limit_is_never_held(small):
    with small.capped():
        failed = await phones(small, 1)[0].record(small.url, history=bytes(60 << 20))
    assert "limit of 64 KiB" in failed.reason and small.memory("VmHWM") - small.memory("VmRSS") < 30 << 20


async def test_a_websocket_message_above_its_limit_ends_the_connection(small):
    async def outcome_of(size):
        before = small.count("link_lost"), small.count("bad_request")
        async with aiohttp.ClientSession() as http, http.ws_connect(small.url) as connection:
            await connection.send_bytes(bytes(size))
            await until(lambda: (small.count("link_lost"), small.count("bad_request")) != before)
        return "read" if small.count("bad_request") > before[1] else "cut"

    with small.capped():
        assert [await outcome_of(MAX_MESSAGE_SIZE + over) for over in (0, 1)] == ["read", "cut"]


async def test_a_device_receives_a_heartbeat_while_its_request_is_on_its_way(small):
    async with aiohttp.ClientSession() as http:
        connection = await http.ws_connect(small.url, autoping=False)
        small.advance(1)
        assert (await connection.receive(WAIT_SECONDS)).type is aiohttp.WSMsgType.PONG


async def test_workers_and_the_queue(small):
    first, second, third, fourth = phones(small, 4)
    await until(lambda: not small.metric("grt_recordings_running"))
    async with first.call(small.url) as running, second.call(small.url) as silent:
        assert [type(await call.next_message()) for call in (running, silent)] == [
            RecordingPlan,
            RecordingPlan,
        ]
        async with third.call(small.url) as waiting:
            await until(lambda: small.metric("grt_recordings_queued") == 1)
            with small.capped(), pytest.raises(aiohttp.WSServerHandshakeError) as busy:
                await fourth.record(small.url)
            assert busy.value.status == 503 and int(busy.value.headers["Retry-After"]) >= 1
            small.advance(2 - MOMENT)
            assert small.metric("grt_recordings_queued") == 1
            small.advance(MOMENT)
            late = await waiting.finish()
            assert "no worker came free" in late.reason and late.retry_after >= 1
        async with fourth.call(small.url) as next_in_line:
            await until(lambda: small.metric("grt_recordings_queued") == 1)
            await running.send(b"nonsense")
            assert isinstance(await next_in_line.finish(), Finished), "though one worker is held"


async def test_one_devices_recordings_at_once(small):
    (phone,) = phones(small, 1)
    await until(lambda: not small.metric("grt_recordings_running"))
    async with phone.call(small.url) as first, phone.call(small.url) as second:
        assert [type(await call.next_message()) for call in (first, second)] == [RecordingPlan, RecordingPlan]
        with small.capped():
            third = await phone.record(small.url)
        assert "2 recordings under way" in third.reason and third.retry_after >= 1
        assert isinstance(await first.finish(), Finished)
        assert isinstance(await phone.record(small.url), Finished)


def is_closed(connection, seconds):
    connection.settimeout(seconds)
    try:
        return connection.recv(1) == b""
    except TimeoutError:
        return False
    except ConnectionError:
        return True


async def test_silent_unknown_peers_are_cut_oldest_first(small):
    (phone,) = phones(small, 1)
    with contextlib.ExitStack() as stack:

        def unknown_peer():
            return stack.enter_context(socket.create_connection(("127.0.0.1", small.port)))

        first = [unknown_peer() for _ in range(4)]
        assert not is_closed(first[0], 0.3)
        with small.capped():
            unknown_peer()
            assert is_closed(first[0], WAIT_SECONDS) and not is_closed(first[1], 0.1)
            crowd = [unknown_peer() for _ in range(200)]
            assert is_closed(crowd[-5], WAIT_SECONDS)
        assert isinstance(await phone.record(small.url), Finished)


@pytest.mark.parametrize(("pause", "served"), [(2 - MOMENT, True), (2, False)])
def test_the_limit_on_a_handshakes_time(hasty, pause, served):
    with hasty.capped(), socket.create_connection(("127.0.0.1", hasty.port), WAIT_SECONDS) as slow_peer:
        slow_peer.sendall(b"GET /healthz HTTP/1.1\r\n")
        hasty.advance(1)
        slow_peer.sendall(b"Host: x\r\n")
        hasty.advance(pause - 1)
        if served:
            slow_peer.sendall(b"\r\n")
            assert b"200" in slow_peer.recv(100)
        else:
            assert is_closed(slow_peer, WAIT_SECONDS)


@pytest.mark.parametrize(
    ("pauses", "ending"),  # with a heartbeat between each two
    [
        ([3 - MOMENT], "signed"),
        ([3], "nothing for 3 s"),
        ([2, 2, 2 - MOMENT], "signed"),
        ([2, 2, 2], "limit of 6 s"),
    ],
)
async def test_the_limits_on_silence_and_on_a_recordings_time(hasty, pauses, ending):
    with hasty.capped():
        async with phones(hasty, 1)[0].call(hasty.url) as call:
            await call.next_message()
            for number, pause in enumerate(pauses):
                if number:
                    await call.socket.pong()
                hasty.advance(pause)
            assert ending in getattr(await call.finish(), "reason", "signed")


async def test_a_device_that_stays_after_its_recording_is_cut_when_it_falls_silent(hasty):
    """As if the recording were still on its way."""
    async with phones(hasty, 1)[0].call(hasty.url) as call:
        assert isinstance(await call.finish(), Finished)
        await call.socket.pong()
        hasty.advance(3 - MOMENT)
        assert hasty.metric("grt_handshakes") == 2, "the device, and this request for metrics"
        hasty.advance(MOMENT)
        with pytest.raises(ConnectionError):
            await call.next_message()


async def test_the_limit_on_one_devices_recordings_in_a_minute(hasty):
    (phone,) = phones(hasty, 1)
    with hasty.capped():
        for _ in range(3):
            assert isinstance(await phone.record(hasty.url), Finished)
            hasty.advance(5)
        refused = await phone.record(hasty.url)
        assert "3 recordings in a minute" in refused.reason and refused.retry_after == 45
        hasty.advance(45 - MOMENT)
        assert (await phone.record(hasty.url)).retry_after == 1
        hasty.advance(MOMENT)
        assert isinstance(await phone.record(hasty.url), Finished)


async def test_a_large_model_does_not_hold_up_the_event_loop(device):
    with recorder(device, stopped_clock=True, worker_seconds=2) as running:
        large = skeleton_of(grt_models.chain(3000))
        async with Phone(device, "phone").call(running.url, skeleton=large) as call:
            compiled = asyncio.create_task(call.next_message())
            await until(lambda: running.metric("grt_recordings_running"))
            assert running.get("/healthz")[0] == 200 and not compiled.done()
            # The clock follows the workers' CPU time, as it would on an idle machine.
            workers = list(descendants(running.fork_server()))
            spent = sum(map(cpu_seconds, workers))
            while not (await asyncio.wait([compiled], timeout=0.1))[0]:
                before, spent = spent, sum(map(cpu_seconds, workers))
                running.advance(min(spent - before, 1))
            assert isinstance(await compiled, RecordingPlan), "compiling is no hang"
