"""The process that stands for a board, started as `python -m grt.optee FOLDER...`.

It takes the same commands as the process TEE. It simulates the GPU, and QEMU is its child.
"""

import contextlib
import mmap
import os
import sys
from collections.abc import Callable
from pathlib import Path

import msgspec

from client_tee.protocol.commands import Answer, BeginSealing, Command, Failure, Open, TeeSettings
from client_tee.protocol.serving import await_settings, serve_commands, take_stdout
from grt.errors import Error
from grt.optee.board import running_board
from grt.optee.build import Machine
from grt.optee.service import SecureWorldService
from grt.tee.connection import as_failed
from grt_trust.attestation.policy import Policy, load_policy
from grt_trust.errors import Malformed, Refused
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
        cause = as_failed(error)
        failure = Failure(cause, fatal=cause.blame == "gpu")
        return lambda _: failure
    return SecureWorldService(guest, gpu.cores, memoryview(mmap.mmap(settings.window_fd, 0))).answer


class _Board:
    """A machine that learns its policy only by booting, and so boots again when that has changed."""

    def __init__(self, settings: TeeSettings, machine: Machine, cleanup: contextlib.ExitStack) -> None:
        self._settings, self._machine, self._cleanup = settings, machine, cleanup
        self._policy = self._read_policy()
        self._answer = _boot(settings, machine, cleanup)

    def answer(self, command: Command) -> Answer:
        # These two commands unload any model, so booting loses nothing.
        if isinstance(command, Open | BeginSealing) and (policy := self._read_policy()) != self._policy:
            self._cleanup.close()
            self._policy, self._answer = policy, _boot(self._settings, self._machine, self._cleanup)
        return self._answer(command)

    def _read_policy(self) -> Policy | None:
        try:
            return load_policy(Path(os.fsdecode(self._settings.home)))
        except (Malformed, Refused):
            return None  # Booting reports the cause.


def main(*folders: str) -> None:
    answers = take_stdout()
    with contextlib.ExitStack() as cleanup:
        board = _Board(await_settings(), Machine(*map(Path, folders)), cleanup)
        serve_commands(board.answer, answers)
    os._exit(0)  # The host waits for this exit, and Python's own clean-up is slow.


if __name__ == "__main__":
    main(*sys.argv[1:])
