"""The cloud's end of the stream of items, for one epoch.

A run is a pure function of the GPU's answers. So after a misprediction the stack simply runs again:
the items that the device has already carried out are not sent, and the log answers for them.
"""

import time
from dataclasses import dataclass, field
from typing import Protocol

from gpushim.messages import (
    Batch,
    CloudTimes,
    Commit,
    Item,
    Ownership,
    Pages,
    ProtocolError,
    Report,
    WriteBack,
)
from replayer.actions import Delay, Expect

_BATCH_ITEMS = 600
_BATCH_BYTES = 1 << 14
_RIDERS = (Pages, Ownership, Delay)  # they go with the next commit, and never cause one


@dataclass
class Log:
    """All that the device has reported, which is therefore true."""

    epoch: int = 0
    position: int = 0
    slots: dict[int, int] = field(default_factory=dict)
    write_backs: dict[int, list[Pages]] = field(default_factory=dict)
    opened: float = field(default_factory=time.monotonic)

    def age_us(self) -> int:
        return int(1e6 * (time.monotonic() - self.opened))

    def add(self, message: Report | WriteBack) -> None:
        if isinstance(message, WriteBack):
            self.write_backs.setdefault(message.position, []).append(message.pages)
            return
        self.position = message.position
        self.slots.update(message.slots)
        self.epoch += message.mispredicted


class Wire(Protocol):
    def send(self, batch: Batch) -> None: ...

    def receive(self) -> Report | WriteBack:
        """Never yields a misprediction: that ends the epoch, and this run of the stack with it."""


class Stream:
    def __init__(self, wire: Wire, log: Log, *, batches_commits: bool, timed: bool) -> None:
        self.log = log
        self.position = 0
        self.uncommitted = False
        self._wire = wire
        self._batches_commits = batches_commits
        self._timed = timed
        self._unsent: list[Item] = []
        self._began = self._resumed = log.age_us()

    @property
    def caught_up(self) -> bool:
        """Whether the device is known to have carried out every item so far."""
        return self.position <= self.log.position

    def add(self, item: Item) -> None:
        self.position += 1
        if self.position > self.log.position:
            self._unsent.append(item)
            if not isinstance(item, _RIDERS):
                self.uncommitted = True
            elif isinstance(item, Pages) and len(item.data) >= _BATCH_BYTES:
                self._flush()

    def guard(self, guard: Expect) -> None:
        self._unsent.append(guard)
        self.uncommitted = True

    def commit(self, origin: str) -> None:
        """Sends without waiting."""
        if self.uncommitted:
            self._unsent.append(Commit(origin, awaited=False))
            self.uncommitted = False
            if not self._batches_commits or len(self._unsent) >= _BATCH_ITEMS:
                self._flush()

    def commit_and_wait(self, origin: str) -> None:
        if self.caught_up and not self.uncommitted:
            return
        self._unsent.append(Commit(origin, awaited=True))
        self.uncommitted = False
        self._flush()
        while True:
            message = self._wire.receive()
            self.log.add(message)
            if isinstance(message, Report):
                break
        if self._timed:
            self._resumed = self.log.age_us()
        if message.position != self.position:
            raise ProtocolError(f"a report for position {message.position}, not {self.position}")

    def _flush(self) -> None:
        times = CloudTimes(self._began, self._resumed, self.log.age_us()) if self._timed else None
        self._wire.send(Batch(self.log.epoch, self._unsent, times))
        self._unsent = []
