"""Times runners that take turns, so that a change in the machine's speed affects them all alike."""

import statistics
import time
from collections.abc import Iterator, Sequence

WARM_UP_STEPS = 3

_PAUSE_SECONDS = 0.02  # This lets the last runner's threads stop spinning.


def time_in_turns(runners: Sequence[Iterator[object]], count: int) -> list[list[float]]:
    """Times a step of each runner in turn. The first two swap places, so that neither is always second."""
    times: list[list[float]] = [[] for _ in runners]
    for turn in range(count):
        for number in (turn % 2, 1 - turn % 2, *range(2, len(runners))):
            time.sleep(_PAUSE_SECONDS)
            started = time.perf_counter()
            next(runners[number])
            times[number].append(time.perf_counter() - started)
    return times


def warm_median(seconds: Sequence[float]) -> float:
    return statistics.median(seconds[WARM_UP_STEPS:])


def warm_ratio(ours: Sequence[float], theirs: Sequence[float]) -> float:
    """Returns the median ratio within a turn."""
    return warm_median([first / second for first, second in zip(ours, theirs, strict=True)])
