"""A recorder's or a party's end of the TLS channel to one device, whose ciphertext travels in a WebSocket."""

import asyncio
import contextlib
from collections import deque
from collections.abc import Awaitable, Callable

from aiohttp import ClientWebSocketResponse, WSMsgType, web

from gpushim import messages
from gpushim.messages import Failed
from gpushim.websocket import PongSender, split_ciphertext
from grt_trust.tls import Channel

_UNKNOWN_PEER_SECONDS = 1.0  # how long a peer that was not authenticated gets to read why


class PeerGone(Exception):
    """The device has closed the connection."""


class PeerSilent(Exception):
    """The device has sent nothing, not even a heartbeat, within the timeout."""


class TlsSocket:
    """The I/O for a TLS `Channel`. To send, queue messages with `channel.send`, and then call `flush`."""

    def __init__(
        self,
        socket: web.WebSocketResponse | ClientWebSocketResponse,
        channel: Channel,
        take_list: Callable[[bytes], None] | None = None,
    ) -> None:
        """At a client, `take_list` is called in a thread with each list of revocations that is handed on."""
        self.channel = channel
        self._take_list = take_list
        self._socket = socket
        self._unsent: deque[bytes] = deque()
        self._pongs = PongSender()

    async def receive(self, timeout: float | None = None) -> list[bytes]:
        """Waits for at least one decrypted message. Any frame, even a heartbeat, restarts the timeout."""
        received = await self.shake_hands(timeout)
        while not received:
            if (ciphertext := await self._receive_frame(timeout)) is not None:
                received = self.channel.feed(ciphertext)
        return received

    async def shake_hands(self, timeout: float | None = None) -> list[bytes]:
        """Waits until the channel is established, and returns any messages that came with the handshake."""
        received = []
        while not self.channel.established:
            if (ciphertext := await self._receive_frame(timeout)) is not None:
                # Checking certificates takes milliseconds, and many devices may connect at once.
                received = await asyncio.to_thread(self.channel.feed, ciphertext)
                await self.flush()
        return received

    async def flush(self) -> None:
        """Sends all that is queued. If cancelled, the next call sends the rest: TLS cannot survive a gap."""
        self._unsent.extend(split_ciphertext(self.channel.drain()))
        while self._unsent:
            await _shield_write(self._socket.send_bytes(self._unsent.popleft()))

    async def send_heartbeats(self) -> None:
        """Answers Pings and sends heartbeats until it is cancelled.

        They let the device, and any proxy, distinguish a long wait from a stalled link.
        """
        await self._pongs.run(lambda payload: _shield_write(self._socket.pong(payload)))

    async def finish(self, failure: Failed | None, timeout: float) -> None:
        """Sends what is left and any `failure`, then waits until the device closes or falls silent.

        Closing first could reset the connection before the device has read the last message.
        """
        if failure:  # The channel's state may not allow it, and TLS may already have an alert to send.
            self.channel.send_last(messages.encode(failure))
        senders = [asyncio.create_task(self.flush()), asyncio.create_task(self.send_heartbeats())]
        try:
            with contextlib.suppress(PeerGone, PeerSilent, TimeoutError, ConnectionError):
                async with asyncio.timeout(None if self.channel.established else _UNKNOWN_PEER_SECONDS):
                    while True:
                        await self._receive_frame(timeout)
        finally:
            for sender in senders:
                sender.cancel()
            await asyncio.gather(*senders, return_exceptions=True)

    async def _receive_frame(self, timeout: float | None) -> bytes | None:
        """Returns the ciphertext in the next WebSocket message, or None if that has none."""
        try:
            async with asyncio.timeout(timeout):
                message = await self._socket.receive()
        except TimeoutError:
            raise PeerSilent from None
        if message.type is WSMsgType.PING:
            self._pongs.answer(message.data)
        if message.type in (WSMsgType.PING, WSMsgType.PONG):
            return None
        if message.type is WSMsgType.TEXT and self._take_list:
            await asyncio.to_thread(self._take_list, message.data.encode())
            return None
        if message.type is not WSMsgType.BINARY:
            raise PeerGone
        return bytes(message.data)


async def _shield_write(write: Awaitable[None]) -> None:
    """Awaits a write that goes on even if the caller is cancelled.

    All of aiohttp's writers wait for buffer space on one future, so cancelling one would cancel later ones.
    """
    (error,) = await asyncio.shield(asyncio.gather(write, return_exceptions=True))
    if error:
        raise error
