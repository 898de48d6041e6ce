"""Emulates a network link for `--link`: it applies a bandwidth and a delay to the real bytes, in real time.

`grt.recordings.remote.relay` puts a `LinkDirection` in each direction between the TEE and the recorder.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Protocol

from grt.recordings.remote.link import Link

# The event loop rounds a timer up to a millisecond, and rounding errors can add another.
_TIMER_SLACK = 0.002


class LinkClock(Protocol):
    """The time, in seconds, by which a link delays its bytes. Tests supply a virtual one."""

    def now(self) -> float: ...

    async def sleep_until(self, deadline: float) -> None: ...


class PreciseClock:
    """A real-time clock that is finer than the event loop's timers, and does not spin.

    A thread sleeps through the last moments of each wait.
    """

    def __init__(self) -> None:
        # The threads of the loop's own executor may all be blocked. This thread ends with the clock.
        self._sleeper = ThreadPoolExecutor(1, thread_name_prefix="grt-link")

    def now(self) -> float:
        return time.monotonic()

    async def sleep_until(self, deadline: float) -> None:
        coarse = deadline - self.now() - _TIMER_SLACK
        if coarse > 0:
            await asyncio.sleep(coarse)
        if deadline > self.now():
            await asyncio.get_running_loop().run_in_executor(self._sleeper, self._block_until, deadline)

    def _block_until(self, deadline: float) -> None:
        time.sleep(max(0.0, deadline - self.now()))


class LinkDirection:
    """One direction of a link. Bytes take turns on the wire, then travel for half the round trip.

    A message's arrival is fixed when it is put, so one late delivery does not delay those after it.
    """

    def __init__(
        self, link: Link, deliver: Callable[[bytes], Awaitable[object]], clock: LinkClock | None = None
    ) -> None:
        self._link = link
        self._deliver = deliver
        self._clock = clock or PreciseClock()
        self._wire_free_at = self._clock.now()
        self._in_flight: asyncio.Queue[tuple[float, bytes] | None] = asyncio.Queue()
        self._closed = False

    def put(self, data: bytes) -> None:
        """Starts `data` on its way, without blocking. Call it from the event loop's thread."""
        if self._closed:
            raise RuntimeError("this direction of the link is closed")
        start = max(self._clock.now(), self._wire_free_at)
        self._wire_free_at = start + 8 * len(data) / self._link.bits_per_second
        self._in_flight.put_nowait((self._wire_free_at + self._link.rtt / 2, data))

    def close(self) -> None:
        """Lets `run` return once all that was put has arrived."""
        self._closed = True
        self._in_flight.put_nowait(None)

    async def run(self) -> None:
        """Delivers each message at its time of arrival, in order."""
        while message := await self._in_flight.get():
            arrival, data = message
            await self._clock.sleep_until(arrival)
            await self._deliver(data)
