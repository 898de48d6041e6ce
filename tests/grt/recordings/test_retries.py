"""How long a device keeps trying, by a clock that costs no waiting."""

import contextlib
import email.utils
import threading
import time
from types import SimpleNamespace

import pytest
from aiohttp import test_utils, web
from hypothesis import given, settings
from hypothesis import strategies as st

from grt.errors import LinkError, Transient
from grt.recordings.remote import retries
from grt.recordings.remote.connect import dial
from grt.recordings.remote.endpoint import Route

NOW = "Sun, 06 Nov 1994 08:49:37 GMT"


@pytest.fixture
def spent(monkeypatch):
    seconds = []
    monkeypatch.delenv("GRT_RETRY_SECONDS", raising=False)
    monkeypatch.setattr(
        retries, "time", SimpleNamespace(monotonic=lambda: sum(seconds), sleep=seconds.append)
    )
    return seconds


@pytest.mark.parametrize(
    ("failures", "succeeds"),  # each with the seconds that it takes, and those that it asks for
    [
        ([(0, 30), (0, 30), (1, 0)], True),
        ([(0, 30)] * 4, False),
        ([(30, 0)] * 4, True),
        ([(30, 0)] * 5, False),
        ([(0, 0)] * 18, True),
    ],
)
def test_a_busy_recorder_and_a_bad_link_get_the_whole_retry_time(spent, failures, succeeds):
    script = iter(failures)

    def attempt():
        for seconds, asked in script:
            spent.append(seconds)
            raise Transient("no", asked)

    with contextlib.nullcontext() if succeeds else pytest.raises(LinkError, match="attempts"):
        assert retries.with_retries(attempt) == (None, len(failures) + 1)
    assert all(pause > asked for pause, (_, asked) in zip(spent[1::2], failures, strict=False))


def test_the_last_attempt_comes_at_the_end_of_the_retry_time(spent):
    def attempt():
        raise Transient("no")

    with pytest.raises(LinkError):
        retries.with_retries(attempt)
    assert sum(spent) == pytest.approx(retries.DEFAULT_RETRY_SECONDS)


@pytest.mark.parametrize(
    ("asked", "seconds"),
    [
        ("7", 7),
        ("10000000", 10_000_000),
        ("Sun, 06 Nov 1994 08:50:07 GMT", 30),
        ("Sunday, 06-Nov-94 08:50:07 GMT", 30),
        ("Sun Nov  6 08:50:07 1994", 30),
        *((text, 1) for text in ("Sun, 06 Nov 1994 08:00:00 GMT", "0", "-5", "soon", "")),
    ],
)
async def test_a_gateways_retry_after_is_seconds_or_a_date_by_its_own_clock(asked, seconds):
    async def busy(_):
        return web.Response(status=503, headers={"Retry-After": asked, "Date": NOW})

    async with test_utils.RawTestServer(busy) as gateway:
        with pytest.raises(Transient) as caught:
            async with dial(Route(f"ws://127.0.0.1:{gateway.port}", None, threading.Event())):
                pass
    assert caught.value.retry_after == seconds


def test_without_the_gateways_clock_a_date_counts_from_ours(monkeypatch):
    now = int(time.time())
    monkeypatch.setattr(retries, "time", SimpleNamespace(time=lambda: now))
    assert retries.retry_after({"Retry-After": email.utils.formatdate(now + 40, usegmt=True)}) == 40


_DATE_LIKE = st.from_regex(r"\d{1,20} (Nov|Feb) \d{1,20} \d{1,20}:\d\d(:\d\d)? [-+]?\d{0,20}", fullmatch=True)


@settings(derandomize=True, deadline=None, database=None, max_examples=50)
@given(st.text() | _DATE_LIKE | st.just("9" * 5000), st.just(NOW) | _DATE_LIKE)
def test_any_retry_after_gives_a_finite_wait(asked, date):
    assert 1 <= retries.retry_after({"Retry-After": asked, "Date": date}) <= 1e9
