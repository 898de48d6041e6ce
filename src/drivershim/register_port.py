"""Defines the interface between a rewritten driver and whatever carries its register accesses.

While recording, that is `drivershim.deferral_and_speculation.Tunnel`. A read returns no number, but a `Slot`:
a symbol for a value that may not be known yet. The driver computes with symbols until it must `force` one.
"""

from typing import NamedTuple, Protocol

from replayer.actions import Poll
from replayer.expressions import Expr, Slot


class AccessSite(NamedTuple):
    """A place in the driver's source. Its `number` is the same in every build of the same source."""

    number: int
    file: str
    function: str
    line: int


class RegisterPort(Protocol):
    """The calls that a rewritten driver makes in place of its register accesses."""

    def read(self, site: AccessSite, register: int) -> Slot:
        """Queues a read, and returns the symbol for its value."""

    def write(self, site: AccessSite, register: int, value: Expr) -> None:
        """Queues a write. Its value may depend on reads that have not happened yet."""

    def new_loop_slot(self) -> Slot:
        """Returns a new slot for a variable of the next `poll`, or for a read inside it."""

    def poll(self, site: AccessSite, loop: Poll) -> None:
        """Queues a whole polling loop. Afterwards the loop's slots hold its variables' last values."""

    def force(self, site: AccessSite, value: Expr) -> int:
        """Returns the value of an expression without which the driver cannot go on.

        The recording will demand the same value on every replay. So a condition is forced as its truth,
        `ne(x, 0)`, and never as `x`, which may be a loop's count of iterations.
        """

    def barrier(self, site: AccessSite) -> None:
        """Commits the queue, because the driver is about to call the kernel, use a lock, or delay."""
