"""What an owner types as terms, what it is told of them, and what its home keeps. No TEE is needed."""

import asyncio
import json
import time
from datetime import UTC, datetime, timedelta, timezone

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer
from hypothesis import given, settings
from hypothesis import strategies as st

from grt.errors import InputError
from grt.home.folder import Home
from grt.hosted import local_recorder
from grt.hosted.release_report import term_changes
from grt.hosted.standing_orders import Order, StandingOrders
from grt.hosted.terms import make_terms, parse_budget, parse_expiry
from grt.recordings.remote.endpoint import Route
from grt.sealed.manifest_summary import terms_lines, time_text
from grt_trust.jobs.hosting import MAX_AMOUNT, Admission, Budget, Terms

quick = settings(derandomize=True, deadline=None, database=None, max_examples=60)
ANY_TEXT = st.text("0123456789٣smhdwTZ:.,+-_= \n\x1b")
KEYS = {"alice": "a" * 64, "bob": "b" * 64, "carol": "c" * 64, "bobby": "b" * 64}
MAY_17 = int(datetime(2081, 5, 17, tzinfo=UTC).timestamp())


def terms_of(*names, anyone=False, usual=None, budgets=None, expires=None):
    return make_terms(KEYS, names, anyone, usual or Budget(), budgets or {}, expires)


def expiry(text):
    return terms_of("alice", expires=parse_expiry(text)).expires


@pytest.fixture
def in_berlin():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TZ", "CET-1CEST,M3.5.0,M10.5.0/3")
        time.tzset()
        yield
    time.tzset()


@pytest.mark.parametrize(
    ("text", "hours"),
    {
        "2081-05-17": -2,
        "2081-05-17Z": 0,
        "2081-05-17 9:30": 7.5,
        "2081-05-17T18:00:00": 16,
        "2081-05-17t18:00z": 18,
        " 2081-05-17 18:00 UTC ": 18,
        "2081-05-17 18:00 -0530": 23.5,
        "2081-05-17T18:00:00.000+01": 17,
    }.items(),
)
def test_a_time_is_local_unless_it_has_a_zone(in_berlin, text, hours):
    assert expiry(text) == MAY_17 + hours * 3600


def test_a_time_is_printed_with_its_offset(in_berlin):
    assert time_text(MAY_17) == "2081-05-17 02:00:00+02:00"


@pytest.mark.parametrize(
    ("text", "cause"),
    {
        "": "cannot understand",
        "90": "cannot understand",
        "-1h": "cannot understand",
        "3M": "cannot understand",  # months, or minutes?
        "05/06/2081": "cannot understand",
        "2081-05-17+02:00": "cannot understand",
        "2081-17-05": "no such time",
        "2081-05-17 25:00": "no such time",
        "0s": "not in the future",
        "2020-01-01": "not in the future",
        "0001-01-01": "in the year 1;",
        "9999-12-31 23:59-12": "in the year 9999",
        "9999999999w": "years away",
        "2081-03-30 02:30": "clocks change",  # It never comes.
        "2081-10-26 02:30": "clocks change",  # It comes twice.
    }.items(),
)
def test_an_expiry_that_cannot_be_meant_is_refused(in_berlin, text, cause):
    with pytest.raises(InputError, match=cause):
        expiry(text)


@quick
@given(
    st.dictionaries(
        st.sampled_from(["weeks", "days", "hours", "minutes", "seconds"]), st.integers(0, 999), min_size=1
    )
)
def test_a_duration_is_the_sum_of_its_parts(parts):
    assert parse_expiry("".join(f"{count}{unit[0]}" for unit, count in parts.items())) == timedelta(**parts)


@quick
@given(st.datetimes(), st.none() | st.integers(-1439, 1439), st.sampled_from("T "))
def test_any_iso_time_is_read_back(moment, offset, separator):
    moment = moment.replace(tzinfo=None if offset is None else timezone(timedelta(minutes=offset)))
    assert parse_expiry(moment.isoformat(separator)).isoformat() == moment.isoformat()


@quick
@given(
    ANY_TEXT
    | st.from_regex(r"(?a)\d{4}-[01]\d-[0-3]\d [0-2]\d:\d\d([+-]\d\d)?|([\d.]{1,9}[smhdw])+", fullmatch=True)
)
def test_any_text_is_a_future_expiry_or_a_clear_refusal(text):
    started = time.time()
    try:
        assert time_text(moment := expiry(text)) and moment > started
    except InputError as error:
        assert ";" in str(error) and str(error).isprintable()


@quick
@given(
    st.dictionaries(
        st.sampled_from(["requests", "tokens"]), st.none() | st.integers(0, MAX_AMOUNT), min_size=1
    )
)
def test_a_budget_is_read_back_and_inherits_what_it_leaves_out(limits):
    text = ",".join(f"{name}:{'unlimited' if n is None else f'{n:_}'}" for name, n in limits.items())
    assert parse_budget(text, Budget(3, 4)) == Budget(**{"requests": 3, "tokens": 4} | limits)


@quick
@given(ANY_TEXT | st.from_regex(r"((requests|tokens|):[-0-9_.]{0,40},?){1,3}", fullmatch=True))
def test_any_text_is_a_budget_within_bounds_or_a_clear_refusal(text):
    try:
        budget = terms_of("bob", budgets={"bob": parse_budget(text, Budget())}).users["bob"].budget
    except InputError as error:
        assert ";" in str(error) or "from 0 to" in str(error)
    else:
        assert budget != Budget() and all(
            0 <= (n or 0) <= MAX_AMOUNT for n in (budget.requests, budget.tokens)
        )


@pytest.mark.parametrize(
    "text", ["100", "tokens:50,000", "tokens:1,tokens:2", "tokens:-1", "token:1", "tokens:1e3"]
)
def test_a_doubtful_budget_is_refused(text):
    with pytest.raises(InputError, match="cannot understand the budget"):
        parse_budget(text, Budget())


def test_each_user_gets_its_own_budget_or_the_usual_one():
    terms = terms_of("bob", "alice", anyone=True, usual=Budget(5), budgets={"bob": Budget(1), "*": Budget(9)})
    assert terms == Terms(
        {"alice": Admission("a" * 64, Budget(5)), "bob": Admission("b" * 64, Budget(1))}, Budget(9)
    )
    assert "share one budget, with a limit of 9 requests" in "\n".join(terms_lines(terms))


@pytest.mark.parametrize(
    ("names", "options", "cause"),
    [
        ((), {}, "nobody is admitted"),
        (("dave",), {}, "no party 'dave' is known here.*`grt party add`"),
        (("bob", "bobby"), {}, "the same key"),
        (("bob",), {"budgets": {"alice": Budget(1)}}, "'alice' has a budget, but is not admitted"),
        (("bob",), {"budgets": {"*": Budget(1)}}, "give --admit-anyone"),
        (("bob",), {"usual": Budget(MAX_AMOUNT + 1)}, "whole number"),
        (("bob",), {"usual": Budget(1.5)}, "whole number"),
    ],
)
def test_terms_that_cannot_be_meant_are_refused(names, options, cause):
    with pytest.raises(InputError, match=cause):
        terms_of(*names, **options)


def test_a_change_names_who_loses_access_first_and_only_if_they_do():
    old = terms_of("alice", "bob", anyone=True)
    assert list(term_changes(old, old)) == []
    assert list(term_changes(old, terms_of("alice", "carol", usual=Budget(1)))) == [
        "bob LOSES ACCESS",
        "ALL WHO ARE NOT NAMED LOSE ACCESS",
        "alice goes from NO LIMIT to a limit of 1 request",
        "carol gains a budget of its own",
    ]
    assert list(term_changes(old, terms_of("alice", anyone=True))) == ["bob IS STILL ADMITTED, as anyone is"]
    rekeyed = Terms({"bob": Admission("d" * 64, Budget())})
    assert next(term_changes(terms_of("bob"), rekeyed)) == "the earlier key of bob LOSES ACCESS"


def test_an_order_reaches_a_device_by_any_address_at_which_it_was_found(tmp_path):
    first, second = "1" * 40, "2" * 40
    by_name, by_number, elsewhere = (
        StandingOrders(Home(tmp_path), "f" * 64, url)
        for url in ("http://Host:1/", "http://10.0.0.1:1", "http://other:1")
    )
    old, new = Order(terms_of("alice", expires=timedelta(1))), Order(terms_of("bob"))
    by_name.extend_to(first, old)
    elsewhere.extend_to(second, old)
    by_number.extend_to(first, new)
    assert (by_name.latest(first), by_name.latest(second)) == (new, old)
    assert StandingOrders(Home(tmp_path), "f" * 64, "http://host:1").replace(None) == [first]
    assert (by_number.latest(first), by_number.latest(second)) == (None, old)


def test_an_order_that_is_damaged_or_from_a_later_release_is_not_followed(tmp_path):
    orders, device = StandingOrders(Home(tmp_path), "f" * 64, "http://host:1"), "1" * 40
    orders.extend_to(device, Order(terms_of("alice")))
    (path,) = tmp_path.rglob("*.json")
    whole = path.read_text()
    for text, cause in (
        (whole[:-9], "not a valid"),
        (json.dumps(json.loads(whole) | {"version": 3}), "upgrade"),
    ):
        path.write_text(text)
        with pytest.raises(InputError, match=f"{path}.*{cause}"):
            orders.latest(device)
    orders.replace(None)
    orders.extend_to(device, None)
    assert orders.latest(device) is None


@pytest.mark.parametrize(
    ("body", "admits"),
    [
        (b'{"phase": "waiting", "local_recorder": true}', True),
        (b'{"local_recorder": false}', False),
        (b'{"local_recorder": "yes"}', False),
        (b"<html>", False),
        (b'{"a":' + b"[" * 50_000, False),
        (b'{"local_recorder": true}' + b" " * local_recorder.MAX_STATUS_SIZE, False),
        (None, False),
    ],
    ids=["yes", "no", "mistyped", "html", "nested", "large", "silent"],
)
async def test_the_hosts_word_on_its_recorder_is_optional_and_limited(body, admits, monkeypatch):
    async def status(_):
        if body is None:
            await asyncio.Event().wait()
        return web.Response(body=body)

    monkeypatch.setattr(local_recorder, "STATUS_SECONDS", 0.05 if body is None else 60)
    app = web.Application()
    app.router.add_get("/behind/status", status)
    async with TestServer(app) as server:
        route = Route.to_host(str(server.make_url("/behind/")))
        assert await local_recorder.host_admits_local_recorder(route) is admits
