"""Serves one device's connection to the recorder, from its TLS handshake to its signed recording.

TLS ends here, and the recording is signed here. A confined worker does all the rest, and this module relays
messages between it and the device. When a worker fails, its reason may quote the model, so it goes only to
the device. Only the reasons that the server writes itself are logged.
"""

import asyncio
import logging
import secrets
import time
from collections.abc import Coroutine
from typing import Any, NamedTuple, TypeVar, cast

from cloud_recorder.ipc import worker_messages
from cloud_recorder.server.admission import Busy, WorkerQueue
from cloud_recorder.server.http_server import InactiveConnections
from cloud_recorder.server.logs import log
from cloud_recorder.server.metrics import RecorderMetrics
from cloud_recorder.server.settings import RecorderSettings
from cloud_recorder.server.tls_socket import PeerGone, PeerSilent, TlsSocket
from cloud_recorder.server.worker_pool import Worker, WorkerLost, WorkerPool
from cloud_recorder.tracebacks import redacted_traceback
from gpushim import messages
from gpushim.messages import Blame, Failed, Finished
from gpushim.websocket import Inbox
from grt_trust.attestation.appraisal import require_unrevoked
from grt_trust.errors import ChannelBroken, Malformed, Oversized, Refused
from grt_trust.identity import RecorderIdentity
from grt_trust.signed_file import sign
from replayer.verify import RECORDING

POLICY_RETRY_SECONDS = 5

_BACKLOG = 256 << 10  # bytes that a device may send ahead of its worker
_OUTCOME_OF_FAILURE: dict[Blame, str] = {
    "input": "bad_request",
    "link": "bad_request",
    "trust": "untrusted",
    "gpu": "gpu_fault",
    "bug": "bug",
}
_LOG_LEVELS = {"signed": logging.INFO, "worker_lost": logging.ERROR, "bug": logging.ERROR}
_Result = TypeVar("_Result")


class ServerContext(NamedTuple):
    """The parts of the server that all connections share."""

    settings: RecorderSettings
    recorder: RecorderIdentity
    inactive: InactiveConnections
    admission: WorkerQueue
    workers: WorkerPool
    metrics: RecorderMetrics


class _Ending(NamedTuple):
    outcome: str  # one of `metrics.OUTCOMES`
    failure: Failed | None = None  # The server's own, to log and send. A worker's never comes here.


class DeviceConnection:
    """One device's connection, which asks for one recording."""

    def __init__(self, socket: TlsSocket, transport: asyncio.Transport, context: ServerContext) -> None:
        self._socket = socket
        self._transport = transport
        self._context = context
        self._id = secrets.token_hex(8)
        self._device: str | None = None
        self._started = time.monotonic()
        self._inbox = Inbox(_BACKLOG)

    async def serve(self) -> None:
        """Makes the recording, counts and logs how that ended, and delivers the last message."""
        outcome, failure = await self._run_to_ending()
        seconds = time.monotonic() - self._started
        self._context.metrics.recordings.labels(outcome).inc()
        if outcome == "signed":
            self._context.metrics.seconds.observe(seconds)
        level = _LOG_LEVELS.get(outcome, logging.WARNING)
        details = {"reason": failure.reason} if failure else {}
        self._log("ended", level, outcome=outcome, seconds=round(seconds, 3), **details)
        if outcome != "link_lost":
            settings = self._context.settings
            # A large recording may take minutes to transfer over a slow link.
            time_to_deliver = settings.recording_seconds if outcome == "signed" else None
            self._context.inactive.add(self._transport, time_to_deliver)
            await self._socket.finish(failure, settings.idle_seconds)

    async def _run_to_ending(self) -> _Ending:
        """Waits for the request and makes the recording. Every exception becomes an ending."""
        settings = self._context.settings
        try_again = f"try again (recording {self._id})"
        try:
            first_messages = await _run_with(self._socket.receive(), self._socket.send_heartbeats())
            self._context.inactive.remove(self._transport)
            self._device = self._socket.channel.peer.id
            async with asyncio.timeout(settings.recording_seconds):
                outcome = await _run_with(
                    self._record(), self._fill_inbox(first_messages), self._socket.send_heartbeats()
                )
            return _Ending(outcome)
        except Busy as busy:
            return _Ending("busy", Failed("link", f"the recorder is busy: {busy}", busy.retry_after))
        except WorkerLost as loss:
            reason = f"the recorder's worker {loss}; {try_again}"
            return _Ending("worker_lost", Failed("link", reason, retry_after=0))
        except Oversized:
            limit = f"the recorder's limit of {settings.message_kib} KiB"
            reason = f"a message is above {limit}; record a smaller model"
            return _Ending("bad_request", Failed("input", reason))
        except Refused as error:
            return _Ending("untrusted", Failed("trust", str(error)))
        except ChannelBroken as error:
            return _Ending("bad_request", Failed("link", str(error), retry_after=0))
        except PeerSilent:
            reason = f"the recorder received nothing for {settings.idle_seconds:g} s; {try_again}"
            return _Ending("timed_out", Failed("link", reason, retry_after=0))
        except TimeoutError:
            limit = f"the recorder's limit of {settings.recording_seconds:g} s"
            reason = f"the recording took longer than {limit}; use a faster mode or link"
            return _Ending("timed_out", Failed("link", reason))
        except (PeerGone, ConnectionError):
            return _Ending("link_lost")
        except Exception as error:
            self._log("bug", logging.ERROR, where=redacted_traceback(error))
            return _Ending("bug", Failed("bug", f"see the recorder's log for recording {self._id}"))

    async def _fill_inbox(self, received: list[bytes]) -> None:
        while True:
            for message in received:
                await self._inbox.put(message)
            received = await self._socket.receive(self._context.settings.idle_seconds)

    async def _record(self) -> str:
        """Waits for a worker, relays between it and the device, and returns the outcome."""
        context = self._context
        device = self._socket.channel.peer.id
        queued_at = time.monotonic()
        async with context.admission.admit(device), context.workers.fresh_worker() as worker:
            waited = time.monotonic() - queued_at
            context.metrics.queue_seconds.observe(waited)
            self._log("admitted", queue_seconds=round(waited, 3))
            await worker.send(device.encode())
            return await _run_with(self._relay_to_device(worker), self._relay_to_worker(worker))

    async def _relay_to_worker(self, worker: Worker) -> None:
        while True:
            await worker.send(await self._inbox.get())

    async def _relay_to_device(self, worker: Worker) -> str:
        """Passes the worker's messages on until its last one, and returns the outcome.

        The last message is only queued, so that a slow link does not keep a worker occupied.
        """
        channel = self._socket.channel
        while True:
            for message in await worker.receive():
                match message:
                    case worker_messages.ToDevice():
                        channel.send(message.message)
                    case worker_messages.UnsignedRecording():
                        outcome, answer = await asyncio.to_thread(self._sign, message)
                        channel.send(answer)
                        return outcome
                    case Failed():
                        # A worker chooses the reason's size, and must not make the event loop compress it.
                        channel.send(messages.encode(message, compress=False))
                        return _OUTCOME_OF_FAILURE[message.blame]
                    case worker_messages.BugTrace():
                        self._log("bug", logging.ERROR, where=message.where)
                    case worker_messages.KernelLog():
                        for line in message.lines:
                            self._log("kernel", line=line)
            await self._socket.flush()

    def _sign(self, unsigned: worker_messages.UnsignedRecording) -> tuple[str, bytes]:
        """Returns the outcome, and the encoded last message for the device."""
        self._require_unrevoked_device()
        kind = RECORDING._replace(version=unsigned.version)  # A device of release 0.1 reads only version 1.
        try:
            recording = sign(kind, unsigned.body, self._context.recorder.signer)
        except ValueError as error:  # the recording is too large
            advice = "put more jobs in a submission with --chain"
            return "bad_request", messages.encode(Failed("input", f"{error}; {advice}"))
        finished = Finished(recording, unsigned.history, unsigned.stats)
        return "signed", messages.encode(finished, compress=False)

    def _require_unrevoked_device(self) -> None:
        """Judges by the policy as it is now, since the handshake may have been many minutes ago."""
        try:
            policy = self._context.recorder.read_policy()
        except (Malformed, Refused, OSError):
            raise Busy("its policy is unusable", POLICY_RETRY_SECONDS) from None
        try:
            require_unrevoked(self._socket.channel.peer, "device", policy)
        except Refused as error:
            raise Refused(f"the recorder no longer trusts this device: {error}") from None

    def _log(self, event: str, level: int = logging.INFO, **fields: object) -> None:
        log(event, level, recording=self._id, device=self._device, **fields)


async def _run_with(main: Coroutine[Any, Any, _Result], *background: Coroutine[Any, Any, None]) -> _Result:
    """Runs `main` beside coroutines that never return. Returns its result, or raises the first exception."""
    main_task = asyncio.create_task(main)
    tasks: list[asyncio.Task[Any]] = [main_task, *map(asyncio.create_task, background)]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        first = main_task if main_task in done else done.pop()
        return cast(_Result, first.result())
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
