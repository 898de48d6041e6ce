"""Defines the errors that grt raises for its users, with the command line's exit code for each.

Every message is one line that says what is wrong, and then what to do.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from grt_trust.errors import Malformed, Refused
from grt_trust.os.process_limits import unworkable_limit


class Error(Exception):
    """The base of every error that grt raises on purpose. A bug in grt is never one of these."""

    exit_code = 2


class InputError(Error):
    """The usage is wrong, or a model, tensor, file or setting cannot be used."""

    exit_code = 2


class SizeRefused(InputError):
    """A size lies within the recording's ranges, or follows from data, but the model cannot take it."""


class BoundExceeded(SizeRefused):
    """A size or a loop that depends on data has passed the bound `name`, and needs at least `needed`."""

    def __init__(self, message: str, name: str = "", needed: int = 0) -> None:
        super().__init__(message)
        self.name = name
        self.needed = needed


class TrustError(Error):
    """A trust check refused a peer or a recording."""

    exit_code = 3


class LinkError(Error):
    """The recorder cannot be reached, or the link to it was lost."""

    exit_code = 4


class Transient(LinkError):
    """The link failed, but another attempt may work: soon, or after `retry_after` seconds if given.

    A recorder that is busy sets `retry_after`.
    """

    def __init__(self, message: str, retry_after: float = 0) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class Unreachable(LinkError):
    """No connection to the recorder could be made.

    A wrong address is likelier than a restart, unless the recorder has answered there before.
    """


class GpuError(Error):
    """The GPU faulted, or did not answer as it was recorded."""

    exit_code = 5


class TeeDied(GpuError):
    """The TEE's process was killed, or ran out of memory."""


@contextmanager
def as_user_errors(prefix: str = "") -> Iterator[None]:
    """Raises `grt_trust`'s Malformed as InputError and its Refused as TrustError, with `prefix` in front."""
    try:
        yield
    except Malformed as error:
        raise InputError(f"{prefix}{error}") from None
    except Refused as error:
        raise TrustError(f"{prefix}{error}") from None


def require_workable_limits() -> None:
    """Refuses at once a `ulimit` under which no model could run."""
    if reason := unworkable_limit():
        raise InputError(reason)
