"""Carries ciphertext between the TEE and the recorder, through the link emulator if there is one."""

import asyncio
import contextlib
import threading
import time
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from typing import Any, NamedTuple, TypeVar

import aiohttp

from client_tee.protocol.commands import Deliver, Exchange, Failure, Recorded
from gpushim.websocket import Inbox, Pongs, pieces
from grt.debug.timeline import Timeline
from grt.errors import Transient
from grt.recordings.remote.connect import dial
from grt.recordings.remote.endpoint import Route
from grt.recordings.remote.link_emulator import Link, LinkDirection
from grt.tee.client import Tee
from grt.tee.connection import expect

SILENCE_SECONDS = 30.0
NO_PROGRESS_SECONDS = 1800.0  # with nothing but heartbeats

Progress = Callable[[int, int], None]  # submissions done, and their total

_BACKLOG = 64 << 20  # bytes that the recorder may send ahead of the TEE
_SIGNS_OF_LIFE = (aiohttp.WSMsgType.BINARY, aiohttp.WSMsgType.PING, aiohttp.WSMsgType.PONG)
_Result = TypeVar("_Result")


class RelayResult(NamedTuple):
    recorded: Recorded
    bytes_sent: int
    bytes_received: int
    seconds: float
    socket_round_trips: int
    timeline: Timeline | None


def relay(
    tee: Tee, greeting: bytes, route: Route, link: Link | None, progress: Progress | None, timed: bool
) -> RelayResult:
    """Works inside a running event loop too, since it has a loop and a thread of its own."""
    return _run_apart(_Relay(tee, route, link, progress, timed).run(greeting), on_interrupt=tee.kill)


class _Relay:
    def __init__(
        self, tee: Tee, route: Route, link: Link | None, progress: Progress | None, timed: bool
    ) -> None:
        self._tee = tee
        self._route = route
        self._link = link
        self._last_heard = 0.0
        self._progress = progress
        self._timeline = Timeline() if timed else None
        self._inbox = Inbox(_BACKLOG)  # empty bytes mark the end
        self._pongs = Pongs()
        self._uplink: LinkDirection | None = None
        self._sent = self._received = 0

    async def run(self, greeting: bytes) -> RelayResult:
        started = time.perf_counter()
        if self._link:
            await asyncio.sleep(self._route.round_trips * self._link.rtt)
        async with dial(self._route) as self._socket:
            tasks = [asyncio.create_task(self._listen()), asyncio.create_task(self._beat())]
            if self._link:
                self._uplink = LinkDirection(self._link, self._transmit)
                tasks.append(asyncio.create_task(self._uplink.run()))
            try:
                if self._timeline:
                    self._timeline.connected()
                await self._send(greeting)
                recorded = await self._converse()
                seconds, trips = time.perf_counter() - started, self._route.round_trips
                return RelayResult(recorded, self._sent, self._received, seconds, trips, self._timeline)
            finally:
                for task in tasks:
                    task.cancel()
                await asyncio.gather(*tasks, return_exceptions=True)

    async def _converse(self) -> Recorded:
        more = False
        while True:
            answer = await asyncio.to_thread(self._tee.exchange, Deliver(b"" if more else await self._next()))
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

    async def _next(self) -> bytes:
        if data := await self._patiently(self._inbox.get()):
            if self._timeline:
                self._timeline.delivering()
            return data
        raise Transient(f"the link to the recorder at {self._route.url} was lost; try again")

    async def _patiently(self, work: Coroutine[Any, Any, _Result]) -> _Result:
        """Waits on the link for as long as the recorder shows signs of life."""
        started, loop = time.monotonic(), asyncio.get_running_loop()
        timer: asyncio.TimerHandle

        def check() -> None:
            nonlocal timer
            deadline = min(max(started, self._last_heard) + SILENCE_SECONDS, started + NO_PROGRESS_SECONDS)
            if (left := deadline + self._transit_allowance() - time.monotonic()) > 0:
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

    async def _beat(self) -> None:
        """The GPU may take minutes over a dry run, and the recorder must not take that for a stalled link."""
        with contextlib.suppress(aiohttp.ClientError, OSError):
            await self._pongs.keep_sending(self._socket.pong)

    def _transit_allowance(self) -> float:
        """On a slow emulated link, silence may only mean that bytes are still on their way."""
        return 8 * (self._sent + self._received) / self._link.bits_per_second if self._link else 0.0

    async def _listen(self) -> None:
        downlink = LinkDirection(self._link, self._arrive) if self._link else None
        async with asyncio.TaskGroup() as group:
            if downlink:
                group.create_task(downlink.run())
            with contextlib.suppress(aiohttp.ClientError, OSError):
                while (message := await self._socket.receive()).type in _SIGNS_OF_LIFE:
                    self._last_heard = time.monotonic()
                    if message.type is aiohttp.WSMsgType.PING:  # a gateway may ask
                        self._pongs.answer(message.data)
                    if message.type is not aiohttp.WSMsgType.BINARY:
                        continue
                    self._received += len(message.data)
                    if downlink:
                        downlink.put(message.data)
                    else:
                        await self._arrive(message.data)
            if downlink:
                downlink.close()
        await self._inbox.put(b"")

    async def _arrive(self, data: bytes) -> None:
        if self._timeline:
            self._timeline.arrived()
        await self._inbox.put(data)

    async def _send(self, ciphertext: bytes) -> None:
        self._sent += len(ciphertext)
        for piece in pieces(ciphertext):
            if self._uplink:
                self._uplink.put(piece)
            else:
                await self._transmit(piece)

    async def _transmit(self, data: bytes) -> None:
        # A lost link is reported by the listener, after whatever the recorder said last.
        with contextlib.suppress(aiohttp.ClientError, OSError):
            if data:
                await self._patiently(self._socket.send_bytes(data))


def _run_apart(work: Coroutine[Any, Any, _Result], on_interrupt: Callable[[], None]) -> _Result:
    outcome: Future[_Result] = Future()
    loop = asyncio.new_event_loop()
    task = loop.create_task(work)

    def run() -> None:
        try:
            outcome.set_result(loop.run_until_complete(task))
        except BaseException as error:
            outcome.set_exception(error)

    thread = threading.Thread(target=run, name="grt-relay", daemon=True)
    thread.start()
    try:
        return outcome.result()
    finally:
        if not outcome.done():
            loop.call_soon_threadsafe(task.cancel)
            on_interrupt()
        thread.join()
        loop.close()
