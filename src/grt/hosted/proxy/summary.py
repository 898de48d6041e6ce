"""Describes what a user has verified of a hosted model. What is risky is in capitals."""

from grt.hosted.client import VerifiedModel
from grt.sealed.manifest_summary import DEVELOPMENT_AUTHORITY, amounts_text, time_text
from grt_trust.jobs.hosting import Budget
from grt_trust.os.confinement.shortfall import shortfall


def describe(attested: VerifiedModel) -> str:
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
        lines.append(DEVELOPMENT_AUTHORITY)
    if missing := shortfall(tee.configuration.confinement):
        lines.append(f"THE TEE IS UNCONFINED: it {missing}")
    lines.append(f"the recorder is {recorder.id}, and its authority {recorder.authority}")
    if recorder.development:
        lines.append(DEVELOPMENT_AUTHORITY)
    if conversations and conversations.slots > 1:
        lines.append(
            f"the GPU runs {conversations.slots} conversations together, and {cover.owner.name}'s model is "
            "trusted to keep them apart; --alone refuses that"
        )
    return "\n".join([*lines, f"{_budget_text(welcome.left)}, and {_expiry_text(welcome.expires)}"])


def _budget_text(left: Budget) -> str:
    return f"the budget has {amounts} left" if (amounts := amounts_text(left)) else "the budget has no limit"


def _expiry_text(expires: float | None) -> str:
    if expires is None:
        return "the release does not expire"
    try:
        return f"the release expires at {time_text(expires)}"
    except (OverflowError, OSError, ValueError):
        return "the release expires after the year 9999"
