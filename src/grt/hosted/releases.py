"""What `grt release` does, for programs. Each function blocks, and works inside a running event loop too.

`url` is the address of a `grt host`, `model` the sealed model or adapter that it serves, and `home` that
file's owner's, by default $GRT_HOME. All that can be checked without the host is checked before connecting.
"""

from collections.abc import Iterable, Mapping
from datetime import datetime, timedelta

from grt.background_loop import run_in_own_loop
from grt.errors import InputError
from grt.files import StrPath
from grt.home.folder import Home
from grt.hosted.adapter_choice import AdapterChoice
from grt.hosted.release_report import ReleaseReport
from grt.hosted.releaser import UNCONFIRMED, ExposedToHost, ReleaseListener, Releaser
from grt.hosted.standing_orders import Order
from grt.hosted.terms import make_terms, parse_expiry, recorder_ids
from grt.hosted.watch import Watch
from grt_trust.jobs.hosting import Budget

__all__ = [
    "Budget",
    "ExposedToHost",
    "ReleaseListener",
    "ReleaseReport",
    "release",
    "status",
    "watch",
    "withdraw",
]


def release(
    url: str,
    model: StrPath,
    admit: Iterable[str] = (),
    *,
    admit_anyone: bool = False,
    requests: int | None = None,
    tokens: int | None = None,
    budgets: Mapping[str, Budget] | None = None,
    expires: datetime | timedelta | str | None = None,
    recorders: Iterable[str] = (),
    adapter_owner: str | None = None,
    adapter_digest: str | None = None,
    allow_unconfined: bool = False,
    home: Home | StrPath | None = None,
    listener: ReleaseListener | None = None,
) -> ReleaseReport:
    """Attests the host's TEE, releases the model's key to it, and returns once the model is ready.

    If the TEE has the key already, these terms replace all the earlier ones, and what was used still counts.
    `requests` and `tokens` limit each user who has no entry in `budgets`. Those whom only `admit_anyone`
    admits share one budget, whose entry is "*". A `datetime` with no zone is local time, and text is
    read as `--expires` reads it. With `recorders`, the home's policy accepts only those ids.

    A host that has an adapter gets the model's key only if `adapter_owner` or `adapter_digest` names that.
    Each owner releases its own file, and the first to do so returns at once, with the phase "pending".

    Unless a `listener` takes it, an `ExposedToHost` warning is issued before the key leaves.
    """
    releaser = Releaser(url, model, home, listener)
    expiry = parse_expiry(expires) if isinstance(expires, str) else expires
    usual = Budget(requests, tokens)
    terms = make_terms(releaser.party.known(), _each(admit), admit_anyone, usual, budgets or {}, expiry)
    adapter = AdapterChoice.of(releaser.party, adapter_owner, adapter_digest)
    order = Order(terms, recorder_ids(_each(recorders)), allow_unconfined, adapter or None)
    try:
        return run_in_own_loop(releaser.release(order))
    except KeyboardInterrupt as interrupt:
        interrupt.add_note(releaser.outcome_of_interrupt())
        raise


def status(
    url: str,
    model: StrPath,
    *,
    allow_unconfined: bool = False,
    home: Home | StrPath | None = None,
    listener: ReleaseListener | None = None,
) -> ReleaseReport:
    """Returns the terms in force and what each user has used, and changes nothing."""
    return run_in_own_loop(Releaser(url, model, home, listener).status(allow_unconfined))


def withdraw(
    url: str, model: StrPath, *, home: Home | StrPath | None = None, listener: ReleaseListener | None = None
) -> ReleaseReport:
    """Has the TEE dismiss all users and forget the key. A watch from this home ends, even if this fails."""
    try:
        return run_in_own_loop(Releaser(url, model, home, listener).withdraw())
    except KeyboardInterrupt as interrupt:
        interrupt.add_note(UNCONFIRMED)
        raise


def watch(
    url: str,
    model: StrPath,
    device: str,
    times: int,
    *,
    home: Home | StrPath | None = None,
    listener: ReleaseListener | None = None,
) -> str:
    """Releases the model again whenever the host has restarted, on this home's latest terms for that host.

    `device` is `tee.id` in the report of a `release`, and no other gets the key. It returns the reason for
    ending: the key has left `times` times, or the release is withdrawn or has expired.
    """
    releaser = Releaser(url, model, home, listener)
    if times < 1:
        raise InputError(f"a watch releases at least once, not {times} times; give a higher number")
    if device not in releaser.orders.devices():
        raise InputError("this home has not released the model to that device; call `release` first")
    return run_in_own_loop(Watch(releaser, device, times).run())


def _each(texts: Iterable[str]) -> Iterable[str]:
    return [texts] if isinstance(texts, str) else texts
