"""The simulated GPU's virtual time, and its queue of future events.

Time never passes by itself. It moves with each register access and delay, and jumps to the next event while
the CPU waits for an interrupt. The GPU's blocks schedule the ends of their operations here.
"""

import heapq
import itertools
import math
import random
from collections.abc import Callable
from dataclasses import dataclass, field


@dataclass(order=True)
class Event:
    """An action that is scheduled for the virtual time `due`."""

    due: float
    sequence: int  # events that are due together run in the order in which they were scheduled
    action: Callable[[], None] | None = field(compare=False)

    def cancel(self) -> None:
        self.action = None


class VirtualClock:
    """A clock that counts microseconds and runs events as they fall due. `seed` fixes its jitter."""

    def __init__(self, seed: int | None) -> None:
        self.now = 0.0
        self.next_due = math.inf
        self.random = random.Random(seed)
        self._events: list[Event] = []
        self._sequence = itertools.count()

    def after(self, microseconds: float, action: Callable[[], None]) -> Event:
        """Schedules an action for this much later, and returns an event that can be cancelled."""
        event = Event(self.now + microseconds, next(self._sequence), action)
        heapq.heappush(self._events, event)
        self.next_due = self._events[0].due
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

    def advance_to(self, time: float) -> None:
        """Moves the clock forward to `time`, running the events that fall due on the way."""
        while self.next_due <= time:
            event = heapq.heappop(self._events)
            self.next_due = self._events[0].due if self._events else math.inf
            self.now = event.due
            if event.action:
                event.action()
        self.now = time

    def cancel_all(self) -> None:
        self._events.clear()
        self.next_due = math.inf
