"""Applies the owners' terms: who is admitted, until when, and how much of each budget is left."""

import time
from collections import defaultdict
from collections.abc import Iterable
from typing import TypeVar

from client_tee.protocol.party_messages import Cause, Usage
from grt_trust.jobs.hosting import Budget, Terms

_ANYONE = ""
_Limit = TypeVar("_Limit", int, float)


class Rejection(Exception):
    """A request or a connection is not served. The reason goes to that party alone."""

    def __init__(self, cause: Cause, reason: str) -> None:
        super().__init__(reason)
        self.cause: Cause = cause


class Accounts:
    """Users are known by their public keys. What they have used outlives a change of the terms."""

    def __init__(self, terms: Terms, noun: str = "model") -> None:
        """`noun` is what the terms are for, in a rejection."""
        self._noun = noun
        self._used: dict[str, Usage] = defaultdict(Usage)
        self._clock_offset = time.time() - time.monotonic()
        self.change(terms)

    def change(self, terms: Terms) -> None:
        self.terms = terms
        self._budgets = {user.key: user.budget for user in terms.users.values()}

    @property
    def expired(self) -> bool:
        """The time follows the machine's clock forwards, and goes on counting if that is set back."""
        elapsed = time.monotonic()
        self._clock_offset = max(self._clock_offset, time.time() - elapsed)
        return self.terms.expires is not None and self._clock_offset + elapsed >= self.terms.expires

    def used(self) -> dict[str, Usage]:
        names = {user.key: name for name, user in self.terms.users.items()} | {_ANYONE: _ANYONE}
        return {name: self._used[key] for key, name in names.items() if key in self._used}

    def require_admitted(self, user: str) -> None:
        if user not in self._budgets and self.terms.anyone is None:
            raise Rejection(
                "not admitted",
                f"the {self._noun}'s owner has not admitted this home's party; give the owner the file that "
                "`grt party new` prints, for `grt party add` and `grt release --admit`",
            )
        if self.expired:
            advice = "ask its owner to release it again"
            raise Rejection("expired", f"the {self._noun}'s release has expired; {advice}")

    def left(self, user: str) -> Budget:
        budget, key = self._account(user)
        used = self._used.get(key) or Usage()  # An entry would tell the owner of a user who only connected.
        limits = ((budget.requests, used.requests), (budget.tokens, used.tokens))
        return Budget(*(None if limit is None else max(limit - spent, 0) for limit, spent in limits))

    def require_room(self, user: str, tokens: int) -> None:
        """Raises Rejection unless the user may make a request that takes this many tokens."""
        left = self.left(user)
        advice = f"ask the {self._noun}'s owner for more"
        if left.requests == 0:
            raise Rejection("budget", f"the budget of requests is spent; {advice}")
        if left.tokens is not None and left.tokens < tokens:
            need = f"the request needs at least {tokens:,} tokens"
            raise Rejection("budget", f"{need}, and {left.tokens:,} are left of the budget; {advice}")

    def charge(self, user: str, requests: int, tokens: int) -> None:
        used = self._used[self._account(user)[1]]
        used.requests += requests
        used.tokens += tokens

    def _account(self, user: str) -> tuple[Budget, str]:
        if user in self._budgets:
            return self._budgets[user], user
        return self.terms.anyone or Budget(0, 0), _ANYONE


class JointAccounts:
    """The accounts of all who own a part of what is served. Each is charged, and the strictest decides."""

    def __init__(self, accounts: Iterable[Accounts]) -> None:
        self._accounts = list(accounts)

    @property
    def expired(self) -> bool:
        return any(each.expired for each in self._accounts)

    @property
    def expires(self) -> float | None:
        return _least(each.terms.expires for each in self._accounts)

    def require_admitted(self, user: str) -> None:
        for each in self._accounts:
            each.require_admitted(user)

    def left(self, user: str) -> Budget:
        budgets = [each.left(user) for each in self._accounts]
        return Budget(_least(each.requests for each in budgets), _least(each.tokens for each in budgets))

    def require_room(self, user: str, tokens: int) -> None:
        for each in self._accounts:
            each.require_room(user, tokens)

    def charge(self, user: str, requests: int, tokens: int) -> None:
        for each in self._accounts:
            each.charge(user, requests, tokens)


def _least(limits: Iterable[_Limit | None]) -> _Limit | None:
    return min((limit for limit in limits if limit is not None), default=None)
