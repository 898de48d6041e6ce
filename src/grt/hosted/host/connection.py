"""The WebSocket of one user or of the owner, as the host sees it.

It has its own tasks for reading and writing, so whatever its peer does holds up nothing else. It is read only
as fast as the TEE takes its data, and not at all while the peer is behind in reading.
"""

import asyncio
import contextlib
from collections import deque
from collections.abc import Awaitable, Callable, Iterable

from aiohttp import WSCloseCode, WSMsgType, web

from cloud_recorder.server.handing_on import Subscription
from gpushim.websocket import PongSender, split_ciphertext
from grt.hosted.host.metrics import Outcome
from grt.hosted.host.rate_limit import RateLimit
from grt.hosted.host.settings import HostSettings
from grt_trust.attestation.revocations import Revocations

_BEHIND = 256 << 10  # bytes unsent
_MOST_BEFORE_ADMISSION = 64 << 10  # A handshake and a login take a few KiB.
_MESSAGE_COST = 1 << 10  # A message counts as this many more bytes, so that tiny ones make no flood.
_UNRELAYED_PER_SECOND = 50  # Pings, heartbeats, and pieces that arrive after the end
_CLOSING_SECONDS = 5.0


def cost_of(piece: bytes) -> int:
    return len(piece) + _MESSAGE_COST


class PartySocket:
    def __init__(
        self,
        websocket: web.WebSocketResponse,
        transport: asyncio.Transport,
        settings: HostSettings,
        subscription: Subscription,
    ) -> None:
        self.transport = transport
        self.is_admitted = False
        self.outcome: Outcome | None = None  # Once it has one, nothing more is relayed to the TEE.
        self.unsent_size = 0
        self._websocket = websocket
        self._settings = settings
        self._subscription = subscription
        self._unsent: deque[tuple[bytes, WSMsgType]] = deque()
        self._has_work = asyncio.Event()  # for the writer
        self._has_room = asyncio.Event()  # for the reader
        self._is_over = asyncio.Event()
        self._forwarded = self._taken = 0  # the cost of the pieces so far, and of those that the TEE has had
        self._pongs = PongSender()
        self._is_closing = False

    @property
    def is_behind(self) -> bool:
        return self.unsent_size > _BEHIND

    async def serve(self, forward: Callable[[bytes], None]) -> Outcome:
        """Calls `forward` with each piece of ciphertext, until the connection ends. Returns how it ended."""
        tasks = [
            asyncio.create_task(self._end_after(work))
            for work in (lambda: self._read(forward), self._write, lambda: self._pongs.run(self._pong))
        ]
        try:
            await self._is_over.wait()
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
        assert self.outcome
        return self.outcome

    def send(self, ciphertext: bytes) -> None:
        self._queue(split_ciphertext(ciphertext), WSMsgType.BINARY)

    def hand_on(self, revocations: Iterable[Revocations]) -> None:
        """Sends those of the lists that the peer has asked for, and lacks."""
        self._queue(self._subscription.due(revocations), WSMsgType.TEXT)

    def _queue(self, pieces: Iterable[bytes], kind: WSMsgType) -> None:
        if self.outcome:
            return
        for piece in pieces:
            self._unsent.append((piece, kind))
            self.unsent_size += len(piece)
            self._has_work.set()

    def admit(self) -> None:
        self.is_admitted = True
        self._has_room.set()

    def note_taken(self, piece: bytes) -> None:
        self._taken += cost_of(piece)
        self._has_room.set()

    def finish(self, outcome: Outcome) -> None:
        """Closes the connection once the peer has had all that was sent."""
        self.outcome = self.outcome or outcome
        self._has_work.set()
        self._has_room.set()

    def cut(self, outcome: Outcome) -> None:
        self.outcome = self.outcome or outcome
        self._unsent.clear()
        self.unsent_size = 0
        self._is_over.set()

    async def _end_after(self, work: Callable[[], Awaitable[None]]) -> None:
        try:
            with contextlib.suppress(ConnectionError):
                await work()
        finally:
            self.cut("closed" if self.is_admitted else "not_admitted")

    async def _read(self, forward: Callable[[bytes], None]) -> None:
        unrelayed = RateLimit(_UNRELAYED_PER_SECOND)
        while True:
            try:
                message = await self._websocket.receive(self._settings.idle_seconds)
            except TimeoutError:
                return self.cut("silent")
            if message.type is WSMsgType.PING:
                self._pongs.answer(message.data)
            elif message.type not in (WSMsgType.PONG, WSMsgType.BINARY):
                return None
            has_ciphertext = message.type is WSMsgType.BINARY and message.data
            for piece in split_ciphertext(message.data) if has_ciphertext else [b""]:
                if piece and await self._wait_for_room():
                    self._forwarded += cost_of(piece)
                    forward(bytes(piece))
                else:
                    unrelayed.spend()
                    if delay := unrelayed.delay():
                        await asyncio.sleep(delay)

    async def _wait_for_room(self) -> bool:
        """Returns whether the TEE is to have another piece."""
        while not self.outcome and (
            self.is_behind
            or self._forwarded - self._taken >= self._settings.round_kib << 10
            or (not self.is_admitted and self._forwarded >= _MOST_BEFORE_ADMISSION)
        ):
            self._has_room.clear()
            await self._has_room.wait()
        return not self.outcome

    async def _write(self) -> None:
        while self._unsent or not self.outcome:
            if self._unsent:
                piece, kind = self._unsent.popleft()
                self.unsent_size -= len(piece)
                self._has_room.set()
                await self._send_frame(piece, kind)
            else:
                self._has_work.clear()
                await self._has_work.wait()
        await self._send_frame(WSCloseCode.OK.to_bytes(2, "big"), WSMsgType.CLOSE)
        # The peer closes first, or a reset could destroy the last ciphertext before it has been read.
        await asyncio.sleep(_CLOSING_SECONDS)

    async def _pong(self, payload: bytes) -> None:
        await self._send_frame(payload, WSMsgType.PONG)

    async def _send_frame(self, payload: bytes, kind: WSMsgType) -> None:
        if self._is_closing:
            return
        self._is_closing = kind is WSMsgType.CLOSE
        deadline = asyncio.get_running_loop().call_later(self._settings.idle_seconds, self.cut, "slow")
        try:
            await self._websocket.send_frame(payload, kind)
        finally:
            deadline.cancel()
