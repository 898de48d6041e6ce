"""Tries a recording again after a failure that may pass, such as a busy recorder or a lost link.

Nothing of a failed attempt is kept, so any replica of the recorder can take the next one.
"""

import os
import random
import re
import time
from collections.abc import Callable, Mapping
from datetime import UTC
from typing import TypeVar

from grt.errors import InputError, LinkError, Transient

DEFAULT_RETRY_SECONDS = 120.0
MAX_DROPS = 4

_FIRST_PAUSE = 0.1
_LONGEST_PAUSE = 5.0
_LONGEST_RETRY_AFTER = 1e9
_Result = TypeVar("_Result")


class ConnectionDropped(Transient):
    """The connection was accepted and then dropped, at an address where no recorder has answered yet."""


def with_retries(attempt: Callable[[], _Result]) -> tuple[_Result, int]:
    """Calls `attempt` until it raises no Transient. Returns its result, and the number of attempts.

    It gives up with a LinkError $GRT_RETRY_SECONDS after the first failure.
    """
    retry_seconds = _retry_seconds()
    deadline = None
    attempts = 0
    while True:
        attempts += 1
        try:
            return attempt(), attempts
        except Transient as error:
            failure = error
        asked = failure.retry_after
        now = time.monotonic()
        if deadline is None:
            deadline = now + retry_seconds
        if now + asked >= deadline or (isinstance(failure, ConnectionDropped) and attempts > MAX_DROPS):
            advice = f"; try again in {asked:.0f} s, or raise GRT_RETRY_SECONDS" if asked else ""
            count = f" ({attempts} attempts)" if attempts > 1 else ""
            raise LinkError(f"{failure}{advice}{count}") from None
        # The pause is longer than was asked, and random, so that many devices do not return all at once.
        backoff = random.uniform(0.5, 1.5) * min(_FIRST_PAUSE * 2 ** min(attempts, 10), _LONGEST_PAUSE)
        time.sleep(min(asked + backoff, deadline - now))


def retry_after(headers: Mapping[str, str]) -> float:
    """Returns the seconds that an HTTP answer asks us to wait, and at least 1.

    A date counts from the answer's own `Date`, since the device's clock may be wrong.
    """
    asked = headers.get("Retry-After", "").strip()
    seconds = 0.0
    if re.fullmatch(r"[0-9]+", asked):
        seconds = float(asked)
    elif (then := _parse_http_date(asked)) is not None:
        seconds = then - (_parse_http_date(headers.get("Date", "")) or time.time())
    return min(max(seconds, 1), _LONGEST_RETRY_AFTER)


def _parse_http_date(http_date: str) -> float | None:
    from email.utils import parsedate_to_datetime  # It is slow to import, and every command would pay.

    try:
        moment = parsedate_to_datetime(http_date)
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    except (ValueError, OverflowError):
        return None


def _retry_seconds() -> float:
    text = os.environ.get("GRT_RETRY_SECONDS", "").strip()
    if text and not re.fullmatch(r"\d{1,6}(\.\d+)?", text, re.ASCII):
        raise InputError(f"GRT_RETRY_SECONDS must be a number of seconds, or 0 for no retries, not {text!r}")
    return float(text or DEFAULT_RETRY_SECONDS)
