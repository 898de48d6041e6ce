"""Protects the recorder's server from overload, with the queue for workers and each device's rate limit.

All of it runs on the server's event loop, so it needs no locks.
"""

import asyncio
import contextlib
import math
from collections import Counter, deque
from collections.abc import AsyncIterator

from cloud_recorder.server.settings import RecorderSettings

_MINUTE = 60.0
_MAX_RETRY_AFTER = 30
_SMOOTHING = 0.1  # the weight of the latest recording in the average time


class Busy(Exception):
    """The recorder cannot take a recording now. The device may try again after `retry_after` seconds."""

    def __init__(self, reason: str, retry_after: int) -> None:
        super().__init__(reason)
        self.retry_after = retry_after


class WorkerQueue:
    """The queue for workers, first come first served, with the limits on each device's recordings."""

    def __init__(self, settings: RecorderSettings) -> None:
        self.running = 0
        self.queued = 0
        self.draining = False
        self._settings = settings
        self._workers = asyncio.Semaphore(settings.workers)
        self._active = Counter[str]()  # each device's recordings, running or queued
        self._recent: deque[tuple[float, str]] = deque()  # the time and device of each recent request
        self._last_minute = Counter[str]()  # each device's entries in `_recent`
        self._average_seconds = 1.0

    def check_room(self) -> None:
        """Checks that there is room for any device at all, or raises Busy. It needs no TLS handshake."""
        if self.draining:
            raise Busy("it is shutting down", 1)
        if self.running + self.queued >= self._settings.workers + self._settings.queue:
            raise Busy("its queue is full", self._seconds_to_clear())

    @contextlib.asynccontextmanager
    async def admit(self, device: str) -> AsyncIterator[None]:
        """Waits in the queue, and holds a worker's place while the block runs. Raises Busy."""
        self.check_room()
        self._check_device_limits(device)
        self._active[device] += 1
        try:
            await self._wait_for_worker()
            self.running += 1
            started = _now()
            try:
                yield
            finally:
                self.running -= 1
                self._workers.release()
                self._average_seconds += _SMOOTHING * (_now() - started - self._average_seconds)
        finally:
            _decrement(self._active, device)

    async def _wait_for_worker(self) -> None:
        self.queued += 1
        try:
            async with asyncio.timeout(self._settings.queue_seconds):
                await self._workers.acquire()
        except TimeoutError:
            raise Busy("no worker came free in time", self._seconds_to_clear()) from None
        finally:
            self.queued -= 1

    def _check_device_limits(self, device: str) -> None:
        """Counts a request, or raises Busy if the device has too many, at once or in the last minute."""
        settings = self._settings
        now = _now()
        while self._recent and self._recent[0][0] <= now - _MINUTE:
            _, requester = self._recent.popleft()
            _decrement(self._last_minute, requester)
        if self._active[device] >= settings.per_device:
            raise Busy(
                f"this device has {settings.per_device} recordings under way", self._seconds_to_clear()
            )
        if self._last_minute[device] >= settings.per_device_minute:
            oldest = next(when for when, requester in self._recent if requester == device)
            reason = f"this device has made {settings.per_device_minute} recordings in a minute"
            raise Busy(reason, math.ceil(oldest + _MINUTE - now))
        self._recent.append((now, device))
        self._last_minute[device] += 1

    def _seconds_to_clear(self) -> int:
        """Estimates how long the present queue will take."""
        rounds = max(1, self.queued / self._settings.workers)
        return min(math.ceil(rounds * self._average_seconds), _MAX_RETRY_AFTER)


def _now() -> float:
    """Returns the time by the event loop's clock, which all the other time limits use too."""
    return asyncio.get_running_loop().time()


def _decrement(counts: Counter[str], device: str) -> None:
    counts[device] -= 1
    if not counts[device]:
        del counts[device]
