"""`python -m client_tee SETTINGS`: commands come on stdin, and answers go to stdout.

It boots in this order: measure the code, read the home, give up all access, derive the keys. Only then is
the GPU loaded with its engine, since numpy starts threads, which confinement would miss.
"""

import contextlib
import mmap
import os
import sys
from functools import partial
from pathlib import Path

import msgspec

from client_tee.protocol.commands import Command, Failure, TeeSettings
from grt_trust.boot.dice import BootMode
from grt_trust.boot.measurement import measure
from grt_trust.errors import Malformed, Refused
from grt_trust.identity import DeviceIdentity
from grt_trust.os.confinement import confine_tee
from grt_trust.os.framing import read_frame, write_frame
from grt_trust.os.memory_files import memory_file
from grt_trust.os.process_limits import explain_shortage
from simgpu.engine import Engine, EngineUnavailable


def _boot(settings: TeeSettings) -> tuple[DeviceIdentity, Engine]:
    home, choice = Path(os.fsdecode(settings.home)), settings.engine
    try:
        code = choice.code()
    except OSError as error:
        raise Malformed(f"the TEE cannot read its engine: {error}; try again") from None
    if choice.library:  # a private copy, so that what is loaded is what was measured
        copy = memory_file("engine")
        with open(copy, "wb", closefd=False) as file:
            file.write(code)
        choice = msgspec.structs.replace(choice, library=b"/proc/self/fd/%d" % copy)
    confine = partial(confine_tee, home) if choice.confinable and not settings.debug else tuple
    mode = BootMode.DEBUG if settings.debug else BootMode.NORMAL
    return DeviceIdentity.load(home, measure("device", code), choice.name, confine, mode), choice.start()


def _serve(settings: TeeSettings, answers: int) -> None:
    encode = msgspec.msgpack.Encoder().encode
    decoder: msgspec.msgpack.Decoder[Command] = msgspec.msgpack.Decoder(Command)
    try:
        window = memoryview(mmap.mmap(settings.window_fd, 0))
        device, engine = _boot(settings)
        from client_tee.service import TeeService

        service = TeeService(device, window, settings, engine)
    except Exception as error:
        reason = (
            str(error)
            if isinstance(error, Malformed | Refused | EngineUnavailable)
            else explain_shortage(error)
        )
        if reason is None:
            raise
        while read_frame(0) is not None:
            write_frame(answers, encode(Failure("trust" if isinstance(error, Refused) else "input", reason)))
        return
    try:
        while (data := read_frame(0)) is not None:
            write_frame(answers, encode(service.answer(decoder.decode(data))))
    finally:
        service.unload()


def main(settings: str) -> None:
    answers = os.dup(1)
    os.dup2(2, 1)  # nothing that is printed may corrupt the answers
    with contextlib.suppress(EOFError, BrokenPipeError):  # the host has gone
        _serve(msgspec.json.decode(settings, type=TeeSettings), answers)
    os._exit(0)  # the host waits for this, and Python's own clean-up is slow


if __name__ == "__main__":
    main(*sys.argv[1:])
