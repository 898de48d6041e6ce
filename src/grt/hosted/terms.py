"""Turns what an owner asks for into the terms of a release, and refuses what could not be meant."""

import re
import time
from collections.abc import Iterable, Mapping
from datetime import datetime, timedelta

import msgspec

from grt.errors import InputError
from grt.sealed.manifest_summary import time_text
from grt.sealed.party import HOW_TO_ADD
from grt_trust.attestation.policy import ID
from grt_trust.jobs.hosting import MAX_AMOUNT, MAX_USERS, Admission, Budget, Terms

ANYONE = "*"  # in place of a name, for all those who share one budget
MAX_YEARS = 100

_UNIT_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}
_DURATION_PART = r"([0-9]{1,10}(?:\.[0-9]{1,6})?) ?([smhdw]) ?"
# `fromisoformat` alone takes any character after the date, and so reads the zone in 2031-05-17+02 as a time.
_MOMENT = re.compile(
    r"(?P<date>\d{4}-\d\d-\d\d)(?:[T ](?P<hour>\d\d?)(?P<rest>:\d\d(?::\d\d(?:\.\d{1,9})?)?))?"
    r"(?: ?(?P<utc>Z|UTC|GMT)|(?(hour) ?(?P<offset>[+-]\d\d(?::?[0-5]\d)?)|(?!)))?",
    re.ASCII | re.IGNORECASE,
)
_LIMIT = re.compile(r"(requests|tokens):([0-9][0-9_]{0,29}|unlimited)")


def parse_expiry(text: str) -> datetime | timedelta:
    """Reads a duration such as 90m or 1d12h, or an ISO date with any time and zone."""
    text = text.strip()
    if re.fullmatch(f"(?:{_DURATION_PART}){{1,5}}", text):
        seconds = sum(float(count) * _UNIT_SECONDS[unit] for count, unit in re.findall(_DURATION_PART, text))
        return timedelta(seconds=min(seconds, timedelta.max.days * _UNIT_SECONDS["d"]))
    if not (moment := _MOMENT.fullmatch(text)):
        raise InputError(
            f"cannot understand the expiry {text[:60]!a}; give a duration like 90m, 12h or 7d, or a time "
            "like 2031-05-17, '2031-05-17 18:00' or 2031-05-17T18:00+02:00"
        )
    clock = f"{moment['hour'] or '':0>2}{moment['rest'] or ':00'}"
    try:
        return datetime.fromisoformat(
            f"{moment['date']}T{clock}{'Z' if moment['utc'] else moment['offset'] or ''}"
        )
    except ValueError:
        raise InputError(
            f"there is no such time as {text}; write the year, the month, then the day"
        ) from None


def parse_budget(text: str, usual: Budget) -> Budget:
    """Reads limits such as requests:100,tokens:unlimited. One that is left out is as in `usual`."""
    limits: dict[str, int | None] = {}
    for part in text.split(","):
        if not (limit := _LIMIT.fullmatch(part.strip())) or limit[1] in limits:
            raise InputError(
                f"cannot understand the budget {text[:60]!a}; give one or both of its limits, once, as in "
                "--budget NAME=requests:100,tokens:50000 or --budget NAME=tokens:unlimited"
            )
        limits[limit[1]] = None if limit[2] == "unlimited" else int(limit[2].replace("_", ""))
    return msgspec.structs.replace(usual, **limits)


def recorder_ids(texts: Iterable[str]) -> tuple[str, ...]:
    ids = sorted({text.strip().lower() for text in texts})
    for text in ids:
        if not re.fullmatch(ID, text):
            raise InputError(
                f"{text[:60]!a} is not a recorder's id of 40 hex digits; `grt serve` logs it as it starts"
            )
    return tuple(ids)


def make_terms(
    known: Mapping[str, str],
    admit: Iterable[str],
    admit_anyone: bool,
    usual: Budget,
    budgets: Mapping[str, Budget],
    expires: datetime | timedelta | None,
) -> Terms:
    """`known` has the parties' keys by name. Whoever is not in `budgets` gets the `usual` one."""
    names = sorted(set(admit))
    if not (names or admit_anyone):
        raise InputError("nobody is admitted; give --admit NAME... or --admit-anyone, or else --withdraw")
    if len(names) > MAX_USERS:
        raise InputError(f"a release names up to {MAX_USERS:,} users, not {len(names):,}; admit fewer")
    _require_distinct_keys(known, names)
    if unadmitted := budgets.keys() - {*names, *([ANYONE] if admit_anyone else [])}:
        name = min(unadmitted)
        option = "--admit-anyone" if name == ANYONE else "that name to --admit"
        raise InputError(f"{name[:60]!a} has a budget, but is not admitted; give {option}")
    for budget in (usual, *budgets.values()):
        for limit in (budget.requests, budget.tokens):
            if limit is not None and not (type(limit) is int and 0 <= limit <= MAX_AMOUNT):
                raise InputError(f"a budget's limit must be a whole number from 0 to {MAX_AMOUNT:,}")
    return Terms(
        {name: Admission(known[name], budgets.get(name, usual)) for name in names},
        budgets.get(ANYONE, usual) if admit_anyone else None,
        None if expires is None else _unix_time(expires),
    )


def _require_distinct_keys(known: Mapping[str, str], names: list[str]) -> None:
    holders: dict[str, str] = {}
    for name in names:
        if name not in known:
            raise InputError(
                f"no party {name[:60]!a} is known here; {HOW_TO_ADD}; `grt party list` shows the known ones"
            )
        if (first := holders.setdefault(known[name], name)) != name:
            raise InputError(f"{first} and {name} have the same key, and so are one user; admit only one")


def _unix_time(expires: datetime | timedelta) -> float:
    now = time.time()
    if isinstance(expires, timedelta):
        moment = now + expires.total_seconds()
    elif abs(expires.year - time.gmtime(now).tm_year) > MAX_YEARS:
        # `timestamp` would fail at the calendar's ends.
        raise InputError(f"the expiry is in the year {expires.year}; give one in the next {MAX_YEARS} years")
    else:
        moment = expires.timestamp()
        if expires.tzinfo is None and expires.replace(fold=1 - expires.fold).timestamp() != moment:
            raise InputError(
                f"the clocks change here around {expires}, so that is not one moment; add a zone, like +01:00"
            )
    if moment > now + MAX_YEARS * 366 * _UNIT_SECONDS["d"]:
        raise InputError(f"the expiry is more than {MAX_YEARS} years away; leave it out for none")
    if moment <= now:
        raise InputError(
            f"the expiry is not in the future, since it is {time_text(now)}; give a later one (a date alone "
            "means the start of that day), or end the release now with --withdraw"
        )
    return moment
