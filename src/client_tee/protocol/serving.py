"""The loop of a process that takes the TEE's commands on stdin, and answers them on stdout."""

import contextlib
import os
import select
from collections.abc import Callable

import msgspec

from client_tee.protocol.commands import Answer, Command, TeeSettings, Unendorsed
from grt_trust.os.framing import read_frame, write_frame

_STDIN, _STDOUT, _STDERR = range(3)


def take_stdout() -> int:
    """Returns a descriptor for the answers, and sends to stderr whatever a library would print among them."""
    answers_fd = os.dup(_STDOUT)
    os.dup2(_STDERR, _STDOUT)
    return answers_fd


def await_settings() -> TeeSettings:
    """Returns the settings, which come before the commands. Exits if the host has gone without any."""
    with contextlib.suppress(EOFError):
        if (data := read_frame(_STDIN)) is not None:
            return msgspec.json.decode(data, type=TeeSettings)
    raise SystemExit


def await_endorsement(answers_fd: int, measurement: str) -> None:
    """Answers the first command with `Unendorsed`, and returns when it comes again, or else exits."""
    with contextlib.suppress(EOFError, BrokenPipeError):
        if read_frame(_STDIN) is not None:
            write_frame(answers_fd, msgspec.msgpack.encode(Unendorsed(measurement)))
            select.select([_STDIN], [], [])
            return
    raise SystemExit


def serve_commands(answer: Callable[[Command], Answer], answers_fd: int) -> None:
    """Answers each command in turn, until the host closes the pipe or has gone."""
    decoder: msgspec.msgpack.Decoder[Command] = msgspec.msgpack.Decoder(Command)
    encode = msgspec.msgpack.Encoder().encode
    with contextlib.suppress(EOFError, BrokenPipeError):
        while (data := read_frame(_STDIN)) is not None:
            write_frame(answers_fd, encode(answer(decoder.decode(data))))
