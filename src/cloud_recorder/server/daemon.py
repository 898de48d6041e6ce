"""The recorder's server. TLS runs inside the WebSocket, so a proxy in front of it need not be trusted."""

import asyncio
import contextlib
import logging
import resource
import socket
from collections.abc import AsyncIterator
from pathlib import Path
from typing import cast

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from cloud_recorder.drivers import load_stack
from cloud_recorder.server.admission import Admission, Busy, Lobby
from cloud_recorder.server.connection import Connection, ServerContext
from cloud_recorder.server.logs import log
from cloud_recorder.server.metrics import Metrics
from cloud_recorder.server.settings import RecorderSettings
from cloud_recorder.server.tls_socket import TlsSocket
from cloud_recorder.server.worker_pool import WorkerLost, WorkerPool
from gpushim.websocket import MAX_CARRIED
from grt_trust import identity_store
from grt_trust.attestation.authority import endorse_if_development
from grt_trust.errors import Malformed, Refused
from grt_trust.identity import RecorderIdentity
from grt_trust.tls import Channel

_BACKLOG = 1024
_SHUTDOWN_SECONDS = 0.1
_POLICY_RETRY_SECONDS = 5


def listen(host: str, port: int) -> socket.socket:
    """One socket, so that port 0 gives one port. Raises OSError.

    `::` means every address: IPv6 and IPv4, or IPv4 alone on a machine without IPv6.
    """
    family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
    everywhere = address[0] == "::"
    if everywhere and not socket.has_dualstack_ipv6():
        return listen("0.0.0.0", port)
    return socket.create_server(address, family=family, backlog=_BACKLOG, dualstack_ipv6=everywhere)


class Daemon:
    def __init__(self, service: ServerContext) -> None:
        self._service = service
        self._recordings: set[asyncio.Transport] = set()
        self._quiet = asyncio.Event()
        self._quiet.set()
        self._policy: str | None = service.recorder.policy.digest
        service.metrics.running.set_function(lambda: service.admission.running)
        service.metrics.queued.set_function(lambda: service.admission.queued)
        service.metrics.handshakes.set_function(lambda: len(service.lobby))
        self.app = web.Application()
        self.app.router.add_get("/", self._record, allow_head=False)
        for path, handler in (
            ("/healthz", self._health),
            ("/readyz", self._ready),
            ("/metrics", self._metrics),
        ):
            self.app.router.add_get(path, handler)

    async def drain(self) -> None:
        """Admits no more, and waits for those who are in."""
        self._service.admission.draining = True
        log("draining", connections=len(self._recordings))
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._quiet.wait(), self._service.settings.drain_seconds)

    async def cut_off(self) -> None:
        for transport in self._recordings:
            transport.abort()
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._quiet.wait(), _SHUTDOWN_SECONDS)

    async def _record(self, request: web.Request) -> web.StreamResponse:
        # No compression: it would falsify byte counts, and ciphertext has nothing to gain.
        websocket = web.WebSocketResponse(compress=False, max_msg_size=MAX_CARRIED + 1, autoping=False)
        if not websocket.can_prepare(request):
            return _text("this is a grt recorder, which speaks WebSocket", 426)
        try:
            self._service.admission.check_room()
            channel = await self._channel()
        except Busy as busy:
            self._service.metrics.recordings.labels("busy").inc()
            return _text(f"busy: {busy}", 503, {"Retry-After": str(busy.retry_after)})
        if not (transport := request.transport):
            return _text("gone", 400)
        self._recordings.add(transport)
        self._quiet.clear()
        try:
            await websocket.prepare(request)
            await Connection(TlsSocket(websocket, channel), transport, self._service).serve()
        except ConnectionError:
            return _text("gone", 400)
        finally:
            transport.abort()  # a closing handshake could wait for ever on a device that does not read
            self._recordings.remove(transport)
            if not self._recordings:
                self._quiet.set()
        return websocket

    async def _channel(self) -> Channel:
        """Under the policy as it is on disk now."""
        recorder = self._service.recorder
        try:
            channel = await asyncio.to_thread(recorder.channel, self._service.settings.message_kib << 10)
        except (Malformed, Refused, OSError) as error:
            if self._policy:
                log("admitting no device", logging.ERROR, reason=str(error))
            self._policy = None
            raise Busy("its policy is unusable", _POLICY_RETRY_SECONDS) from None
        if self._policy != recorder.policy.digest:
            self._policy = recorder.policy.digest
            log("policy loaded", policy=self._policy, revision=recorder.policy.revision)
        return channel

    async def _health(self, request: web.Request) -> web.Response:
        return _text("ok")

    async def _ready(self, request: web.Request) -> web.Response:
        """A full queue is not unready: that would move its load to the others, all at once."""
        if self._service.admission.draining:
            return _text("draining", 503)
        try:
            await self._channel()
        except Busy as busy:
            return _text(str(busy), 503)
        return _text("ready")

    async def _metrics(self, request: web.Request) -> web.Response:
        body = await asyncio.to_thread(generate_latest, self._service.metrics.registry)
        response = web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_LATEST})
        response.force_close()
        return response


def _text(text: str, status: int = 200, headers: dict[str, str] | None = None) -> web.Response:
    response = web.Response(text=f"{text}\n", status=status, headers=headers)
    response.force_close()  # or it would wait in the lobby
    return response


class _Arrival(asyncio.Protocol):
    """Puts a connection in the lobby from its first moment. aiohttp would wait for ever for its request."""

    def __init__(self, handler: asyncio.Protocol, lobby: Lobby) -> None:
        self._handler = handler
        self._lobby = lobby

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._lobby.enter(self._transport)
        self._handler.connection_made(transport)

    def connection_lost(self, error: Exception | None) -> None:
        self._lobby.leave(self._transport)
        self._handler.connection_lost(error)

    def data_received(self, data: bytes) -> None:
        self._handler.data_received(data)

    def pause_writing(self) -> None:
        self._handler.pause_writing()

    def resume_writing(self) -> None:
        self._handler.resume_writing()


@contextlib.asynccontextmanager
async def running(home: Path, listener: socket.socket, settings: RecorderSettings) -> AsyncIterator[Daemon]:
    """Serves for as long as the block lasts. Raises ToolchainError, or Malformed or Refused for the home."""
    if not identity_store.has_recorder(home):
        raise Malformed(
            f"{home} is a device's home, with no recorder's key; record with --server, "
            "or make a recorder's home with `grt init --authority HOME --recorder`"
        )
    _allow_many_descriptors()
    stack, metrics, lobby = load_stack(settings.kernel_source), Metrics(), Lobby(settings)
    async with contextlib.AsyncExitStack() as undo:
        workers = WorkerPool(stack, settings, metrics)
        undo.push_async_callback(workers.close)
        workers.warm_up()
        await asyncio.sleep(0.001)  # lets the forker start while the keys are derived
        with contextlib.suppress(OSError):  # devices will say that the stack is not endorsed
            endorse_if_development(home, stack.measurement)
        recorder = RecorderIdentity.load(home, stack.code)
        try:
            await workers.try_one()
        except WorkerLost:
            raise Malformed("no worker can start; check the limits on memory and processes") from None

        daemon = Daemon(ServerContext(settings, recorder, lobby, Admission(settings), workers, metrics))
        runner = web.AppRunner(daemon.app, access_log=None, shutdown_timeout=_SHUTDOWN_SECONDS)
        await runner.setup()
        undo.push_async_callback(runner.cleanup)
        undo.push_async_callback(daemon.cut_off)
        handlers = cast(web.Server, runner.server)
        server = await asyncio.get_running_loop().create_server(
            lambda: _Arrival(handlers(), lobby), sock=listener, backlog=_BACKLOG
        )
        undo.callback(server.close)
        log("started", recorder=recorder.id, stack=stack.measurement, policy=recorder.policy.digest)
        yield daemon


def _allow_many_descriptors() -> None:
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
