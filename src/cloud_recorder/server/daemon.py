"""Starts and stops the recorder's server, and holds its HTTP routes.

`/` upgrades to the WebSocket for a recording, which `cloud_recorder.server.connection` then serves. TLS runs
inside that WebSocket, so a proxy in front of the server need not be trusted. `/healthz`, `/readyz` and
`/metrics` are for the operator.
"""

import asyncio
import contextlib
import logging
import socket
from collections.abc import AsyncIterator
from pathlib import Path

from aiohttp import WSMsgType, web

from cloud_recorder.drivers import load_stack
from cloud_recorder.server.admission import Busy, WorkerQueue
from cloud_recorder.server.connection import POLICY_RETRY_SECONDS, DeviceConnection, ServerContext
from cloud_recorder.server.handing_on import Subscription
from cloud_recorder.server.http_server import (
    SHUTDOWN_SECONDS,
    InactiveConnections,
    accepting,
    allow_many_descriptors,
    metrics_response,
    new_websocket,
    text_response,
)
from cloud_recorder.server.logs import log
from cloud_recorder.server.metrics import RecorderMetrics
from cloud_recorder.server.priors import load_priors
from cloud_recorder.server.settings import RecorderSettings
from cloud_recorder.server.tls_socket import TlsSocket
from cloud_recorder.server.worker_pool import WorkerLost, WorkerPool
from grt_trust import identity_store
from grt_trust.attestation.authority import endorse_if_development
from grt_trust.errors import Malformed, Refused
from grt_trust.identity import RecorderIdentity
from grt_trust.tls import Channel


class RecorderServer:
    """The server's aiohttp application, which keeps track of the recordings under way."""

    def __init__(self, context: ServerContext) -> None:
        self._context = context
        self._recordings: set[asyncio.Transport] = set()
        self._no_recordings = asyncio.Event()
        self._no_recordings.set()
        self._policy_digest: str | None = context.recorder.policy.digest  # None while it is unusable
        self._shortcoming = ""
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
            await asyncio.wait_for(self._no_recordings.wait(), SHUTDOWN_SECONDS)

    async def _record(self, request: web.Request) -> web.StreamResponse:
        websocket = new_websocket()
        if not websocket.can_prepare(request):
            return text_response("this is a grt recorder, which speaks WebSocket", 426)
        try:
            self._context.admission.check_room()
            channel = await self._new_channel()
        except Busy as busy:
            self._context.metrics.recordings.labels("busy").inc()
            return text_response(f"busy: {busy}", 503, {"Retry-After": str(busy.retry_after)})
        if not (transport := request.transport):
            return text_response("gone", 400)
        self._recordings.add(transport)
        self._no_recordings.clear()
        try:
            await websocket.prepare(request)
            for signed_list in Subscription(request.headers).due(channel.policy.revocations):
                await websocket.send_frame(signed_list, WSMsgType.TEXT)
            await DeviceConnection(TlsSocket(websocket, channel), transport, self._context).serve()
        except ConnectionError:
            return text_response("gone", 400)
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
            raise Busy("its policy is unusable", POLICY_RETRY_SECONDS) from None
        if self._policy_digest != recorder.policy.digest:
            self._policy_digest = recorder.policy.digest
            log("policy loaded", policy=self._policy_digest, revision=recorder.policy.revision)
        self.warn_if_unacceptable()
        return channel

    def warn_if_unacceptable(self) -> None:
        """Logs why devices would refuse this recorder, once for each reason. Otherwise only they know."""
        reason = self._context.recorder.shortcoming()
        if reason and reason != self._shortcoming:
            log("devices may refuse this recorder", logging.WARNING, reason=reason)
        self._shortcoming = reason

    async def _health(self, request: web.Request) -> web.Response:
        return text_response("ok")

    async def _ready(self, request: web.Request) -> web.Response:
        """Answers the readiness probe.

        A full queue still counts as ready, or all its load would move to the other replicas at once.
        """
        if self._context.admission.draining:
            return text_response("draining", 503)
        try:
            await self._new_channel()
        except Busy as busy:
            return text_response(str(busy), 503)
        return text_response("ready")

    async def _metrics(self, request: web.Request) -> web.Response:
        return await metrics_response(self._context.metrics.registry)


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
            "or enrol a recorder's home with `grt init --request FILE --recorder`"
        )
    allow_many_descriptors()
    stack = load_stack(settings.kernel_source, settings.driver_plugin)
    stack = stack._replace(priors=load_priors(settings.history, stack.drivers))
    metrics = RecorderMetrics()
    inactive = InactiveConnections(settings.handshakes, settings.handshake_seconds)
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

        context = ServerContext(settings, recorder, inactive, WorkerQueue(settings), workers, metrics)
        server = RecorderServer(context)
        await cleanup.enter_async_context(accepting(server.app, listener, inactive, server.abort_recordings))
        log("started", recorder=recorder.id, stack=stack.measurement, policy=recorder.policy.digest)
        server.warn_if_unacceptable()
        yield server
