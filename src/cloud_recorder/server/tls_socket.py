"""The recorder's end of the secure channel to one device, carried in a WebSocket."""

import asyncio
import contextlib
from collections import deque
from collections.abc import Awaitable

from aiohttp import WSMsgType, web

from gpushim import messages
from gpushim.messages import Failed
from gpushim.websocket import Pongs, pieces
from grt_trust.tls import Channel

_STRANGERS_SECONDS = 1.0


class PeerGone(Exception):
    """The device has closed the connection."""


class PeerSilent(Exception):
    pass


class TlsSocket:
    def __init__(self, socket: web.WebSocketResponse, channel: Channel) -> None:
        self.channel = channel
        self._socket = socket
        self._unsent: deque[bytes] = deque()
        self._pongs = Pongs()

    async def receive(self, patience: float | None = None) -> list[bytes]:
        """Waits for at least one message. Any frame, a heartbeat too, renews the patience."""
        while True:
            if (ciphertext := await self._frame(patience)) is None:
                continue
            if self.channel.established:
                received = self.channel.feed(ciphertext)
            else:  # checking a chain takes milliseconds, and a crowd may be at it
                received = await asyncio.to_thread(self.channel.feed, ciphertext)
                await self.flush()
            if received:
                return received

    async def flush(self) -> None:
        """If it is cancelled, the next one sends the rest: TLS cannot go on after a gap."""
        self._unsent.extend(pieces(self.channel.drain()))
        while self._unsent:
            await _uncancelled(self._socket.send_bytes(self._unsent.popleft()))

    async def beat(self) -> None:
        """Answers Pings, and lets the device and any proxy tell a long wait from a stalled link."""
        await self._pongs.keep_sending(lambda payload: _uncancelled(self._socket.pong(payload)))

    async def part(self, failure: Failed | None, patience: float) -> None:
        """Sends what is left, and waits: closing first could reset the link before the device has read it."""
        if failure:  # as far as the channel's state allows; TLS may already have an alert to send
            self.channel.send_last(messages.encode(failure))
        senders = [asyncio.create_task(self.flush()), asyncio.create_task(self.beat())]
        try:
            with contextlib.suppress(PeerGone, PeerSilent, TimeoutError, ConnectionError):
                async with asyncio.timeout(None if self.channel.established else _STRANGERS_SECONDS):
                    while True:
                        await self._frame(patience)
        finally:
            for sender in senders:
                sender.cancel()
            await asyncio.gather(*senders, return_exceptions=True)

    async def _frame(self, patience: float | None) -> bytes | None:
        try:
            async with asyncio.timeout(patience):
                message = await self._socket.receive()
        except TimeoutError:
            raise PeerSilent from None
        if message.type is WSMsgType.PING:
            self._pongs.answer(message.data)
        if message.type in (WSMsgType.PING, WSMsgType.PONG):
            return None
        if message.type is not WSMsgType.BINARY:
            raise PeerGone
        return bytes(message.data)


async def _uncancelled(write: Awaitable[None]) -> None:
    """aiohttp's writers wait for room on one future, so to cancel one would cancel those that follow."""
    writing = asyncio.gather(write, return_exceptions=True)
    if error := (await asyncio.shield(writing))[0]:
        raise error
