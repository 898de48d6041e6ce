"""Emulates a network link for `--link`: it applies a bandwidth and a delay to the real bytes, in real time.

`grt.recordings.remote.relay` puts a `LinkDirection` in each direction between the TEE and the recorder.
"""

import asyncio
import re
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Protocol

from grt.errors import InputError

MAX_RTT = 10.0
MIN_BITS_PER_SECOND = 1e3
MAX_BITS_PER_SECOND = 1e12

_SECONDS = {"us": 1e-6, "ms": 1e-3, "s": 1.0}
_BITS_PER_SECOND = {
    prefix + unit: scale
    for prefix, scale in (("", 1.0), ("k", 1e3), ("m", 1e6), ("g", 1e9))
    for unit in ("bps", "bit", "bit/s", "b/s")
}
_QUANTITY = re.compile(r"\s*([0-9]{1,20}(?:\.[0-9]{0,20})?|\.[0-9]{1,20})\s*([a-zA-Z/]+)\s*")

# The event loop rounds a timer up to a millisecond, and rounding errors can add another.
_TIMER_SLACK = 0.002


@dataclass(frozen=True)
class Link:
    """The round-trip time and the bandwidth of an emulated link."""

    rtt: float  # In seconds.
    bits_per_second: float  # In each direction.

    def __post_init__(self) -> None:
        if not 0 <= self.rtt <= MAX_RTT:
            raise InputError(f"a link's round trip must be from 0 to {MAX_RTT:g} s, not {self.rtt:g} s")
        if not MIN_BITS_PER_SECOND <= self.bits_per_second <= MAX_BITS_PER_SECOND:
            raise InputError(
                f"a link cannot carry {self.bits_per_second:g} bit/s; choose 1 kbit/s to 1000 Gbit/s"
            )

    @classmethod
    def parse(cls, text: str) -> "Link":
        """Parses a preset's name, or a round trip and a bandwidth in either order, as in `20ms,80mbps`."""
        if preset := PRESETS.get(text.strip().lower().replace("-", "")):
            return preset
        parts = text.split(",")
        quantities = [(float(match[1]), match[2]) for match in map(_QUANTITY.fullmatch, parts) if match]
        if any(re.fullmatch("[kKMG]?B(ps|/s)", unit) for _, unit in quantities):
            raise InputError(f"the link {text!r} seems to count bytes; give it in bits, as in 20ms,80mbps")
        delays = _convert(quantities, _SECONDS)
        rates = _convert(quantities, _BITS_PER_SECOND)
        if (len(parts), len(delays), len(rates)) != (2, 1, 1):
            raise InputError(
                f"cannot understand the link {text!r}; give {', '.join(PRESETS)}, "
                "or a round trip and a bandwidth, as in 20ms,80mbps"
            )
        return cls(delays[0], rates[0])


def _convert(quantities: list[tuple[float, str]], scales: dict[str, float]) -> list[float]:
    """Returns, in the base unit, those of the (value, unit) pairs whose unit is in `scales`."""
    return [value * scales[unit.lower()] for value, unit in quantities if unit.lower() in scales]


# The two networks of "Safe and Practical GPU Computation in TrustZone".
PRESETS = {"wifi": Link(0.020, 80e6), "cellular": Link(0.050, 40e6)}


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
