"""Helpers that the host and the recorder share for the WebSocket that carries the tunnel's ciphertext.

They set the size of its messages, send heartbeats, answer Pings, and bound the data that waits unhandled.
"""

import asyncio
import contextlib
import sys
from collections import deque
from collections.abc import Awaitable, Callable, Iterator

MAX_MESSAGE_SIZE = 1 << 20  # the most ciphertext in one WebSocket message
HEARTBEAT_SECONDS = 1.0  # between the unsolicited Pongs by which each end shows that it is alive
MAX_UNANSWERED_PINGS = 256  # RFC 6455 lets an end that has fallen behind answer only the latest

_PIECE_SIZE = 32 << 10


def split_ciphertext(ciphertext: bytes) -> Iterator[bytes]:
    """Yields one piece for each WebSocket message.

    They are small, because the peer sees no sign of life until a whole message has arrived.
    """
    return (ciphertext[start : start + _PIECE_SIZE] for start in range(0, len(ciphertext), _PIECE_SIZE))


class PongSender:
    """The sender of heartbeats and of answers to Pings. It runs as a task, so the reader never writes."""

    def __init__(self) -> None:
        self._unanswered: deque[bytes] = deque(maxlen=MAX_UNANSWERED_PINGS)
        self._pinged = asyncio.Event()

    def answer(self, payload: bytes) -> None:
        """Queues the answer to a Ping."""
        self._unanswered.append(payload)
        self._pinged.set()

    async def run(self, pong: Callable[[bytes], Awaitable[None]]) -> None:
        """Calls `pong` with each answer, and with an empty heartbeat when there is none, until cancelled."""
        while True:
            if not self._unanswered:
                self._pinged.clear()
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(HEARTBEAT_SECONDS):
                        await self._pinged.wait()
            await pong(self._unanswered.popleft() if self._unanswered else b"")


class Inbox:
    """A queue of the messages that have arrived and wait to be handled.

    While it has room, the reader goes on and so sees Pings. Past `limit` bytes `put` waits, and TCP holds
    the peer back.
    """

    def __init__(self, limit: int) -> None:
        self._room = limit
        self._messages: asyncio.Queue[bytes] = asyncio.Queue()
        self._taken = asyncio.Event()

    async def put(self, message: bytes) -> None:
        while self._room <= 0:
            self._taken.clear()
            await self._taken.wait()
        self._room -= sys.getsizeof(message)  # An empty message takes memory too.
        self._messages.put_nowait(message)

    async def get(self) -> bytes:
        message = await self._messages.get()
        self._room += sys.getsizeof(message)
        self._taken.set()
        return message
