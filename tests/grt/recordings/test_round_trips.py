"""The round trips that a report claims, against those that a relay on the real link counts.

The relay counts changes of direction, and not time, so the machine's load plays no part. Heartbeats would
change the direction too, so both ends are kept from sending any.
"""

import asyncio
import contextlib
from dataclasses import dataclass

import pytest

from gpushim import websocket
from grt.home.folder import Home
from grt.recordings.provider import RecordingProvider
from grt.recordings.recording import RecordOptions
from grt.recordings.remote import relay
from support.commands import WAIT_SECONDS, Device
from support.gateways import Proxy, gateway_tls
from support.service import Wire, recorder, tiny

DELAY_SECONDS = 0.005  # each way, so that what is sent without waiting is on the link together


@dataclass
class Flight:
    """The bytes that travel one way before any travel the other."""

    from_device: bool
    size: int = 0


class CountingRelay(Wire):
    def __init__(self, port):
        super().__init__(port)
        self.connections = 0
        self.flights = []

    async def forward(self, near_in, near_out):
        self.connections += 1
        far_in, far_out = await asyncio.open_connection("127.0.0.1", self.target)
        await asyncio.gather(self._carry(near_in, far_out, True), self._carry(far_in, near_out, False))

    async def _carry(self, source, sink, from_device):
        with contextlib.closing(sink), contextlib.suppress(ConnectionError):
            while data := await source.read(1 << 20):
                if not self.flights or self.flights[-1].from_device != from_device:
                    self.flights.append(Flight(from_device))
                self.flights[-1].size += len(data)
                await asyncio.sleep(DELAY_SECONDS)
                sink.write(data)

    def round_trips_until(self, recording):
        """Counts TCP's handshake, and each answer up to the one that brought the recording.

        What follows that one only closes the connection, and nobody waits for it.
        """
        answers = [flight.size for flight in self.flights if not flight.from_device]
        while answers[-1] < len(recording.data):
            answers.pop()
        return self.connections + len(answers)


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    """Its clock stands still, so it sends no heartbeat."""
    with recorder(Device(tmp_path_factory.mktemp("counted")), stopped_clock=True) as running:
        yield running


@pytest.fixture(autouse=True)
def no_heartbeats(monkeypatch):
    monkeypatch.setattr(websocket, "HEARTBEAT_SECONDS", 3600)
    monkeypatch.setattr(relay, "SILENCE_SECONDS", WAIT_SECONDS)


async def record(running, url, options, proxy=None):
    def blocking():
        with RecordingProvider(Home(running.device.home), url, proxy=proxy) as provider:
            return provider.record(tiny(), options)

    return await asyncio.to_thread(blocking)


@pytest.fixture
async def history(running):
    await record(running, running.url, RecordOptions())


@pytest.mark.parametrize(
    ("options", "at_least"),
    [
        (RecordOptions("pipelined"), 5),
        (RecordOptions("pipelined", cold=True), 20),
        (RecordOptions("pipelined", injected_mispredictions=2), 7),
        (RecordOptions("md"), 50),
    ],
    ids=["pipelined", "cold", "mispredicted", "md"],
)
async def test_the_report_counts_every_round_trip_of_a_mode(running, history, options, at_least):
    async with CountingRelay(running.port).open() as link:
        recording = await record(running, link.url, options)
    assert recording.report["blocking_round_trips"] == link.round_trips_until(recording) >= at_least


@pytest.mark.parametrize(
    ("proxied", "outer_tls", "expected"),
    [(False, False, 5), (True, False, 6), (False, True, 6), (True, True, 7)],
    ids=["direct", "proxy", "wss", "both"],
)
async def test_the_report_counts_every_round_trip_of_a_route(
    running, history, tmp_path, monkeypatch, proxied, outer_tls, expected
):
    async with contextlib.AsyncExitStack() as hops:
        port = running.port
        if outer_tls:
            context, authority = gateway_tls(tmp_path)
            context.num_tickets = 0  # nobody waits for these, but they could split the device's flight
            monkeypatch.setenv("SSL_CERT_FILE", authority)
            port = (await hops.enter_async_context(Wire(port).open(ssl=context))).port
        if proxied:
            port = (await hops.enter_async_context(Proxy(port).open())).port
        link = await hops.enter_async_context(CountingRelay(port).open())
        url = f"{'wss' if outer_tls else 'ws'}://127.0.0.1:{link.port}"
        proxy = f"http://me:p%40ss@127.0.0.1:{link.port}" if proxied else None
        recording = await record(running, url, RecordOptions(), proxy)
    assert recording.report["blocking_round_trips"] == link.round_trips_until(recording) == expected
