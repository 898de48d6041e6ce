"""Defines what an owner is told of its release: the terms in force, how they change, and the usage."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import msgspec

from client_tee.protocol.commands import Phase
from client_tee.protocol.party_messages import Usage
from grt.hosted.terms import ANYONE
from grt.sealed.manifest_summary import budget_text, counted, time_text
from grt_trust.attestation.appraisal import Claims
from grt_trust.jobs.hosting import Terms
from grt_trust.jobs.manifest import AdapterCard

_PHASES: dict[Phase, str] = {
    "waiting": "the TEE does not hold the key of {noun} {}, and serves nobody",
    "pending": "the TEE holds the key of {noun} {}, and serves nobody until the {other}'s owner releases too",
    "loading": "the TEE holds the key of {noun} {}, which the host is still loading",
    "ready": "{noun} {} is ready",
    "expired": "THE RELEASE OF {NOUN} {} HAS EXPIRED by the TEE's clock; it holds the key, and serves nobody",
}


@dataclass(frozen=True)
class ReleaseReport:
    """The state of a release, as the attested TEE has told it."""

    model: str  # the digest of its card
    tee: Claims
    phase: Phase
    manifest: str | None  # the digest of the one in force
    terms: Terms | None
    used: dict[str, Usage]  # by each admitted user's name, and by "*" for all the others
    recorder: str | None  # the id of the one that signed the recording
    changes: list[str]  # that this command has made to earlier terms
    warnings: list[str]
    adapter: AdapterCard | None = None  # the one that the host serves the model with
    of_adapter: bool = False  # whether the release is that adapter's

    def facts(self) -> dict[str, Any]:
        """Returns the report as plain data, as `grt release --json` prints it."""
        adapter = self.adapter
        return {
            "model": self.model,
            **({"adapter": adapter.digest(), "adapter_owner": adapter.owner.name} if adapter else {}),
            "manifest": self.manifest,
            "device": self.tee.id,
            "measurement": self.tee.measurement,
            "phase": self.phase,
            "recorder": self.recorder,
            "terms": _plain(self.terms),
            "used": _plain(self.used),
            "changes": self.changes,
            "warnings": self.warnings,
        }

    def state_lines(self) -> Iterator[str]:
        if adapter := self.adapter:
            yield f"the model is hosted with {adapter.owner.name}'s adapter {adapter.digest()[:16]}"
        if self.recorder:
            yield f"recorder {self.recorder} signed the recording"
        for name, used in self.used.items():
            who = "those who are not named have together" if name == ANYONE else f"{name} has"
            tokens = f" and {counted(used.tokens, 'token')}" if used.tokens else ""
            yield f"{who} used {counted(used.requests, 'request')}{tokens}"
        yield self.phase_line()

    def phase_line(self) -> str:
        noun, other, digest = "model", "adapter", self.model
        if self.adapter and self.of_adapter:
            noun, other, digest = other, noun, self.adapter.digest()
        return _PHASES[self.phase].format(digest[:16], noun=noun, NOUN=noun.upper(), other=other)


def term_changes(old: Terms, new: Terms) -> Iterator[str]:
    """Says how the terms change, beginning with who loses access. The TEE knows users by their keys."""
    before = {user.key: (name, user.budget) for name, user in sorted(old.users.items())}
    after = {user.key: (name, user.budget) for name, user in sorted(new.users.items())}
    for key, (name, _) in before.items():
        if key not in after:
            who = f"the earlier key of {name}" if name in new.users else name
            yield f"{who} LOSES ACCESS" if new.anyone is None else f"{who} IS STILL ADMITTED, as anyone is"
    if old.anyone is not None and new.anyone is None:
        yield "ALL WHO ARE NOT NAMED LOSE ACCESS"
    elif old.anyone is None and new.anyone is not None:
        yield "ANYONE GAINS ACCESS"
    elif old.anyone is not None and new.anyone is not None and old.anyone != new.anyone:
        yield f"the shared budget goes from {budget_text(old.anyone)} to {budget_text(new.anyone)}"
    for key, (name, budget) in after.items():
        if key not in before:
            yield f"{name} gains {'access' if old.anyone is None else 'a budget of its own'}"
        elif (earlier := before[key][1]) != budget:
            yield f"{name} goes from {budget_text(earlier)} to {budget_text(budget)}"
    if old.expires != new.expires:
        then, now = ("NEVER" if each.expires is None else time_text(each.expires) for each in (old, new))
        yield f"the expiry goes from {then} to {now}"


def _plain(value: object) -> object:
    """Unlike a document's own encoding, this has every key, so that a script need not know the defaults."""
    if isinstance(value, msgspec.Struct):
        value = msgspec.structs.asdict(value)
    return {key: _plain(item) for key, item in value.items()} if isinstance(value, dict) else value
