"""What can go wrong for a user. Each message names the cause and the way out, in one line."""

from collections.abc import Iterator
from contextlib import contextmanager

from grt_trust.errors import Malformed, Refused
from grt_trust.os.process_limits import unworkable_limit


class Error(Exception):
    """The base of every error that grt raises on purpose. A bug in grt is never one of these."""

    exit_code = 2


class InputError(Error):
    """Bad usage, or a model, tensor, file or setting that cannot be used."""

    exit_code = 2


class TrustError(Error):
    """A trust check refused a peer or a recording."""

    exit_code = 3


class LinkError(Error):
    """The recorder cannot be reached, or the link to it was lost."""

    exit_code = 4


class Transient(LinkError):
    """Another attempt may work: soon, or after `retry_after` seconds if the recorder is busy."""

    def __init__(self, message: str, retry_after: float = 0) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class Unreachable(LinkError):
    """A wrong address is likelier than a restart, unless the recorder has just been there."""


class GpuError(Error):
    """The GPU faulted, or did not answer as it was recorded."""

    exit_code = 5


class TeeDied(GpuError):
    """Its process was killed."""


@contextmanager
def as_user_errors(prefix: str = "") -> Iterator[None]:
    """Turns the failures of `trust` into ours."""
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
