"""How the host talks to a TEE process: a command down one pipe, and its answer back up another.

`TeeConnection` is what `Tee`, which starts its own process, and `AttachedTee`, which takes over one that an
earlier command left waiting, have in common.
"""

import contextlib
from typing import Protocol, TypeVar

import msgspec

from client_tee.protocol.commands import Answer, Command, Failure, TeeSettings
from gpushim.messages import Blame, Failed
from grt.errors import Error, GpuError, InputError, LinkError, Transient, TrustError
from grt_trust.os.framing import read_frame, write_frame

ExpectedAnswer = TypeVar("ExpectedAnswer", bound=Answer)

_ERRORS: dict[Blame, type[Error]] = {
    "input": InputError,
    "trust": TrustError,
    "link": LinkError,
    "gpu": GpuError,
}

_encode = msgspec.msgpack.Encoder().encode
_decoder: msgspec.msgpack.Decoder[Answer] = msgspec.msgpack.Decoder(Answer)


class TeeConnection(Protocol):
    window: memoryview  # The memory that the host shares with the TEE.

    def invoke(self, command: Command, expected: type[ExpectedAnswer]) -> ExpectedAnswer:
        """Sends a command and returns its answer. A failure in the TEE is raised as a `grt.Error`."""

    def require_room(self, weight_bytes: int) -> None:
        """Refuses weights for which the TEE's machine has no room."""

    def close(self) -> None:
        """Ends the TEE, which scrubs its GPU and forgets its keys."""


def round_trip(to_tee: int, from_tee: int, command: Command) -> Answer | None:
    """Sends a command over these pipes and returns the answer, or None if the TEE has ended."""
    send(to_tee, command)
    return receive(from_tee)


def send_settings(to_tee: int, settings: TeeSettings) -> None:
    """Lets a new TEE boot. Nothing answers this, and the first command finds out if the TEE has ended."""
    with contextlib.suppress(BrokenPipeError):
        write_frame(to_tee, msgspec.json.encode(settings))


def send(to_tee: int, command: Command) -> None:
    """Sends a command. If the TEE has ended, `receive` finds that out."""
    with contextlib.suppress(BrokenPipeError):
        write_frame(to_tee, _encode(command))


def receive(from_tee: int) -> Answer | None:
    """Returns the answer to the oldest command that has had none, or None if the TEE has ended."""
    try:
        data = read_frame(from_tee)
    except EOFError:
        return None
    return None if data is None else _decoder.decode(data)


def expect(answer: Answer, expected: type[ExpectedAnswer]) -> ExpectedAnswer:
    """Returns the answer if it has the expected type, and raises the matching error if it is a failure."""
    if isinstance(answer, Failure):
        cause = answer.cause
        if cause.blame == "bug":
            raise RuntimeError(f"a bug in grt's TEE or recorder: {cause.reason}")
        if cause.blame == "link" and cause.retry_after is not None:
            raise Transient(cause.reason, cause.retry_after)
        raise _ERRORS[cause.blame](cause.reason)
    if not isinstance(answer, expected):
        raise RuntimeError(f"the TEE answered with {type(answer).__name__}, not {expected.__name__}")
    return answer


def as_failed(error: Error) -> Failed:
    """Returns an error in the form in which it is sent, from which `expect` raises its like."""
    blame = next(blame for blame, kind in _ERRORS.items() if kind.exit_code == error.exit_code)
    return Failed(blame, str(error))
