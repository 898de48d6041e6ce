"""Carries ciphertext between the TEE and the recorder, through the link emulator if there is one."""

import asyncio
import contextlib
import os
import threading
import time
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from typing import Any, NamedTuple, TypeVar

import aiohttp

from client_tee.commands import Deliver, Exchange, Failure, Recorded
from gpushim.messages import MAX_CARRIED
from grt.errors import LinkError
from grt.link import Lane, Link
from grt.tee import Tee, expect

CONNECT_SECONDS = 20.0
SILENCE_SECONDS = 120.0
SOCKET_ROUND_TRIPS = 2  # TCP's handshake and the WebSocket's

Progress = Callable[[int, int], None]  # submissions done, and their total

_BACKLOG = 8  # messages; past it, TCP holds the recorder back
_Result = TypeVar("_Result")


class Carried(NamedTuple):
    recorded: Recorded
    bytes_sent: int
    bytes_received: int
    seconds: float


def relay(tee: Tee, greeting: bytes, url: str, link: Link | None, progress: Progress | None) -> Carried:
    """Works inside a running event loop too, since it has a loop and a thread of its own."""
    return _run_apart(_Relay(tee, url, link, progress).run(greeting), on_interrupt=tee.kill)


class _Relay:
    def __init__(self, tee: Tee, url: str, link: Link | None, progress: Progress | None) -> None:
        self._tee = tee
        self._url = url
        self._link = link
        self._progress = progress
        self._inbox: asyncio.Queue[bytes] = asyncio.Queue(_BACKLOG)  # empty bytes mark the end
        self._uplink: Lane | None = None
        self._sent = self._received = 0

    async def run(self, greeting: bytes) -> Carried:
        started = time.perf_counter()
        # Closing the session drops the connection with no closing handshake, which would be a round trip.
        async with aiohttp.ClientSession() as http:
            self._socket = await self._connect(http)
            tasks = [asyncio.create_task(self._listen())]
            if self._link:
                self._uplink = Lane(self._link, self._transmit)
                tasks.append(asyncio.create_task(self._uplink.run()))
            try:
                await self._send(greeting)
                recorded = await self._converse()
                return Carried(recorded, self._sent, self._received, time.perf_counter() - started)
            finally:
                for task in tasks:
                    task.cancel()
                await asyncio.gather(*tasks, return_exceptions=True)

    async def _connect(self, http: aiohttp.ClientSession) -> aiohttp.ClientWebSocketResponse:
        if self._link:
            await asyncio.sleep(SOCKET_ROUND_TRIPS * self._link.rtt)
        try:
            async with asyncio.timeout(CONNECT_SECONDS):
                return await http.ws_connect(self._url, max_msg_size=2 * MAX_CARRIED)
        except TimeoutError:
            cause = f"no answer in {CONNECT_SECONDS:.0f} s"
        except aiohttp.ClientConnectorError as error:
            known = error.errno and error.errno > 0 and not isinstance(error, aiohttp.ClientSSLError)
            cause = (os.strerror(error.errno or 0) if known else error.strerror or "no connection").lower()
        except aiohttp.ClientResponseError as error:
            cause = f"what answers there is no recorder (HTTP {error.status})"
        except (aiohttp.ClientError, OSError, ValueError):
            cause = "the connection failed"
        raise LinkError(
            f"cannot reach the recorder at {self._url}: {cause}; check that `grt serve` runs there"
        )

    async def _converse(self) -> Recorded:
        more = False
        while True:
            answer = await asyncio.to_thread(self._tee.exchange, Deliver(b"" if more else await self._next()))
            if isinstance(answer, Failure):
                await self._transmit(answer.ciphertext)
            exchange = expect(answer, Exchange)
            if exchange.recorded:
                return exchange.recorded
            await self._send(exchange.ciphertext)
            more = exchange.more
            if self._progress and exchange.submissions:
                self._progress(exchange.submissions_done, exchange.submissions)

    async def _next(self) -> bytes:
        try:
            async with asyncio.timeout(SILENCE_SECONDS + self._transit_allowance()):
                data = await self._inbox.get()
        except TimeoutError:
            raise LinkError(f"the recorder at {self._url} has fallen silent; try again") from None
        if not data:
            raise LinkError(f"the link to the recorder at {self._url} was lost; try again")
        return data

    def _transit_allowance(self) -> float:
        """On a slow emulated link, silence may only mean that bytes are still on their way."""
        return 8 * (self._sent + self._received) / self._link.bits_per_second if self._link else 0.0

    async def _listen(self) -> None:
        downlink = Lane(self._link, self._inbox.put) if self._link else None
        async with asyncio.TaskGroup() as group:
            if downlink:
                group.create_task(downlink.run())
            with contextlib.suppress(aiohttp.ClientError, OSError):
                while (message := await self._socket.receive()).type is aiohttp.WSMsgType.BINARY:
                    self._received += len(message.data)
                    if downlink:
                        downlink.put(message.data)
                    else:
                        await self._inbox.put(message.data)
            if downlink:
                downlink.close()
        await self._inbox.put(b"")

    async def _send(self, ciphertext: bytes) -> None:
        self._sent += len(ciphertext)
        for start in range(0, len(ciphertext), MAX_CARRIED):
            if self._uplink:
                self._uplink.put(ciphertext[start : start + MAX_CARRIED])
            else:
                await self._transmit(ciphertext[start : start + MAX_CARRIED])

    async def _transmit(self, data: bytes) -> None:
        # A lost link is reported by the listener, after whatever the recorder said last.
        with contextlib.suppress(aiohttp.ClientError, OSError):
            if data:
                await self._socket.send_bytes(data)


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
