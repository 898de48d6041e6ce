"""The simulated GPU's virtual time, and its queue of future events.

Time moves with each register access and delay, and jumps to the next event while the CPU waits for an
interrupt. The GPU's blocks schedule the ends of their operations here. There is a clock for each timing that
$GRT_GPU_TIMING offers: they differ in how much time passes besides, and in how long operations take.
"""

import heapq
import itertools
import math
import random
from collections.abc import Callable
from dataclasses import dataclass
from time import perf_counter
from typing import Literal

Timing = Literal["steady", "free", "erratic"]

_STALL_US = (1.0, 50_000.0)
_STALLED_SHARE = 0.03  # of the CPU's accesses, and of the GPU's operations
_PACE = (0.01, 10.0)  # an erratic operation's duration, as a multiple of its usual one


@dataclass(slots=True, eq=False)
class Event:
    """An action that is scheduled."""

    action: Callable[[], None] | None

    def cancel(self) -> None:
        self.action = None


class VirtualClock:
    """A clock that counts microseconds and runs events as they fall due. `seed` fixes its jitter.

    This one is `steady`: it stands still while the CPU is busy with anything but the GPU.
    """

    steady = True

    def __init__(self, seed: int | None) -> None:
        self.now = 0.0
        self.next_due = math.inf
        self.random = random.Random(seed)
        # A heap by due time. Events that are due together run in the order in which they were scheduled.
        self._events: list[tuple[float, int, Event]] = []
        self._sequence = itertools.count()

    def after(self, microseconds: float, action: Callable[[], None]) -> Event:
        """Schedules an action for this much later, and returns an event that can be cancelled."""
        event = Event(action)
        heapq.heappush(self._events, (self.now + microseconds, next(self._sequence), event))
        self.next_due = self._events[0][0]
        return event

    def jittered(self, microseconds: float, spread: float = 0.5) -> float:
        """Returns the duration, lengthened at random by up to the fraction `spread`.

        It is never shortened, so a read that directly follows a command always finds the block busy.
        """
        return microseconds * (1 + spread * self.random.random())

    def promptly(self, action: Callable[[], None]) -> None:
        """Runs a step that is too short to be worth timing.

        On real hardware a read can still come before it, so the clock in `trace_model` defers it.
        """
        action()

    def happens(self, probability: float) -> bool:
        """Decides at random whether a delay that is usually too short to see shows this time."""
        return self.random.random() < probability

    def time_away(self) -> float:
        """Returns how long the CPU has been busy elsewhere. It is asked once before each use of the GPU."""
        return 0.0

    def first_to_arrive(self, lines: int) -> int:
        """Returns those of the high interrupt lines that the CPU notices when it wakes."""
        return lines

    def advance_to(self, time: float) -> None:
        """Moves the clock forward to `time`, running the events that fall due on the way."""
        while self.next_due <= time:
            self.now, _, event = heapq.heappop(self._events)
            self.next_due = self._events[0][0] if self._events else math.inf
            if event.action:
                event.action()
        self.now = time

    def cancel_all(self) -> None:
        self._events.clear()
        self.next_due = math.inf


class FreeClock(VirtualClock):
    """A clock that also runs while the CPU computes, sleeps or waits for the network.

    It leaves out the real time that the simulator spends on jobs, whose durations it models.
    """

    steady = False

    def __init__(self, seed: int | None) -> None:
        super().__init__(seed)
        self._last_used = perf_counter()

    def time_away(self) -> float:
        return 1e6 * (perf_counter() - self._last_used)

    def advance_to(self, time: float) -> None:
        super().advance_to(time)
        self._last_used = perf_counter()


class ErraticClock(VirtualClock):
    """A clock under which anything can stall, end early or be overtaken.

    It ignores the wall's clock, so that a seed repeats a run.
    """

    steady = False

    def jittered(self, microseconds: float, spread: float = 0.5) -> float:
        return microseconds * self._log_uniform(*_PACE) + self._stall()

    def promptly(self, action: Callable[[], None]) -> None:
        self.after(self.jittered(1.0), action)

    def time_away(self) -> float:
        return self._stall()

    def first_to_arrive(self, lines: int) -> int:
        return lines & self.random.getrandbits(lines.bit_length()) or lines

    def _stall(self) -> float:
        return self._log_uniform(*_STALL_US) if self.happens(_STALLED_SHARE) else 0.0

    def _log_uniform(self, least: float, most: float) -> float:
        return math.exp(self.random.uniform(math.log(least), math.log(most)))


CLOCKS: dict[Timing, type[VirtualClock]] = {
    "steady": VirtualClock,
    "free": FreeClock,
    "erratic": ErraticClock,
}
