"""Who gets a worker, and when. All of it runs on the event loop."""

import asyncio
import contextlib
import math
from collections import Counter, deque
from collections.abc import AsyncIterator

from cloud_recorder.server.settings import RecorderSettings

_MINUTE = 60.0
_LONGEST_RETRY = 30
_SMOOTHING = 0.1


class Busy(Exception):
    def __init__(self, reason: str, retry_after: int) -> None:
        super().__init__(reason)
        self.retry_after = retry_after


class Lobby:
    """Connections that no other limit counts: those that have not asked yet, and those that are leaving.

    When it is full the oldest goes, so that silent strangers cannot keep a device out.
    """

    def __init__(self, settings: RecorderSettings) -> None:
        self._settings = settings
        self._timers: dict[asyncio.Transport, asyncio.TimerHandle] = {}

    def __len__(self) -> int:
        return len(self._timers)

    def enter(self, transport: asyncio.Transport, seconds: float | None = None) -> None:
        if transport in self._timers or transport.is_closing():
            return
        if len(self._timers) >= self._settings.handshakes:
            self._expel(next(iter(self._timers)))
        seconds = seconds or self._settings.handshake_seconds
        self._timers[transport] = asyncio.get_running_loop().call_later(seconds, self._expel, transport)

    def leave(self, transport: asyncio.Transport) -> None:
        if timer := self._timers.pop(transport, None):
            timer.cancel()

    def _expel(self, transport: asyncio.Transport) -> None:
        self.leave(transport)
        transport.abort()


class Admission:
    """First come, first served."""

    def __init__(self, settings: RecorderSettings) -> None:
        self.running = self.queued = 0
        self.draining = False
        self._settings = settings
        self._workers = asyncio.Semaphore(settings.workers)
        self._present = Counter[str]()
        self._recent: deque[tuple[float, str]] = deque()
        self._in_a_minute = Counter[str]()
        self._usual_seconds = 1.0

    def check_room(self) -> None:
        """Needs no device, so that a crowd can be turned away before any cryptography."""
        if self.draining:
            raise Busy("it is shutting down", 1)
        if self.running + self.queued >= self._settings.workers + self._settings.queue:
            raise Busy("its queue is full", self._time_to_clear())

    @contextlib.asynccontextmanager
    async def turn(self, device: str) -> AsyncIterator[None]:
        self.check_room()
        self._count(device)
        self._present[device] += 1
        try:
            await self._wait()
            self.running += 1
            started = _now()
            try:
                yield
            finally:
                self.running -= 1
                self._workers.release()
                self._usual_seconds += _SMOOTHING * (_now() - started - self._usual_seconds)
        finally:
            _decrease(self._present, device)

    async def _wait(self) -> None:
        self.queued += 1
        try:
            async with asyncio.timeout(self._settings.queue_seconds):
                await self._workers.acquire()
        except TimeoutError:
            raise Busy("no worker came free in time", self._time_to_clear()) from None
        finally:
            self.queued -= 1

    def _count(self, device: str) -> None:
        settings, now = self._settings, _now()
        while self._recent and self._recent[0][0] <= now - _MINUTE:
            _decrease(self._in_a_minute, self._recent.popleft()[1])
        if self._present[device] >= settings.per_device:
            raise Busy(f"this device has {settings.per_device} recordings under way", self._time_to_clear())
        if self._in_a_minute[device] >= settings.per_device_minute:
            oldest = next(when for when, whose in self._recent if whose == device)
            reason = f"this device has made {settings.per_device_minute} recordings in a minute"
            raise Busy(reason, math.ceil(oldest + _MINUTE - now))
        self._recent.append((now, device))
        self._in_a_minute[device] += 1

    def _time_to_clear(self) -> int:
        turns = max(1, self.queued / self._settings.workers)
        return min(math.ceil(turns * self._usual_seconds), _LONGEST_RETRY)


def _now() -> float:
    """The event loop's clock, by which all the other limits on time run too."""
    return asyncio.get_running_loop().time()


def _decrease(counts: Counter[str], device: str) -> None:
    counts[device] -= 1
    if not counts[device]:
        del counts[device]
