"""Defines `RateLimit`, which limits how often something may happen."""

import time


class RateLimit:
    """A rate, with room for a burst of one second's worth."""

    def __init__(self, per_second: float) -> None:
        self._interval = 1 / per_second
        self._paid_until = 0.0

    def delay(self) -> float:
        """Returns how many seconds the next event must wait."""
        return max(self._paid_until - 1 - time.monotonic(), 0)

    def spend(self, events: int = 1) -> None:
        self._paid_until = max(self._paid_until, time.monotonic()) + events * self._interval
