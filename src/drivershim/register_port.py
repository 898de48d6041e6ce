"""The seam between a rewritten driver and whatever carries its register accesses."""

from typing import NamedTuple, Protocol

from replayer.actions import Poll
from replayer.expressions import Expr, Slot


class AccessSite(NamedTuple):
    """A place in the driver's source. Numbers are the same in every build of the same source."""

    number: int
    file: str
    function: str
    line: int


class RegisterPort(Protocol):
    def read(self, site: AccessSite, register: int) -> Slot: ...

    def write(self, site: AccessSite, register: int, value: Expr) -> None: ...

    def new_loop_slot(self) -> Slot:
        """A slot for a variable of the next `poll`, or for a read inside it."""

    def poll(self, site: AccessSite, loop: Poll) -> None:
        """Afterwards the loop's slots hold its variables' last values."""

    def force(self, site: AccessSite, value: Expr) -> int:
        """The driver cannot go on without this value.

        The recording will demand the same value on every replay. So a condition is forced as its truth,
        `ne(x, 0)`, and never as `x`, which may be a loop's count of iterations.
        """

    def barrier(self, site: AccessSite) -> None:
        """The driver is about to call the kernel, take or release a lock, or delay."""
