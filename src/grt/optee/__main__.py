"""The process that stands for a board, started as `python -m grt.optee SETTINGS FOLDER...`.

It takes the same commands as the process TEE. It simulates the GPU, and QEMU is its child.
"""

import contextlib
import mmap
import os
import sys
from collections.abc import Callable
from pathlib import Path

import msgspec

from client_tee.protocol.commands import Answer, Command, Failure, TeeSettings
from client_tee.protocol.serving import serve_commands, take_stdout
from gpushim.messages import Blame, Failed
from grt.errors import Error, InputError, TrustError
from grt.optee.board import running_board
from grt.optee.build import Machine
from grt.optee.service import SecureWorldService
from simgpu.settings import SimulatorSettings


def _boot(
    settings: TeeSettings, machine: Machine, cleanup: contextlib.ExitStack
) -> Callable[[Command], Answer]:
    """Returns the function that answers commands. After a failed boot, that gives the cause for each."""
    simulator = msgspec.json.decode(settings.platform, type=SimulatorSettings)
    try:
        home = Path(os.fsdecode(settings.home))
        guest, gpu = cleanup.enter_context(running_board(machine, home, simulator, settings.debug))
    except Error as error:
        blame: Blame = (
            "input" if isinstance(error, InputError) else "trust" if isinstance(error, TrustError) else "gpu"
        )
        failure = Failure(Failed(blame, str(error)), fatal=blame == "gpu")
        return lambda _: failure
    return SecureWorldService(guest, gpu.cores, memoryview(mmap.mmap(settings.window_fd, 0))).answer


def main(settings: str, *folders: str) -> None:
    answers = take_stdout()
    with contextlib.ExitStack() as cleanup:
        machine = Machine(*map(Path, folders))
        serve_commands(_boot(msgspec.json.decode(settings, type=TeeSettings), machine, cleanup), answers)
    os._exit(0)  # The host waits for this exit, and Python's own clean-up is slow.


if __name__ == "__main__":
    main(*sys.argv[1:])
