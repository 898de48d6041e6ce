"""When to try a recording again. Nothing of a failed attempt is kept, so any replica can take the next."""

import os
import random
import re
import time
from collections.abc import Callable, Mapping
from datetime import UTC
from typing import TypeVar

from grt.errors import InputError, LinkError, Transient

DEFAULT_PATIENCE = 120.0
MAX_DROPS = 4

_FIRST_PAUSE = 0.1
_LONGEST_PAUSE = 5.0
_LONGEST_RETRY_AFTER = 1e9
_Result = TypeVar("_Result")


class Dropped(Transient):
    """Something took the connection and gave it up, at an address where no recorder has answered yet."""


def with_retries(attempt: Callable[[], _Result]) -> tuple[_Result, int]:
    """Tries for $GRT_RETRY_SECONDS from the first failure. Returns the result, and the number of attempts."""
    patience, deadline = _patience(), None
    attempts = 0
    while True:
        attempts += 1
        try:
            return attempt(), attempts
        except Transient as error:
            failure, asked = error, error.retry_after
        now = time.monotonic()
        deadline = now + patience if deadline is None else deadline
        if now + asked >= deadline or (isinstance(failure, Dropped) and attempts > MAX_DROPS):
            way_out = f"; try again in {asked:.0f} s, or raise GRT_RETRY_SECONDS" if asked else ""
            count = f" ({attempts} attempts)" if attempts > 1 else ""
            raise LinkError(f"{failure}{way_out}{count}") from None
        # Never sooner than asked, and at random, so that a crowd does not come back as one.
        backoff = random.uniform(0.5, 1.5) * min(_FIRST_PAUSE * 2 ** min(attempts, 10), _LONGEST_PAUSE)
        time.sleep(min(asked + backoff, deadline - now))


def retry_after(headers: Mapping[str, str]) -> float:
    """The seconds that an HTTP answer asks us to wait, and at least 1.

    A date counts from the answer's own `Date`, since the device's clock may be wrong.
    """
    asked, seconds = headers.get("Retry-After", "").strip(), 0.0
    if re.fullmatch(r"[0-9]+", asked):
        seconds = float(asked)
    elif (then := _timestamp(asked)) is not None:
        seconds = then - (_timestamp(headers.get("Date", "")) or time.time())
    return min(max(seconds, 1), _LONGEST_RETRY_AFTER)


def _timestamp(http_date: str) -> float | None:
    from email.utils import parsedate_to_datetime  # It is slow to import, and every command would pay.

    try:
        moment = parsedate_to_datetime(http_date)
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    except (ValueError, OverflowError):
        return None


def _patience() -> float:
    text = os.environ.get("GRT_RETRY_SECONDS", "").strip()
    if text and not re.fullmatch(r"\d{1,6}(\.\d+)?", text, re.ASCII):
        raise InputError(f"GRT_RETRY_SECONDS={text!r} is no number of seconds; give one, or 0 for no retries")
    return float(text or DEFAULT_PATIENCE)
