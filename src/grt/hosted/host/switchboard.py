"""Defines `Switchboard`, which joins the parties' connections to one TEE, and accounts for what passes."""

import asyncio
import itertools
import logging
import time

from client_tee.protocol.commands import Relay, Relayed
from cloud_recorder.server.http_server import InactiveConnections
from cloud_recorder.server.logs import log
from cloud_recorder.tracebacks import redacted_traceback
from grt.errors import Error
from grt.hosted.host.connection import PartySocket
from grt.hosted.host.hosting_tee import HostingTee
from grt.hosted.host.metrics import HostMetrics, Outcome
from grt.hosted.host.pump import Pump
from grt.hosted.host.settings import HostSettings
from grt.tee.client import LEFT_TO_NUMPY
from grt_trust.attestation.revocations import Revocations

NO_NEWS = Relayed([], [], [], "waiting", busy=False, running=0, waiting=0, served=0)


class Switchboard:
    """It lives as long as its TEE, and runs on the event loop, where it never waits for a socket."""

    def __init__(
        self, tee: HostingTee, settings: HostSettings, inactive: InactiveConnections, metrics: HostMetrics
    ) -> None:
        self.tee = tee
        self.latest = NO_NEWS  # the TEE's last answer
        self.connections: dict[int, PartySocket] = {}
        self._settings = settings
        self._inactive = inactive
        self._metrics = metrics
        self._revocations: tuple[Revocations, ...] = ()  # that the open connections have been offered
        self._numbers = itertools.count(1)
        self._is_drained = asyncio.Event()
        self._is_empty = asyncio.Event()
        self._is_empty.set()
        self._pump = Pump(tee, self._deliver, self._note_load)
        self.failure = self._pump.failure

    async def serve(self, connection: PartySocket) -> None:
        """Relays between a connection and the TEE, until either ends it."""
        number, started = next(self._numbers), time.monotonic()
        self.connections[number] = connection
        self._is_empty.clear()
        self._pump.tell(Relay(opened=[number]))
        try:
            outcome = await connection.serve(lambda piece: self._pump.tell(Relay(received=[(number, piece)])))
        finally:
            self._pump.tell(Relay(closed=[number]))
            del self.connections[number]
            if not self.connections:
                self._is_empty.set()
        self._metrics.connections.labels(outcome).inc()
        log("connection ended", outcome=outcome, seconds=round(time.monotonic() - started, 3))

    async def drain(self) -> None:
        """Has the TEE refuse new requests. Returns once the answers to the others are delivered."""
        self._pump.tell(Relay(draining=True))
        await self._is_drained.wait()
        for connection in self.connections.values():
            if connection.is_admitted or connection.outcome:
                connection.finish("shutdown")
            else:
                connection.cut("shutdown")
        await self._is_empty.wait()

    async def close(self, outcome: Outcome) -> None:
        """Cuts all connections, and ends the TEE."""
        self._pump.stop()
        self._is_drained.set()
        for connection in self.connections.values():
            connection.cut(outcome)
        await asyncio.to_thread(self.tee.close)

    def _deliver(self, news: Relay, relayed: Relayed) -> None:
        connections = self.connections  # Any of the numbers may be of one that has closed meanwhile.
        revocations = self.tee.revocations
        for number in news.opened:
            if connection := connections.get(number):
                connection.hand_on(revocations)  # ahead of the TEE's first bytes
                self._limit_backlog_after(connection)
        for number, piece in news.received:
            if connection := connections.get(number):
                connection.note_taken(piece)
        for number in relayed.admitted:
            if connection := connections.get(number):
                connection.admit()
                self._inactive.remove(connection.transport)
        for number, ciphertext in relayed.sent:
            if connection := connections.get(number):
                connection.send(ciphertext)
                self._limit_backlog_after(connection)
        if revocations is not self._revocations:
            self._hand_on(revocations)
        for number in relayed.ended:
            if connection := connections.get(number):
                connection.finish("dismissed" if connection.is_admitted else "refused")
                self._inactive.add(connection.transport)
        if news.draining and not relayed.busy:
            self._is_drained.set()
        self._account(news, relayed)

    def _hand_on(self, revocations: tuple[Revocations, ...]) -> None:
        for listed in revocations:
            if listed not in self._revocations:
                log("revocations loaded", authority=listed.authority, number=listed.number)
        self._revocations = revocations
        for connection in self.connections.values():
            connection.hand_on(revocations)
            self._limit_backlog_after(connection)

    def _limit_backlog_after(self, grown: PartySocket) -> None:
        if not grown.is_behind:
            return
        connections = self.connections.values()
        while sum(each.unsent_size for each in connections) > self._settings.backlog_mib << 20:
            max(connections, key=lambda each: each.unsent_size).cut("slow")

    def _account(self, news: Relay, relayed: Relayed) -> None:
        before, self.latest, metrics = self.latest, relayed, self._metrics
        for counter, amount in (
            (metrics.received_bytes, sum(len(piece) for _, piece in news.received)),
            (metrics.sent_bytes, sum(len(ciphertext) for _, ciphertext in relayed.sent)),
            (metrics.requests, relayed.served - before.served),
            (metrics.kernel_seconds, relayed.kernel_seconds - before.kernel_seconds),
        ):
            if amount > 0:
                counter.inc(amount)
        if relayed.phase != before.phase:
            metrics.phase.state(relayed.phase)
            log("phase changed", phase=relayed.phase)
        if relayed.fallbacks and not before.fallbacks:
            log(LEFT_TO_NUMPY, logging.WARNING)

    def _note_load(self, seconds: float, error: Exception | None) -> None:
        self._metrics.loads.labels("failed" if error else "loaded").inc()
        if error:
            log_failure("the model was not loaded", error)
        else:
            log("model loaded", seconds=round(seconds, 3))


def log_failure(event: str, error: Exception) -> None:
    """The TEE words its failures for the host, so they hold no secret. A bug's message is left out."""
    if isinstance(error, Error):
        log(event, logging.ERROR, reason=str(error))
    else:
        log(event, logging.ERROR, reason="a bug", where=redacted_traceback(error))
