"""`python -m client_tee HOME WINDOW_FD SECURE_MIB`: commands come on stdin, and answers go to stdout."""

import contextlib
import mmap
import os
import sys
from pathlib import Path

import msgspec

from client_tee.commands import WINDOW_SIZE, Command, Failure
from client_tee.service import Service
from trust.errors import Malformed
from trust.framing import read_frame, write_frame
from trust.identity import Device


def _serve(home: Path, window: memoryview, secure_memory: int, answers: int) -> None:
    encode = msgspec.msgpack.Encoder().encode
    decoder: msgspec.msgpack.Decoder[Command] = msgspec.msgpack.Decoder(Command)
    try:
        service = Service(Device.load(home), window, secure_memory)
    except Malformed as error:
        while read_frame(0) is not None:
            write_frame(answers, encode(Failure("input", str(error))))
        return
    try:
        while (data := read_frame(0)) is not None:
            write_frame(answers, encode(service.answer(decoder.decode(data))))
    finally:
        service.unload()


def main(home: str, window_fd: str, secure_mib: str) -> None:
    answers = os.dup(1)
    os.dup2(2, 1)  # nothing that is printed may corrupt the answers
    with contextlib.suppress(EOFError, BrokenPipeError):  # the host has gone
        _serve(Path(home), memoryview(mmap.mmap(int(window_fd), WINDOW_SIZE)), int(secure_mib) << 20, answers)
    os._exit(0)  # the host waits for this, and Python's own clean-up is slow


if __name__ == "__main__":
    main(*sys.argv[1:])
