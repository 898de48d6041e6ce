"""The TEE process, started as `python -m client_tee SETTINGS`.

It boots its platform, and then reads commands from stdin and writes answers to stdout until the host closes
the pipe. This is the one place that chooses and builds the platform.
"""

import contextlib
import mmap
import os
import sys

import msgspec

from client_tee.platforms import simulated
from client_tee.protocol.commands import Command, Failure, TeeSettings
from gpushim.messages import Failed
from grt_trust.errors import Malformed, Refused
from grt_trust.os.framing import read_frame, write_frame
from grt_trust.os.process_limits import explain_shortage

_STDIN, _STDOUT, _STDERR = range(3)

_encode = msgspec.msgpack.Encoder().encode


def _serve(settings: TeeSettings, answers_fd: int) -> None:
    decoder: msgspec.msgpack.Decoder[Command] = msgspec.msgpack.Decoder(Command)
    try:
        window = memoryview(mmap.mmap(settings.window_fd, 0))
        platform = simulated.boot(settings)
        # This imports numpy, which starts threads, so it must wait until the process is confined.
        from client_tee.service import TeeService

        service = TeeService(platform, window)
    except Exception as error:
        reason = str(error) if isinstance(error, Malformed | Refused) else explain_shortage(error)
        if reason is None:
            raise
        _refuse_every_command(Failed("trust" if isinstance(error, Refused) else "input", reason), answers_fd)
        return
    try:
        while (data := read_frame(_STDIN)) is not None:
            write_frame(answers_fd, _encode(service.answer(decoder.decode(data))))
    finally:
        service.unload()


def _refuse_every_command(cause: Failed, answers_fd: int) -> None:
    """Reports a failed boot. The host does not wait for the boot, so it learns from its first command."""
    while read_frame(_STDIN) is not None:
        write_frame(answers_fd, _encode(Failure(cause)))


def main(settings: str) -> None:
    answers_fd = os.dup(_STDOUT)
    os.dup2(_STDERR, _STDOUT)  # Anything that a library prints would corrupt the answers.
    with contextlib.suppress(EOFError, BrokenPipeError):  # The host has gone.
        _serve(msgspec.json.decode(settings, type=TeeSettings), answers_fd)
    os._exit(0)  # The host waits for this exit, and Python's own clean-up is slow.


if __name__ == "__main__":
    main(*sys.argv[1:])
