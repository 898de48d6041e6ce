"""One device's connection: TLS ends here, and a worker does all the rest but the signing."""

import asyncio
import contextlib
import logging

from aiohttp import WSMsgType, web

from cloud_recorder import notes
from cloud_recorder.workers import Worker, Workers
from gpushim import messages
from gpushim.messages import MAX_CARRIED, Failed, Finished
from replayer.verify import RECORDING
from trust.container import sign
from trust.errors import ChannelBroken, Refused
from trust.identity import Recorder

HANDSHAKE_SECONDS = 60.0
IDLE_SECONDS = 900.0  # a device is silent for as long as its GPU dry-runs a whole model

_log = logging.getLogger("grt.recorder")


class _Gone(Exception):
    """The device has closed the connection."""


class Connection:
    def __init__(self, socket: web.WebSocketResponse, recorder: Recorder, workers: Workers) -> None:
        self._socket = socket
        self._recorder = recorder
        self._workers = workers
        self._channel = recorder.channel()
        self._sending = asyncio.Lock()
        self._device = "unknown"
        self._answered = False

    async def serve(self) -> None:
        try:
            async with asyncio.timeout(HANDSHAKE_SECONDS):
                while not (first := await self._receive()):
                    pass
            self._device = self._channel.peer.id
            async with self._workers.one() as worker:
                await self._relay(worker, [self._device.encode(), *first])
        except (Refused, ChannelBroken) as error:
            _log.warning("turned a device away: %s", error)
            self._channel.tell_why(messages.encode(Failed("trust", str(error))))
            with contextlib.suppress(ConnectionError):
                await self._flush()
        except (_Gone, ConnectionError, TimeoutError):
            if not self._answered:
                _log.warning("device %s left or fell silent before its recording was done", self._device)

    async def _relay(self, worker: Worker, first: list[bytes]) -> None:
        """Ends when the device hangs up, which it does once it has its answer."""
        answering = asyncio.create_task(self._answer(worker))
        try:
            received = first
            while True:
                for message in received:
                    await worker.send(message)
                received = await self._receive()
        finally:
            answering.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await answering

    async def _answer(self, worker: Worker) -> None:
        async for batch in worker.notes():
            for note in batch:
                if isinstance(note, notes.Unsigned):
                    self._channel.send(await asyncio.to_thread(self._signed, note))
                    self._answered = True
                elif isinstance(note, notes.Relay):
                    self._channel.send(note.message)
                    self._answered = note.last
                elif isinstance(note, notes.KernelLog):
                    for line in note.lines:
                        _log.info("kernel of device %s: %s", self._device, line)
            await self._flush()
            if self._answered:
                return
        _log.error("the worker of device %s died", self._device)
        self._channel.send(messages.encode(Failed("link", "the recorder's worker died; try again")))
        await self._flush()

    def _signed(self, unsigned: notes.Unsigned) -> bytes:
        try:
            recording = sign(RECORDING, unsigned.body, self._recorder.signer)
        except ValueError as error:
            return messages.encode(Failed("input", f"{error}; put more jobs in a submission with --chain"))
        _log.info("signed a recording of %d bytes for device %s", len(recording), self._device)
        return messages.encode(Finished(recording, unsigned.history, unsigned.tally), compress=False)

    async def _receive(self) -> list[bytes]:
        message = await self._socket.receive(IDLE_SECONDS)
        if message.type is not WSMsgType.BINARY:
            raise _Gone
        was_established = self._channel.established
        received = self._channel.feed(message.data)
        if not was_established:
            await self._flush()
        return received

    async def _flush(self) -> None:
        async with self._sending:
            ciphertext = self._channel.drain()
            for start in range(0, len(ciphertext), MAX_CARRIED):
                await self._socket.send_bytes(ciphertext[start : start + MAX_CARRIED])
