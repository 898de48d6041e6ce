"""Carries one recording's ciphertext between the TEE and the recorder. The host can read none of it.

The TEE opens no socket, so the host holds the WebSocket. It gives the TEE each message that arrives, and
sends whatever the TEE answers, through the link emulator if there is one. It also sends heartbeats, and
gives up on a recorder that has fallen silent. Lists of revocations go to the home, where `Tee` finds them.
"""

import asyncio
import contextlib
import time
from collections.abc import Callable, Coroutine
from typing import Any, NamedTuple, TypeVar

import aiohttp

from client_tee.protocol.commands import Deliver, Exchange, Failure, Recorded
from gpushim.websocket import Inbox, PongSender, split_ciphertext
from grt.background_loop import run_in_own_loop
from grt.debug.timeline import Timeline
from grt.errors import Transient
from grt.home.revocation_lists import ListReceiver
from grt.recordings.remote.connect import dial
from grt.recordings.remote.endpoint import Route
from grt.recordings.remote.link import Link
from grt.recordings.remote.link_emulator import LinkDirection
from grt.tee.client import Tee
from grt.tee.connection import expect

SILENCE_SECONDS = 30.0
NO_PROGRESS_SECONDS = 1800.0  # the longest wait during which only heartbeats arrive

Progress = Callable[[int, int], None]  # takes the submissions done, and their total

_BACKLOG = 64 << 20  # bytes that the recorder may send ahead of the TEE
_WITH_DATA = (aiohttp.WSMsgType.BINARY, aiohttp.WSMsgType.TEXT)
_SIGNS_OF_LIFE = (*_WITH_DATA, aiohttp.WSMsgType.PING, aiohttp.WSMsgType.PONG)
_Result = TypeVar("_Result")


class _SignedList(bytes):
    """A text message, which takes its turn on an emulated link among the ciphertext."""


class RelayResult(NamedTuple):
    """The TEE's verified recording, with what the host has measured of the link."""

    recorded: Recorded
    bytes_sent: int
    bytes_received: int
    seconds: float
    socket_round_trips: int  # those that opened the WebSocket
    timeline: Timeline | None


def relay(
    tee: Tee,
    client_hello: bytes,
    route: Route,
    link: Link | None,
    progress: Progress | None,
    timed: bool,
    lists: ListReceiver,
) -> RelayResult:
    """Connects, sends the TEE's first TLS message, and relays until the TEE has its recording.

    It blocks, but works inside a running event loop too, since it has a loop and a thread of its own.
    """
    work = _Relay(tee, route, link, progress, timed, lists).run(client_hello)
    return run_in_own_loop(work, on_interrupt=tee.kill)


class _Relay:
    def __init__(
        self,
        tee: Tee,
        route: Route,
        link: Link | None,
        progress: Progress | None,
        timed: bool,
        lists: ListReceiver,
    ) -> None:
        self._lists = lists
        self._tee = tee
        self._route = route
        self._link = link
        self._last_received = 0.0
        self._progress = progress
        self._timeline = Timeline() if timed else None
        self._inbox = Inbox(_BACKLOG)  # empty bytes mark the end
        self._pongs = PongSender()
        self._uplink: LinkDirection | None = None
        self._sent = 0
        self._received = 0

    async def run(self, client_hello: bytes) -> RelayResult:
        started = time.perf_counter()
        if self._link:  # The emulator cannot delay the handshakes themselves.
            await asyncio.sleep(self._route.round_trips * self._link.rtt)
        async with dial(self._route, self._lists.held()) as self._socket:
            tasks = [asyncio.create_task(self._receive_all()), asyncio.create_task(self._send_heartbeats())]
            if self._link:
                self._uplink = LinkDirection(self._link, self._transmit)
                tasks.append(asyncio.create_task(self._uplink.run()))
            try:
                if self._timeline:
                    self._timeline.connected()
                await self._send(client_hello)
                recorded = await self._exchange_until_recorded()
                seconds = time.perf_counter() - started
                return RelayResult(
                    recorded, self._sent, self._received, seconds, self._route.round_trips, self._timeline
                )
            finally:
                for task in tasks:
                    task.cancel()
                await asyncio.gather(*tasks, return_exceptions=True)

    async def _exchange_until_recorded(self) -> Recorded:
        more = False  # whether the TEE has more to send before it needs another message
        while True:
            ciphertext = b"" if more else await self._next_message()
            answer = await asyncio.to_thread(self._tee.exchange, Deliver(ciphertext))
            if isinstance(answer, Failure):
                await self._transmit(answer.ciphertext)
            exchange = expect(answer, Exchange)
            if self._timeline:
                self._timeline.exchanged(exchange)
            if exchange.recorded:
                return exchange.recorded
            await self._send(exchange.ciphertext)
            more = exchange.more
            if self._progress and exchange.submissions:
                self._progress(exchange.submissions_done, exchange.submissions)

    async def _next_message(self) -> bytes:
        if data := await self._while_recorder_lives(self._inbox.get()):
            if self._timeline:
                self._timeline.delivering()
            return data
        raise Transient(f"the link to the recorder at {self._route.url} was lost; try again")

    async def _while_recorder_lives(self, work: Coroutine[Any, Any, _Result]) -> _Result:
        """Awaits `work` for as long as the recorder shows signs of life, and then raises Transient."""
        started = time.monotonic()
        loop = asyncio.get_running_loop()
        timer: asyncio.TimerHandle

        def check() -> None:
            nonlocal timer
            deadline = min(max(started, self._last_received) + SILENCE_SECONDS, started + NO_PROGRESS_SECONDS)
            left = deadline + self._transit_allowance() - time.monotonic()
            if left > 0:
                timer = loop.call_later(left, check)
            else:
                limit.reschedule(loop.time())

        timer = loop.call_later(SILENCE_SECONDS, check)
        try:
            async with asyncio.timeout(None) as limit:
                return await work
        except TimeoutError:
            raise Transient(f"the recorder at {self._route.url} has fallen silent; check the link") from None
        finally:
            timer.cancel()

    async def _send_heartbeats(self) -> None:
        """Shows the recorder that the link is alive, even while the GPU takes minutes over a dry run."""
        with contextlib.suppress(aiohttp.ClientError, OSError):
            await self._pongs.run(self._socket.pong)

    def _transit_allowance(self) -> float:
        """Returns extra seconds to wait, since on a slow emulated link bytes may still be on their way."""
        return 8 * (self._sent + self._received) / self._link.bits_per_second if self._link else 0.0

    async def _receive_all(self) -> None:
        """Moves the recorder's messages into the inbox until the connection ends."""
        downlink = LinkDirection(self._link, self._arrive) if self._link else None
        async with asyncio.TaskGroup() as group:
            if downlink:
                group.create_task(downlink.run())
            with contextlib.suppress(aiohttp.ClientError, OSError):
                while True:
                    message = await self._socket.receive()
                    if message.type not in _SIGNS_OF_LIFE:
                        break
                    self._last_received = time.monotonic()
                    if message.type is aiohttp.WSMsgType.PING:  # a gateway may send these
                        self._pongs.answer(message.data)
                    if message.type not in _WITH_DATA:
                        continue
                    is_text = message.type is aiohttp.WSMsgType.TEXT
                    data = _SignedList(message.data.encode()) if is_text else message.data
                    self._received += len(data)
                    if downlink:
                        downlink.put(data)
                    else:
                        await self._arrive(data)
            if downlink:
                downlink.close()
        await self._inbox.put(b"")

    async def _arrive(self, data: bytes) -> None:
        if isinstance(data, _SignedList):
            await asyncio.to_thread(self._lists.take, bytes(data))
            return
        if self._timeline:
            self._timeline.arrived()
        await self._inbox.put(data)

    async def _send(self, ciphertext: bytes) -> None:
        self._sent += len(ciphertext)
        for piece in split_ciphertext(ciphertext):
            if self._uplink:
                self._uplink.put(piece)
            else:
                await self._transmit(piece)

    async def _transmit(self, data: bytes) -> None:
        # `_receive_all` reports a lost link, after the recorder's last message.
        with contextlib.suppress(aiohttp.ClientError, OSError):
            if data:
                await self._while_recorder_lives(self._socket.send_bytes(data))
