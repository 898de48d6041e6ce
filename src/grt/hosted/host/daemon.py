"""Starts and stops the host's server, and holds its HTTP routes.

`/channel` upgrades to the WebSocket that carries a party's channel to the TEE. `/healthz`, `/readyz`,
`/metrics` and `/status` are for the operator. Nothing that they say is attested.
"""

import asyncio
import contextlib
import logging
import math
import socket
from collections.abc import AsyncIterator, Collection
from pathlib import Path
from typing import Any

from aiohttp import web

from client_tee.protocol.commands import Relayed
from cloud_recorder.server.admission import Busy
from cloud_recorder.server.handing_on import Subscription
from cloud_recorder.server.http_server import (
    InactiveConnections,
    accepting,
    allow_many_descriptors,
    closing,
    metrics_response,
    new_websocket,
    text_response,
)
from cloud_recorder.server.logs import log
from grt.errors import InputError, as_user_errors
from grt.home.folder import Home
from grt.hosted.host.connection import PartySocket
from grt.hosted.host.hosting_tee import HostingTee
from grt.hosted.host.metrics import HostMetrics, HostPhase
from grt.hosted.host.rate_limit import RateLimit
from grt.hosted.host.settings import HostSettings
from grt.hosted.host.switchboard import NO_NEWS, Switchboard
from grt.hosted.host.tee_supervisor import TeeSupervisor
from grt.hosted.proxy.errors import ApiError
from grt.recordings.remote.endpoint import HOST
from grt.sealed.adapter_file import AdapterFile
from grt.sealed.model_file import HostedFile
from grt.tee.environment import secure_memory_mib
from grt.tee.free_memory import require_room_for
from grt_trust import identity_store
from grt_trust.jobs.hosting import require_adaptable

_USE_A_PROXY = "this is a grt host; run `grt proxy` with its address, and give your client the proxy's"
_LONGEST_WAIT_FOR_HANDSHAKE = 3.0  # A crowd waits its turn for this long, and the rest are told to come back.


class HostServer:
    """The server's aiohttp application."""

    def __init__(
        self, home: Home, path: Path, model: HostedFile, adapter: AdapterFile | None, settings: HostSettings
    ) -> None:
        self.inactive = InactiveConnections(settings.handshakes, settings.handshake_seconds)
        self._model = model
        self.adapter_facts: dict[str, Any] = (
            {"adapter": adapter.digest, "adapter_owner": adapter.owner.name} if adapter else {}
        )
        self._settings = settings
        self._handshakes = RateLimit(settings.handshakes_per_second)
        self._is_draining = False
        self._metrics = metrics = HostMetrics()
        self.supervisor = TeeSupervisor(
            lambda: HostingTee(home, path, model, adapter, settings), settings, self.inactive, metrics
        )
        metrics.running.set_function(lambda: self._latest.running)
        metrics.queued.set_function(lambda: self._latest.waiting)
        metrics.handshakes.set_function(lambda: len(self.inactive))
        self.app = web.Application()
        self.app.router.add_get(HOST.path, self._relay, allow_head=False)
        for route, handler in (
            ("/healthz", self._health),
            ("/readyz", self._ready),
            ("/metrics", self._show_metrics),
            ("/status", self._status),
        ):
            self.app.router.add_get(route, handler)
        self.app.router.add_route("*", "/{other:.*}", self._point_to_proxy)

    async def drain(self) -> None:
        """Takes no more connections or requests, and waits up to `drain_seconds` for those under way."""
        self._is_draining = True
        log("draining", requests=self._latest.running + self._latest.waiting)
        if switchboard := self.supervisor.switchboard:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(switchboard.drain(), self._settings.drain_seconds)

    @property
    def _latest(self) -> Relayed:
        switchboard = self.supervisor.switchboard
        return switchboard.latest if switchboard else NO_NEWS

    @property
    def _phase(self) -> HostPhase:
        return self._latest.phase if self.supervisor.switchboard else "starting"

    async def _relay(self, request: web.Request) -> web.StreamResponse:
        websocket = new_websocket()
        if not websocket.can_prepare(request):
            return text_response(_USE_A_PROXY, 426)
        try:
            await self._wait_for_handshake()
        except Busy as busy:
            self._metrics.connections.labels("busy").inc()
            return text_response(f"busy: {busy}", 503, {"Retry-After": str(busy.retry_after)})
        if not (transport := request.transport):
            return text_response("gone", 400)
        try:
            await websocket.prepare(request)
            connection = PartySocket(websocket, transport, self._settings, Subscription(request.headers))
            await self._require_switchboard().serve(connection)
        except (ConnectionError, Busy):
            return text_response("gone", 400)
        finally:
            transport.abort()  # A closing handshake could wait for ever on a peer that does not read.
        return websocket

    async def _wait_for_handshake(self) -> None:
        """Waits until the TEE can spare the time for another handshake, or raises Busy."""
        self._require_switchboard()
        if (delay := self._handshakes.delay()) > _LONGEST_WAIT_FOR_HANDSHAKE:
            raise Busy("too many are connecting", math.ceil(delay))
        self._handshakes.spend()
        await asyncio.sleep(delay)
        self._require_switchboard()

    def _require_switchboard(self) -> Switchboard:
        if self._is_draining:
            raise Busy("it is shutting down", 1)
        if not self.supervisor.switchboard:
            raise Busy("its TEE is starting", 1)
        return self.supervisor.switchboard

    async def _point_to_proxy(self, request: web.Request) -> web.Response:
        if request.path.startswith("/v1/"):  # OpenAI's clients show an error's text only in this form.
            return closing(web.json_response(ApiError(404, "unknown_url", _USE_A_PROXY).body(), status=404))
        return text_response(_USE_A_PROXY, 404)

    async def _health(self, request: web.Request) -> web.Response:
        return text_response("ok")

    async def _ready(self, request: web.Request) -> web.Response:
        """A full queue still counts as ready, or all its load would move to the other replicas at once."""
        state = "draining" if self._is_draining else self._phase
        return text_response(state, 200 if state == "ready" else 503)

    async def _show_metrics(self, request: web.Request) -> web.Response:
        switchboard = self.supervisor.switchboard
        connections: Collection[PartySocket] = switchboard.connections.values() if switchboard else ()
        self._metrics.admitted.set(sum(each.is_admitted and not each.outcome for each in connections))
        self._metrics.backlog_bytes.set(sum(each.unsent_size for each in connections))
        return await metrics_response(self._metrics.registry)

    async def _status(self, request: web.Request) -> web.Response:
        facts = {
            "phase": self._phase,
            "model": self._model.digest,
            "owner": self._model.owner.name,
            "local_recorder": not self._settings.server,
        }
        return closing(web.json_response(facts | self.adapter_facts))


@contextlib.asynccontextmanager
async def running(
    home: Home, path: Path, listener: socket.socket, settings: HostSettings, adapter_path: Path | None = None
) -> AsyncIterator[HostServer]:
    """Hosts the sealed model at `path` for as long as the block lasts. Raises `grt.Error` if it cannot."""
    model = _open_model(path)
    adapter = _open_adapter(adapter_path, model) if adapter_path else None
    home.ensure()
    if not (settings.server or identity_store.has_recorder(home.folder)):
        raise InputError(
            f"{home.folder} is a device's home, with no recorder's key; name a recorder with --server"
        )
    allow_many_descriptors()
    server = HostServer(home, path, model, adapter, settings)
    await server.supervisor.start()
    async with accepting(server.app, listener, server.inactive, server.supervisor.close):
        if not (model.card or settings.server):
            log("a local recorder shows this machine the hidden architecture; use --server", logging.WARNING)
        log(
            "started",
            model=model.digest,
            hidden=not model.card,
            local_recorder=not settings.server,
            **server.adapter_facts,
        )
        yield server


def _require_regular_file(path: Path) -> None:
    if path.exists() and not path.is_file():
        raise InputError(
            f"{path} is no regular file; give one, since the host reads it again for each release"
        )


def _open_adapter(path: Path, model: HostedFile) -> AdapterFile:
    _require_regular_file(path)
    if model.card:
        with as_user_errors():
            require_adaptable(model.card)
    adapter = AdapterFile(path)
    if adapter.card.model != model.digest:
        raise InputError(
            f"{path} is sealed for model {adapter.card.model[:16]}, not {model.digest[:16]}; "
            "have it sealed again for this one"
        )
    adapter.require_whole()
    return adapter


def _open_model(path: Path) -> HostedFile:
    _require_regular_file(path)
    model = HostedFile(path)
    model.require_whole()
    size, secure_mib = model.stream_size(), secure_memory_mib()
    require_room_for(size)
    if secure_mib and size > secure_mib << 20:
        raise InputError(
            f"the model's weights need {-(-size >> 20):,} MiB of memory, and GRT_SECURE_MEMORY gives the GPU "
            f"{secure_mib:,} MiB; raise it"
        )
    return model
