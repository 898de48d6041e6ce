"""Starts and stops the recorder's server, and holds its HTTP routes.

`/` upgrades to the WebSocket for a recording, which `cloud_recorder.server.connection` then serves. TLS runs
inside that WebSocket, so a proxy in front of the server need not be trusted. `/healthz`, `/readyz` and
`/metrics` are for the operator.
"""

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
from cloud_recorder.server.admission import Admission, Busy, InactiveConnections
from cloud_recorder.server.connection import Connection, ServerContext
from cloud_recorder.server.logs import log
from cloud_recorder.server.metrics import Metrics
from cloud_recorder.server.priors import load_priors
from cloud_recorder.server.settings import RecorderSettings
from cloud_recorder.server.tls_socket import TlsSocket
from cloud_recorder.server.worker_pool import WorkerLost, WorkerPool
from gpushim.websocket import MAX_MESSAGE_SIZE
from grt_trust import identity_store
from grt_trust.attestation.authority import endorse_if_development
from grt_trust.errors import Malformed, Refused
from grt_trust.identity import RecorderIdentity
from grt_trust.tls import Channel

_BACKLOG = 1024
_SHUTDOWN_SECONDS = 0.1
_POLICY_RETRY_SECONDS = 5


def listen(host: str, port: int) -> socket.socket:
    """Returns a listening socket. There is only one, so that port 0 picks only one port. Raises OSError.

    `::` means every address: IPv6 and IPv4, or IPv4 alone on a machine without IPv6.
    """
    family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
    everywhere = address[0] == "::"
    if everywhere and not socket.has_dualstack_ipv6():
        return listen("0.0.0.0", port)
    return socket.create_server(address, family=family, backlog=_BACKLOG, dualstack_ipv6=everywhere)


class RecorderServer:
    """The server's aiohttp application, which keeps track of the recordings under way."""

    def __init__(self, context: ServerContext) -> None:
        self._context = context
        self._recordings: set[asyncio.Transport] = set()
        self._no_recordings = asyncio.Event()
        self._no_recordings.set()
        self._policy_digest: str | None = context.recorder.policy.digest  # None while it is unusable
        context.metrics.running.set_function(lambda: context.admission.running)
        context.metrics.queued.set_function(lambda: context.admission.queued)
        context.metrics.handshakes.set_function(lambda: len(context.inactive))
        self.app = web.Application()
        self.app.router.add_get("/", self._record, allow_head=False)
        for path, handler in (
            ("/healthz", self._health),
            ("/readyz", self._ready),
            ("/metrics", self._metrics),
        ):
            self.app.router.add_get(path, handler)

    async def drain(self) -> None:
        """Stops admitting devices, and waits up to `drain_seconds` for the recordings under way."""
        self._context.admission.draining = True
        log("draining", connections=len(self._recordings))
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._no_recordings.wait(), self._context.settings.drain_seconds)

    async def abort_recordings(self) -> None:
        for transport in self._recordings:
            transport.abort()
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._no_recordings.wait(), _SHUTDOWN_SECONDS)

    async def _record(self, request: web.Request) -> web.StreamResponse:
        # Compression would falsify the byte counts, and ciphertext does not compress.
        websocket = web.WebSocketResponse(compress=False, max_msg_size=MAX_MESSAGE_SIZE + 1, autoping=False)
        if not websocket.can_prepare(request):
            return _text_response("this is a grt recorder, which speaks WebSocket", 426)
        try:
            self._context.admission.check_room()
            channel = await self._new_channel()
        except Busy as busy:
            self._context.metrics.recordings.labels("busy").inc()
            return _text_response(f"busy: {busy}", 503, {"Retry-After": str(busy.retry_after)})
        if not (transport := request.transport):
            return _text_response("gone", 400)
        self._recordings.add(transport)
        self._no_recordings.clear()
        try:
            await websocket.prepare(request)
            await Connection(TlsSocket(websocket, channel), transport, self._context).serve()
        except ConnectionError:
            return _text_response("gone", 400)
        finally:
            transport.abort()  # a closing handshake could wait for ever on a device that does not read
            self._recordings.remove(transport)
            if not self._recordings:
                self._no_recordings.set()
        return websocket

    async def _new_channel(self) -> Channel:
        """Returns a TLS channel under the policy that is on disk now. Raises Busy if that is unusable."""
        recorder = self._context.recorder
        try:
            channel = await asyncio.to_thread(recorder.channel, self._context.settings.message_kib << 10)
        except (Malformed, Refused, OSError) as error:
            if self._policy_digest:
                log("admitting no device", logging.ERROR, reason=str(error))
            self._policy_digest = None
            raise Busy("its policy is unusable", _POLICY_RETRY_SECONDS) from None
        if self._policy_digest != recorder.policy.digest:
            self._policy_digest = recorder.policy.digest
            log("policy loaded", policy=self._policy_digest, revision=recorder.policy.revision)
        return channel

    async def _health(self, request: web.Request) -> web.Response:
        return _text_response("ok")

    async def _ready(self, request: web.Request) -> web.Response:
        """Answers the readiness probe.

        A full queue still counts as ready, or all its load would move to the other replicas at once.
        """
        if self._context.admission.draining:
            return _text_response("draining", 503)
        try:
            await self._new_channel()
        except Busy as busy:
            return _text_response(str(busy), 503)
        return _text_response("ready")

    async def _metrics(self, request: web.Request) -> web.Response:
        body = await asyncio.to_thread(generate_latest, self._context.metrics.registry)
        response = web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_LATEST})
        response.force_close()
        return response


def _text_response(text: str, status: int = 200, headers: dict[str, str] | None = None) -> web.Response:
    response = web.Response(text=f"{text}\n", status=status, headers=headers)
    response.force_close()  # or it would stay open, and count as an inactive connection
    return response


class _TrackedProtocol(asyncio.Protocol):
    """A wrapper that counts a connection as inactive from its first moment, and so limits its time.

    aiohttp alone would wait for ever for the HTTP request.
    """

    def __init__(self, handler: asyncio.Protocol, inactive: InactiveConnections) -> None:
        self._handler = handler
        self._inactive = inactive

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._inactive.add(self._transport)
        self._handler.connection_made(transport)

    def connection_lost(self, error: Exception | None) -> None:
        self._inactive.remove(self._transport)
        self._handler.connection_lost(error)

    def data_received(self, data: bytes) -> None:
        self._handler.data_received(data)

    def pause_writing(self) -> None:
        self._handler.pause_writing()

    def resume_writing(self) -> None:
        self._handler.resume_writing()


@contextlib.asynccontextmanager
async def running(
    home: Path, listener: socket.socket, settings: RecorderSettings
) -> AsyncIterator[RecorderServer]:
    """Runs a recorder on `listener` for as long as the block lasts.

    Raises ToolchainError if a driver cannot be built, Malformed or Refused if the home is unusable, and
    Malformed if a history cannot be read.
    """
    if not identity_store.has_recorder(home):
        raise Malformed(
            f"{home} is a device's home, with no recorder's key; record with --server, "
            "or make a recorder's home with `grt init --authority HOME --recorder`"
        )
    _allow_many_descriptors()
    stack = load_stack(settings.kernel_source, settings.driver_plugin)
    stack = stack._replace(priors=load_priors(settings.history, stack.drivers))
    metrics = Metrics()
    inactive = InactiveConnections(settings)
    async with contextlib.AsyncExitStack() as cleanup:
        workers = WorkerPool(stack, settings, metrics)
        cleanup.push_async_callback(workers.close)
        workers.warm_up()
        await asyncio.sleep(0.001)  # lets the fork server start while the keys are derived
        with contextlib.suppress(OSError):  # if it fails, devices will report that the stack is not endorsed
            endorse_if_development(home, stack.measurement)
        recorder = RecorderIdentity.load(home, stack.code)
        try:
            await workers.check_workers_start()
        except WorkerLost:
            raise Malformed("no worker can start; check the limits on memory and processes") from None

        context = ServerContext(settings, recorder, inactive, Admission(settings), workers, metrics)
        server = RecorderServer(context)
        runner = web.AppRunner(server.app, access_log=None, shutdown_timeout=_SHUTDOWN_SECONDS)
        await runner.setup()
        cleanup.push_async_callback(runner.cleanup)
        cleanup.push_async_callback(server.abort_recordings)
        handlers = cast(web.Server, runner.server)
        acceptor = await asyncio.get_running_loop().create_server(
            lambda: _TrackedProtocol(handlers(), inactive), sock=listener, backlog=_BACKLOG
        )
        cleanup.callback(acceptor.close)
        log("started", recorder=recorder.id, stack=stack.measurement, policy=recorder.policy.digest)
        yield server


def _allow_many_descriptors() -> None:
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
