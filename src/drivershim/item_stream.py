"""Batches the items that the recorder sends to the device, and logs the device's answers.

An *item* is an action, a piece of memory, or a message such as a change of the memory's owner. A *commit*
ends a run of items, and may wait for the device's report. An *epoch* is one run of the GPU stack.

A run is a pure function of the GPU's answers. So after a misprediction the stack simply runs again, in a new
epoch: the items that the device has already carried out are not sent, and the log answers for them.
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
_PASSIVE_ITEMS = (Pages, Ownership, Delay)  # these go with the next commit, and never cause one


@dataclass
class ReportLog:
    """Everything that the device has reported. It holds no prediction, so it is kept from epoch to epoch."""

    epoch: int = 0
    position: int = 0  # how many items the device has carried out
    slots: dict[int, int] = field(default_factory=dict)
    write_backs: dict[int, list[Pages]] = field(default_factory=dict)  # by the position of their `Fetch`
    opened: float = field(default_factory=time.monotonic)

    def age_us(self) -> int:
        """Returns the microseconds since the log was opened. It is the recorder's clock in a timeline."""
        return int(1e6 * (time.monotonic() - self.opened))

    def add(self, message: Report | WriteBack) -> None:
        if isinstance(message, WriteBack):
            self.write_backs.setdefault(message.position, []).append(message.pages)
            return
        self.position = message.position
        self.slots.update(message.slots)
        self.epoch += message.mispredicted


class BatchTransport(Protocol):
    """The connection to the device, as one run of the stack sees it."""

    def send(self, batch: Batch) -> None: ...

    def receive(self) -> Report | WriteBack:
        """Waits for the device's next message.

        It never returns a misprediction: that ends the epoch, and this run of the stack with it.
        """


class ItemStream:
    """The recorder's end of the stream of items, for one epoch.

    With `batches_commits`, commits that nobody waits for share a message. With `timed`, each batch carries
    the recorder's times, for a timeline.
    """

    def __init__(
        self, transport: BatchTransport, log: ReportLog, *, batches_commits: bool, timed: bool
    ) -> None:
        self.log = log
        self.position = 0
        self.uncommitted = False
        self._transport = transport
        self._batches_commits = batches_commits
        self._timed = timed
        self._unsent: list[Item] = []
        self._began = self._resumed = log.age_us()

    @property
    def caught_up(self) -> bool:
        """True if the device is known to have carried out every item so far."""
        return self.position <= self.log.position

    def add(self, item: Item) -> None:
        """Queues an item, unless the device has carried it out in an earlier epoch."""
        self.position += 1
        if self.position > self.log.position:
            self._unsent.append(item)
            if not isinstance(item, _PASSIVE_ITEMS):
                self.uncommitted = True
            elif isinstance(item, Pages) and len(item.data) >= _BATCH_BYTES:
                self._flush()

    def guard(self, guard: Expect) -> None:
        """Queues a prediction for the device to check.

        It takes no position, since a later epoch may not need it.
        """
        self._unsent.append(guard)
        self.uncommitted = True

    def commit(self, origin: str) -> None:
        """Commits the queued items without waiting. `origin` names the driver function that causes it."""
        if self.uncommitted:
            self._unsent.append(Commit(origin, awaited=False))
            self.uncommitted = False
            if not self._batches_commits or len(self._unsent) >= _BATCH_ITEMS:
                self._flush()

    def commit_and_wait(self, origin: str) -> None:
        """Sends the queued items, and waits until the log holds the device's report on all of them."""
        if self.caught_up and not self.uncommitted:
            return
        self._unsent.append(Commit(origin, awaited=True))
        self.uncommitted = False
        self._flush()
        while True:
            message = self._transport.receive()
            self.log.add(message)
            if isinstance(message, Report):
                break
        if self._timed:
            self._resumed = self.log.age_us()
        if message.position != self.position:
            raise ProtocolError(f"a report for position {message.position}, not {self.position}")

    def _flush(self) -> None:
        times = CloudTimes(self._began, self._resumed, self.log.age_us()) if self._timed else None
        self._transport.send(Batch(self.log.epoch, self._unsent, times))
        self._unsent = []
