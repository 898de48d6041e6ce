"""One device's recording: TLS ends here, and a worker does all the rest but the signing."""

import asyncio
import logging
import secrets
import time
from collections.abc import Coroutine
from typing import Any, NamedTuple, TypeVar, cast

from cloud_recorder.ipc import worker_messages
from cloud_recorder.server.admission import Admission, Busy, Lobby
from cloud_recorder.server.logs import log, whereabouts
from cloud_recorder.server.metrics import Metrics
from cloud_recorder.server.settings import RecorderSettings
from cloud_recorder.server.tls_socket import PeerGone, PeerSilent, TlsSocket
from cloud_recorder.server.worker_pool import Worker, WorkerLost, WorkerPool
from gpushim import messages
from gpushim.messages import Failed, Finished
from gpushim.websocket import Inbox
from grt_trust.errors import ChannelBroken, Oversized, Refused
from grt_trust.identity import RecorderIdentity
from grt_trust.signed_file import sign
from replayer.verify import RECORDING

_BACKLOG = 256 << 10  # bytes that a device may send ahead of its worker
_OUTCOMES = {
    "input": "bad_request",
    "link": "bad_request",
    "trust": "untrusted",
    "gpu": "gpu_fault",
    "bug": "bug",
}
_LEVELS = {"signed": logging.INFO, "worker_lost": logging.ERROR, "bug": logging.ERROR}
_Result = TypeVar("_Result")


class ServerContext(NamedTuple):
    """What all connections share."""

    settings: RecorderSettings
    recorder: RecorderIdentity
    lobby: Lobby
    admission: Admission
    workers: WorkerPool
    metrics: Metrics


class _Ending(NamedTuple):
    outcome: str
    last_word: Failed | None = None  # unless the worker has said it; only the daemon's own are logged


class Connection:
    def __init__(self, line: TlsSocket, transport: asyncio.Transport, service: ServerContext) -> None:
        self._line = line
        self._transport = transport
        self._service = service
        self._id = secrets.token_hex(8)
        self._device: str | None = None
        self._started = time.monotonic()
        self._inbox = Inbox(_BACKLOG)

    async def serve(self) -> None:
        outcome, last_word = await self._ending()
        seconds = time.monotonic() - self._started
        self._service.metrics.recordings.labels(outcome).inc()
        if outcome == "signed":
            self._service.metrics.seconds.observe(seconds)
        said = {"reason": last_word.reason} if last_word else {}
        self._log(
            "ended", _LEVELS.get(outcome, logging.WARNING), outcome=outcome, seconds=round(seconds, 3), **said
        )
        if outcome != "link_lost":
            settings = self._service.settings
            # A large recording may take minutes to cross a slow link.
            self._service.lobby.enter(
                self._transport, settings.recording_seconds if outcome == "signed" else None
            )
            await self._line.part(last_word, settings.idle_seconds)

    async def _ending(self) -> _Ending:
        settings, again = self._service.settings, f"try again (recording {self._id})"
        try:
            first = await _first_of(self._line.receive(), self._line.beat())
            self._service.lobby.leave(self._transport)
            self._device = self._line.channel.peer.id
            async with asyncio.timeout(settings.recording_seconds):
                return _Ending(await _first_of(self._record(), self._listen(first), self._line.beat()))
        except Busy as busy:
            return _Ending("busy", Failed("link", f"the recorder is busy: {busy}", busy.retry_after))
        except WorkerLost as loss:
            return _Ending("worker_lost", Failed("link", f"the recorder's worker {loss}; {again}", 0))
        except Oversized:
            limit = f"the recorder's limit of {settings.message_kib} KiB"
            return _Ending(
                "bad_request", Failed("input", f"a message is above {limit}; record a smaller model")
            )
        except Refused as error:
            return _Ending("untrusted", Failed("trust", str(error)))
        except ChannelBroken as error:
            return _Ending("bad_request", Failed("link", str(error), 0))
        except PeerSilent:
            silence = f"the recorder heard nothing for {settings.idle_seconds:g} s"
            return _Ending("timed_out", Failed("link", f"{silence}; {again}", 0))
        except TimeoutError:
            limit = f"the recorder's limit of {settings.recording_seconds:g} s"
            return _Ending(
                "timed_out", Failed("link", f"the recording passed {limit}; use a faster mode or link")
            )
        except (PeerGone, ConnectionError):
            return _Ending("link_lost")
        except Exception as error:
            self._log("bug", logging.ERROR, where=whereabouts(error))
            return _Ending("bug", Failed("bug", f"see the recorder's log for recording {self._id}"))

    async def _listen(self, received: list[bytes]) -> None:
        while True:
            for message in received:
                await self._inbox.put(message)
            received = await self._line.receive(self._service.settings.idle_seconds)

    async def _record(self) -> str:
        service, device, asked = self._service, self._line.channel.peer.id, time.monotonic()
        async with service.admission.turn(device), service.workers.one() as worker:
            service.metrics.queue_seconds.observe(waited := time.monotonic() - asked)
            self._log("admitted", queue_seconds=round(waited, 3))
            await worker.send(device.encode())
            return await _first_of(self._answer(worker), self._feed(worker))

    async def _feed(self, worker: Worker) -> None:
        while True:
            await worker.send(await self._inbox.get())

    async def _answer(self, worker: Worker) -> str:
        """The last message is only queued, so that a slow link does not hold the worker's place."""
        channel = self._line.channel
        while True:
            for note in await worker.hear():
                match note:
                    case worker_messages.UnsignedRecording():
                        outcome, message = await asyncio.to_thread(self._signed, note)
                        channel.send(message)
                        return outcome
                    case worker_messages.Relay():
                        channel.send(note.message)
                    case worker_messages.WorkerFailure():
                        channel.send(note.message)
                        if note.where:
                            self._log("bug", logging.ERROR, where=note.where)
                        return _OUTCOMES[note.blame]
                    case worker_messages.KernelLog():
                        for line in note.lines:
                            self._log("kernel", line=line)
            await self._line.flush()

    def _signed(self, unsigned: worker_messages.UnsignedRecording) -> tuple[str, bytes]:
        try:
            recording = sign(RECORDING, unsigned.body, self._service.recorder.signer)
        except ValueError as error:
            way_out = "put more jobs in a submission with --chain"
            return "bad_request", messages.encode(Failed("input", f"{error}; {way_out}"))
        return "signed", messages.encode(
            Finished(recording, unsigned.history, unsigned.stats), compress=False
        )

    def _log(self, event: str, level: int = logging.INFO, **fields: object) -> None:
        log(event, level, recording=self._id, device=self._device, **fields)


async def _first_of(main: Coroutine[Any, Any, _Result], *endless: Coroutine[Any, Any, None]) -> _Result:
    """The result of `main`, or the first exception of any."""
    leader = asyncio.create_task(main)
    tasks: list[asyncio.Task[Any]] = [leader, *map(asyncio.create_task, endless)]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return cast(_Result, (leader if leader in done else done.pop()).result())
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
