"""When to try a recording again. Nothing of a failed attempt is kept, so any replica can take the next."""

import os
import random
import re
import time
from collections.abc import Callable
from typing import TypeVar

from grt.errors import InputError, LinkError, Transient, Unreachable

DEFAULT_PATIENCE = 120.0
MAX_LOSSES = 4

_FIRST_PAUSE = 0.1
_LONGEST_PAUSE = 15.0
_LOSS_PATIENCE = 45.0  # a stall is slow to show, so it gets one more try and not several
_Result = TypeVar("_Result")


def persist(attempt: Callable[[], _Result]) -> tuple[_Result, int]:
    """The result, and how many attempts it took."""
    patience, first_failure, first_loss = _patience(), None, None
    attempts = losses = 0
    while True:
        attempts += 1
        failure: LinkError
        try:
            return attempt(), attempts
        except Unreachable as error:
            if attempts == 1:
                raise
            failure, asked = error, 0.0
        except Transient as error:
            failure, asked = error, error.retry_after
        first_failure = first_failure or time.monotonic()
        deadline = first_failure + patience
        if not asked:  # the time spent on a busy recorder does not count against a loss
            losses, first_loss = losses + 1, first_loss or time.monotonic()
            deadline = min(deadline, first_loss + _LOSS_PATIENCE)
        # Never sooner than asked, and at random, so that a crowd does not come back as one.
        pause = asked + random.uniform(0.5, 1.5) * min(_FIRST_PAUSE * 2 ** min(attempts, 10), _LONGEST_PAUSE)
        if losses > MAX_LOSSES or time.monotonic() + pause > deadline:
            way_out = f"; try again in {asked:.0f} s, or raise GRT_RETRY_SECONDS" if asked else ""
            raise LinkError(f"{failure}{way_out}{f' ({attempts} attempts)' * (attempts > 1)}") from None
        time.sleep(pause)


def _patience() -> float:
    text = os.environ.get("GRT_RETRY_SECONDS", "").strip()
    if text and not re.fullmatch(r"\d{1,6}(\.\d+)?", text, re.ASCII):
        raise InputError(f"GRT_RETRY_SECONDS={text!r} is no number of seconds; give one, or 0 for no retries")
    return float(text or DEFAULT_PATIENCE)
