"""Makes a chosen job chain fault or hang on purpose, to test the code that recovers from that."""

from typing import Literal, NamedTuple

FaultKind = Literal["fault", "hang"]


class InjectedFault(NamedTuple):
    """A job chain that is to fault, or never end. Chains are counted from 1, across resets."""

    kind: FaultKind
    chain: int


class FaultInjector:
    def __init__(self, injection: InjectedFault | None) -> None:
        self._injection = injection
        self._chains = 0

    def next_chain(self) -> FaultKind | None:
        """Counts a chain that is starting, and returns how it is to fail, if it is."""
        self._chains += 1
        return self._injection.kind if self._injection and self._injection.chain == self._chains else None
