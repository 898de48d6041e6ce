"""Faults on purpose, for testing what recovers from them."""

from typing import Literal, NamedTuple

Kind = Literal["fault", "hang"]


class InjectedFault(NamedTuple):
    """One chain of jobs fails, or never ends. Chains are counted from 1, across resets."""

    kind: Kind
    chain: int


class FaultInjector:
    def __init__(self, injection: InjectedFault | None) -> None:
        self._injection = injection
        self._chains = 0

    def next_chain(self) -> Kind | None:
        self._chains += 1
        return self._injection.kind if self._injection and self._injection.chain == self._chains else None
