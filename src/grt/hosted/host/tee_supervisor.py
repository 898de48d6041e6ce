"""Defines `TeeSupervisor`, which starts the TEE, and replaces it when it dies, hangs or has a GPU fault."""

import asyncio
import logging
import time
from collections.abc import Callable

from cloud_recorder.server.http_server import InactiveConnections
from cloud_recorder.server.logs import log
from grt.errors import TeeDied
from grt.hosted.host.hosting_tee import HostingTee
from grt.hosted.host.metrics import HostMetrics
from grt.hosted.host.settings import HostSettings
from grt.hosted.host.switchboard import Switchboard, log_failure
from grt_trust.os.confinement.shortfall import shortfall

_FIRST_PAUSE = 1.0  # between two starts. It doubles while TEEs keep failing.
_LONGEST_PAUSE = 60.0
_HEALTHY_SECONDS = 300.0  # A TEE that has lasted this long is replaced at once.


class TeeSupervisor:
    def __init__(
        self,
        new_tee: Callable[[], HostingTee],
        settings: HostSettings,
        inactive: InactiveConnections,
        metrics: HostMetrics,
    ) -> None:
        self.switchboard: Switchboard | None = None  # unless there is no TEE
        self._new_tee = new_tee
        self._settings = settings
        self._inactive = inactive
        self._metrics = metrics
        self._watcher: asyncio.Task[None] | None = None

    async def start(self) -> None:
        """Starts the first TEE, or raises the reason why it cannot."""
        await self._start_tee()
        self._watcher = asyncio.create_task(self._replace_lost_tees())

    async def close(self) -> None:
        if self._watcher:
            self._watcher.cancel()
            await asyncio.wait([self._watcher])
        switchboard, self.switchboard = self.switchboard, None
        if switchboard:
            await switchboard.close("shutdown")

    async def _start_tee(self) -> None:
        tee = await asyncio.to_thread(self._new_tee)
        try:
            async with asyncio.timeout(max(self._settings.tee_seconds, _LONGEST_PAUSE)):
                mechanisms = await asyncio.to_thread(tee.begin)
        except BaseException as error:
            tee.kill()
            tee.close()
            if isinstance(error, TimeoutError):
                raise TeeDied("the TEE did not start in time; raise --tee-seconds") from None
            raise
        if missing := shortfall(mechanisms):
            log(f"the TEE {missing}; parties accept it only with --allow-unconfined", logging.WARNING)
        else:
            log("the TEE is confined", mechanisms=mechanisms)
        if tee.engine.fallback:
            log("the cpu engine cannot be built, so the slower numpy engine computes", logging.WARNING)
        self._metrics.tee_pid = tee.pid
        self._metrics.phase.state("waiting")
        self.switchboard = Switchboard(tee, self._settings, self._inactive, self._metrics)

    async def _replace_lost_tees(self) -> None:
        pause = _FIRST_PAUSE
        started = time.monotonic()
        while True:
            if switchboard := self.switchboard:
                log_failure("the TEE was lost", await self._failure_of(switchboard))
                self.switchboard = None
                self._metrics.tee_pid = 0
                self._metrics.tees_lost.inc()
                self._metrics.phase.state("starting")
                await switchboard.close("tee_lost")
            lasted = time.monotonic() - started
            await asyncio.sleep(pause - lasted)
            pause = _FIRST_PAUSE if lasted > _HEALTHY_SECONDS else min(2 * pause, _LONGEST_PAUSE)
            started = time.monotonic()
            try:
                await self._start_tee()
            except Exception as error:
                log_failure("no TEE could start", error)

    async def _failure_of(self, switchboard: Switchboard) -> Exception:
        limit = self._settings.tee_seconds
        while (left := limit - switchboard.tee.silent_seconds) > 0:
            await asyncio.wait([switchboard.failure], timeout=left)
            if switchboard.failure.done():
                return switchboard.failure.result()
        return TeeDied(f"the TEE was silent for {limit:g} s; if the model needs longer, raise --tee-seconds")
