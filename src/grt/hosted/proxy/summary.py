"""Describes what a user has verified of a hosted model. What is risky is in capitals."""

from datetime import UTC, datetime

from grt.hosted.client import Attested
from grt_trust.jobs.hosting import Budget
from grt_trust.os.confinement.shortfall import shortfall

_DEVELOPMENT = "THAT IS A DEVELOPMENT AUTHORITY, which endorses any code"


def describe(attested: Attested) -> str:
    """Returns one statement on each line."""
    tee, recorder, welcome = attested
    cover, conversations = welcome.cover, welcome.conversations
    lines = [f"model {cover.card} is signed by its owner, {cover.owner.name}"]
    if adapter := welcome.adapter:
        lines.append(f"it runs with adapter {adapter.digest()}, signed by its owner, {adapter.owner.name}")
    lines += [
        f"the TEE runs {tee.measurement} with the {tee.configuration.engine} engine",
        f"its device is {tee.id}, and its authority {tee.authority}",
    ]
    if tee.development:
        lines.append(_DEVELOPMENT)
    if missing := shortfall(tee.configuration.confinement):
        lines.append(f"THE TEE IS UNCONFINED: it {missing}")
    lines.append(f"the recorder is {recorder.id}, and its authority {recorder.authority}")
    if recorder.development:
        lines.append(_DEVELOPMENT)
    if conversations and conversations.slots > 1:
        lines.append(
            f"the GPU runs {conversations.slots} conversations together, and {cover.owner.name}'s model is "
            "trusted to keep them apart; --alone refuses that"
        )
    return "\n".join([*lines, f"{_budget_text(welcome.left)}, and {_expiry_text(welcome.expires)}"])


def _budget_text(left: Budget) -> str:
    amounts = {"requests": left.requests, "tokens": left.tokens}
    limits = [f"{amount:,} {noun}" for noun, amount in amounts.items() if amount is not None]
    return f"the budget has {' and '.join(limits)} left" if limits else "the budget has no limit"


def _expiry_text(expires: float | None) -> str:
    if expires is None:
        return "the release does not expire"
    try:
        return f"the release expires at {datetime.fromtimestamp(expires, UTC):%Y-%m-%d %H:%M:%S} UTC"
    except (OverflowError, OSError, ValueError):
        return "the release expires after the year 9999"
