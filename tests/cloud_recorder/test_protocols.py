"""What gateways and networks may expect of both ends: a Pong for each Ping, and IPv6 beside IPv4."""

import asyncio
import errno
import socket
import threading

import aiohttp
import pytest
from aiohttp import WSMsgType, test_utils, web

from cloud_recorder.server.http_server import listen
from gpushim.messages import Finished, RecordingPlan
from gpushim.websocket import MAX_UNANSWERED_PINGS, Inbox, PongSender
from grt.errors import Transient
from grt.home.folder import Home
from grt.home.revocation_lists import ListReceiver
from grt.recordings.remote.endpoint import Route
from grt.recordings.remote.link import Link
from grt.recordings.remote.relay import relay
from support.commands import WAIT_SECONDS, Device
from support.service import Call, Phone, recorder, until

PAYLOADS = [b"first", bytes(range(125)), b"last"]


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    with recorder(Device(tmp_path_factory.mktemp("pinged")), stopped_clock=True, workers=1) as running:
        yield running


async def assert_answers_pings(call):
    call.pongs.clear()
    for payload in PAYLOADS:
        await call.socket.ping(payload)
    while len(call.pongs) < len(PAYLOADS):
        await call.receive()
    assert call.pongs == PAYLOADS


async def test_the_recorder_answers_pings_at_every_stage(running):
    first, second = Phone(running.device, "first"), Phone(running.device, "second")
    async with aiohttp.ClientSession() as http:
        await assert_answers_pings(Call(await http.ws_connect(running.url, autoping=False), None))
    async with first.call(running.url) as recording:
        assert isinstance(await recording.next_message(), RecordingPlan)
        await assert_answers_pings(recording)
        async with second.call(running.url) as queued:
            await until(lambda: running.metric("grt_recordings_queued"))
            await assert_answers_pings(queued)
            await queued.send(*[b"which no worker reads yet"] * 5)
            await assert_answers_pings(queued)
        assert isinstance(await recording.finish(), Finished)
        await assert_answers_pings(recording)


class BusyTee:
    """It never finishes with the first message, as when the GPU takes minutes."""

    def __init__(self):
        self.released = threading.Event()

    def exchange(self, _):
        self.released.wait()
        raise Transient("released")

    def kill(self):
        self.released.set()


@pytest.mark.parametrize("link", [None, Link(0.001, 1e9)])
async def test_the_device_answers_pings_while_it_waits_and_while_its_tee_is_busy(link):
    Home.locate().ensure()
    lists = ListReceiver(Home.locate())
    tee, answers = BusyTee(), []

    async def gateway(request):
        await (websocket := web.WebSocketResponse(autoping=False)).prepare(request)
        try:
            async with asyncio.timeout(WAIT_SECONDS):
                for sent_ahead in (0, 1000):
                    for _ in range(sent_ahead):
                        await websocket.send_bytes(bytes(1000))
                    for payload in PAYLOADS:
                        await websocket.ping(payload)
                    async for frame in websocket:
                        if frame.type is WSMsgType.PONG and frame.data:
                            answers.append(frame.data)
                            if frame.data == PAYLOADS[-1]:
                                break
        finally:
            tee.released.set()
        return websocket

    async with test_utils.RawTestServer(gateway) as server:
        route = Route(f"ws://127.0.0.1:{server.port}", None, threading.Event())
        with pytest.raises(Transient, match="released"):
            await asyncio.to_thread(relay, tee, b"hello", route, link, None, False, lists)
    assert answers == PAYLOADS * 2


async def test_a_flood_of_pings_keeps_only_the_latest():
    pongs, sent = PongSender(), asyncio.Queue()
    flood = [b"%d" % number for number in range(10_000)]
    for payload in flood:
        pongs.answer(payload)
    sending = asyncio.create_task(pongs.run(sent.put))
    assert [await sent.get() for _ in range(MAX_UNANSWERED_PINGS)] == flood[-MAX_UNANSWERED_PINGS:]
    sending.cancel()


@pytest.mark.parametrize(("message", "count"), [(bytes(2000), 2), (b"", 100)], ids=["large", "empty"])
async def test_a_full_inbox_holds_the_reader_back_and_loses_nothing(message, count):
    inbox = Inbox(1000)

    async def read():
        for _ in range(count):
            await inbox.put(message)

    reading = asyncio.create_task(read())
    await asyncio.sleep(0)
    assert not reading.done()
    assert [await inbox.get() for _ in range(count)] == [message] * count
    await reading


def has_ipv6_loopback():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        return False
    return True


@pytest.mark.skipif(not has_ipv6_loopback(), reason="this machine has no IPv6")
async def test_every_address_means_ipv6_and_ipv4(device):
    with recorder(device, host="::") as running:
        assert running.url.startswith("ws://[::]:")
        phone = Phone(device, "phone")
        for host in ("127.0.0.1", "[::1]"):
            assert isinstance(await phone.record(f"ws://{host}:{running.port}"), Finished)


def test_without_ipv6_every_address_means_ipv4(monkeypatch):
    class WithoutIpv6(socket.socket):
        def __init__(self, family=socket.AF_INET, *rest):
            if family == socket.AF_INET6:
                raise OSError(errno.EAFNOSUPPORT, "Address family not supported by protocol")
            super().__init__(family, *rest)

    monkeypatch.setattr(socket, "socket", WithoutIpv6)
    with listen("::", 0) as listener:
        assert listener.getsockname()[0] == "0.0.0.0"
    with pytest.raises(OSError, match="not supported"):
        listen("::1", 0)
