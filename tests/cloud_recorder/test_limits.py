"""Each of the recorder's limits, just below and just above. Those on a worker's cost are in test_worker."""

import asyncio
import contextlib
import os
import socket
import time

import aiohttp
import numpy as np
import pytest
from msgspec.structs import replace
from onnx import helper

import models
from gpushim import messages
from gpushim.carrier import MAX_CARRIED
from gpushim.messages import Finished, Plan, Request
from gpustack import skeleton
from support.commands import Device
from support.loopback import TracedGpu, hello_for, skeleton_of
from support.networks import graph_model
from support.service import Phone, recorder, tiny, until

NODES, SKELETON_KIB, MESSAGE_KIB = 30, 2, 64


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    sizes = {"nodes": NODES, "skeleton_kib": SKELETON_KIB, "message_kib": MESSAGE_KIB, "gpu_memory_mib": 1}
    crowd = {"workers": 2, "queue": 1, "queue_seconds": 2, "per_device": 2, "handshakes": 4}
    with recorder(Device(tmp_path_factory.mktemp("small")), **sizes, **crowd) as running:
        yield running


@pytest.fixture(scope="module")
def hasty(tmp_path_factory):
    times = {"handshake_seconds": 2, "idle_seconds": 3, "recording_seconds": 6, "per_device_minute": 3}
    with recorder(Device(tmp_path_factory.mktemp("hasty")), **times) as running:
        yield running


def phones(running, count):
    return [Phone(running.device, os.urandom(4).hex()) for _ in range(count)]


def relus(count, width=4):
    nodes = [helper.make_node("Relu", [str(n)], [str(n + 1)]) for n in range(count)]
    return skeleton_of(graph_model(nodes, {"0": np.zeros(width, np.float32)}, [str(count)]))


def skeleton_of_size(size):
    plan = skeleton.decode(tiny())
    padded = (skeleton.encode(replace(plan, signature=bytes(extra))) for extra in range(size))
    return next(each for each in padded if len(each) == size)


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
def test_a_limit_on_size(small, cause):
    (phone,) = phones(small, 1)
    assert isinstance(asyncio.run(phone.record(small.url, **SIZES[cause](0))), Finished)
    with small.capped():
        failed = asyncio.run(phone.record(small.url, **SIZES[cause](1)))
    assert (failed.blame, failed.retry_after) == ("input", None) and cause in failed.reason


def test_a_message_far_above_the_limit_is_never_held(small):
    with small.capped():
        failed = asyncio.run(phones(small, 1)[0].record(small.url, history=bytes(60 << 20)))
    assert "limit of 64 KiB" in failed.reason and small.memory("VmHWM") - small.memory("VmRSS") < 30 << 20


def test_a_websocket_message_above_its_limit_ends_the_connection(small):
    async def outcome_of(size):
        before = small.count("link_lost"), small.count("bad_request")
        async with aiohttp.ClientSession() as http, http.ws_connect(small.url) as connection:
            await connection.send_bytes(bytes(size))
            await until(lambda: (small.count("link_lost"), small.count("bad_request")) != before)
        return "read" if small.count("bad_request") > before[1] else "cut"

    with small.capped():
        assert [asyncio.run(outcome_of(MAX_CARRIED + over)) for over in (0, 1)] == ["read", "cut"]


def test_a_device_hears_a_heartbeat_while_its_request_is_on_its_way(small):
    async def first_word():
        async with aiohttp.ClientSession() as http:
            return await (await http.ws_connect(small.url, autoping=False)).receive(10)

    assert asyncio.run(first_word()).type is aiohttp.WSMsgType.PONG


def test_workers_and_the_queue(small):
    async def crowd(first, second, third, fourth):
        await until(lambda: not small.metric("grt_recordings_running"))
        async with first.call(small.url) as running, second.call(small.url) as silent:
            assert [type(await call.hear()) for call in (running, silent)] == [Plan, Plan]
            async with third.call(small.url) as waiting:
                await until(lambda: small.metric("grt_recordings_queued") == 1)
                with small.capped(), pytest.raises(aiohttp.WSServerHandshakeError) as busy:
                    await fourth.record(small.url)
                assert busy.value.status == 503 and int(busy.value.headers["Retry-After"]) >= 1
                late = await waiting.finish()
                assert "no worker came free" in late.reason and late.retry_after >= 1
            async with fourth.call(small.url) as next_in_line:
                await until(lambda: small.metric("grt_recordings_queued") == 1)
                await running.send(b"nonsense")  # to finish could take longer than the queue allows
                assert isinstance(await next_in_line.finish(), Finished), "though one worker is held"

    asyncio.run(crowd(*phones(small, 4)))


def test_one_devices_recordings_at_once(small):
    async def greedy(phone):
        await until(lambda: not small.metric("grt_recordings_running"))
        async with phone.call(small.url) as first, phone.call(small.url) as second:
            assert [type(await call.hear()) for call in (first, second)] == [Plan, Plan]
            with small.capped():
                third = await phone.record(small.url)
            assert "2 recordings under way" in third.reason and third.retry_after >= 1
            assert isinstance(await first.finish(), Finished)
            assert isinstance(await phone.record(small.url), Finished)

    asyncio.run(greedy(*phones(small, 1)))


def is_closed(connection, seconds):
    connection.settimeout(seconds)
    try:
        return connection.recv(1) == b""
    except TimeoutError:
        return False
    except ConnectionError:
        return True


def test_silent_strangers_make_way_oldest_first(small):
    (phone,) = phones(small, 1)
    with contextlib.ExitStack() as stack:

        def stranger():
            return stack.enter_context(socket.create_connection(("127.0.0.1", small.port)))

        first = [stranger() for _ in range(4)]
        assert not is_closed(first[0], 0.3)
        with small.capped():
            stranger()
            assert is_closed(first[0], 5) and not is_closed(first[1], 0.1)
            crowd = [stranger() for _ in range(200)]
            assert is_closed(crowd[-5], 5)
        assert isinstance(asyncio.run(phone.record(small.url)), Finished)


def test_limits_on_time_and_rate(hasty):
    """Side by side, since they only wait."""

    async def dawdle(pause, request):
        reader, writer = await asyncio.open_connection("127.0.0.1", hasty.port)
        started = time.monotonic()
        writer.write(b"GET /healthz HTTP/1.1\r\n")
        await asyncio.sleep(pause)
        writer.write(request)
        with contextlib.closing(writer), contextlib.suppress(ConnectionError):
            if b"200" in await reader.read():
                return "served"
        return "cut" if 1.9 < time.monotonic() - started < 5 else "cut at another time"

    async def pause(phone, seconds, beating):
        async with phone.call(hasty.url) as call:
            await call.hear()
            for _ in range(int(2 * seconds)):
                await asyncio.sleep(0.5)
                if beating:
                    await call.socket.pong()
            ending = await call.finish()
        return getattr(ending, "reason", "signed")

    async def linger(phone):
        """As if the recording were still on its way."""
        async with phone.call(hasty.url) as call:
            await call.finish()
            started = time.monotonic()
            await call.socket.pong()
            with contextlib.suppress(aiohttp.WSMessageTypeError):
                await call.hear()
            return time.monotonic() - started

    async def hurry(phone):
        return [await phone.record(hasty.url) for _ in range(4)]

    async def together(*devices):
        for phone in devices[:4]:  # a warm recording is over in a moment
            await phone.record(hasty.url)
        waits = ((2, False), (4, False), (4, True), (7, True))
        return await asyncio.gather(
            *(dawdle(1, b"Host: x\r\n\r\n"), dawdle(1, b"Host: x\r\n"), hurry(devices[4])),
            linger(devices[0]),
            *(pause(phone, *how) for phone, how in zip(devices[:4], waits, strict=True)),
        )

    with hasty.capped(30):
        *handshakes, hurried, kept, brief, idle, beating, endless = asyncio.run(together(*phones(hasty, 5)))
    assert handshakes == ["served", "cut"] and 2.9 < kept < 5.5
    assert brief == beating == "signed" and "nothing for 3 s" in idle and "limit of 6 s" in endless
    assert [type(each) for each in hurried[:3]] == [Finished] * 3
    assert "3 recordings in a minute" in hurried[3].reason and 30 < hurried[3].retry_after <= 60


def test_a_large_model_does_not_hold_up_the_event_loop(device):
    async def probe(running, phone):
        async with phone.call(running.url, skeleton=skeleton_of(models.chain(3000))) as call:
            compiled = asyncio.create_task(call.hear())
            await until(lambda: running.metric("grt_recordings_running"))
            assert running.get("/healthz")[0] == 200 and not compiled.done()
            assert isinstance(await compiled, Plan), "compiling is no hang"

    with recorder(device, worker_seconds=2) as running:
        asyncio.run(probe(running, Phone(device, "phone")))
