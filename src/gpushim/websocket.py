"""How both ends use the WebSocket that carries the tunnel's ciphertext."""

import asyncio
import contextlib
import sys
from collections import deque
from collections.abc import Awaitable, Callable, Iterator

MAX_CARRIED = 1 << 20  # the most ciphertext in one WebSocket message
HEARTBEAT_SECONDS = 1.0  # between the unsolicited pongs by which each side shows that it is there
MAX_UNANSWERED_PINGS = 256  # RFC 6455 lets an end that has fallen behind answer only the latest

_PIECE = 32 << 10


def pieces(ciphertext: bytes) -> Iterator[bytes]:
    """One for each message. They are small, since the peer hears nothing until a whole one has crossed."""
    return (ciphertext[start : start + _PIECE] for start in range(0, len(ciphertext), _PIECE))


class Pongs:
    """Answers Pings and sends the heartbeat, apart from the reader, which so never waits to write."""

    def __init__(self) -> None:
        self._owed: deque[bytes] = deque(maxlen=MAX_UNANSWERED_PINGS)
        self._pinged = asyncio.Event()

    def answer(self, payload: bytes) -> None:
        self._owed.append(payload)
        self._pinged.set()

    async def keep_sending(self, pong: Callable[[bytes], Awaitable[None]]) -> None:
        while True:
            if not self._owed:
                self._pinged.clear()
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(HEARTBEAT_SECONDS):
                        await self._pinged.wait()
            await pong(self._owed.popleft() if self._owed else b"")


class Inbox:
    """Messages that have arrived and wait to be handled.

    While it has room, the reader goes on and so sees Pings. Past `limit` bytes, TCP holds the peer back.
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
