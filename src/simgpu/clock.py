"""Virtual time. It moves with accesses and delays, and jumps while the CPU waits."""

import heapq
import itertools
import math
import random
from collections.abc import Callable
from dataclasses import dataclass, field


@dataclass(order=True)
class Event:
    due: float
    order: int
    action: Callable[[], None] | None = field(compare=False)

    def cancel(self) -> None:
        self.action = None


class VirtualClock:
    """Counts microseconds."""

    def __init__(self, seed: int | None) -> None:
        self.now = 0.0
        self.next_due = math.inf
        self.random = random.Random(seed)
        self._events: list[Event] = []
        self._order = itertools.count()

    def after(self, microseconds: float, action: Callable[[], None]) -> Event:
        event = Event(self.now + microseconds, next(self._order), action)
        heapq.heappush(self._events, event)
        self.next_due = self._events[0].due
        return event

    def jittered(self, microseconds: float, spread: float = 0.5) -> float:
        """Jitter only lengthens, so a read that directly follows a command always sees it busy."""
        return microseconds * (1 + spread * self.random.random())

    def promptly(self, action: Callable[[], None]) -> None:
        """For a step that is too short to be worth timing, but that a read can catch on real hardware."""
        action()

    def happens(self, probability: float) -> bool:
        """Whether a delay that is usually too short to see shows this time."""
        return self.random.random() < probability

    def advance_to(self, time: float) -> None:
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
