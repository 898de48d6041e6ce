"""Launches the process of a TEE, with the window that it shares with the host.

The process loads its code, and then waits for its settings. So a command can launch it ahead, before it has
read its own arguments, and the two processes start side by side. This module imports little for that reason.
"""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from grt.tee.child_process import ChildProcess, fill_standard_descriptors
from grt_trust.os.memory_files import memory_file

PROCESS_TEE = ("client_tee",)


class TeeProcess:
    """A process that waits for a `TeeSettings` on its stdin. Its window is still empty."""

    def __init__(self, command: Sequence[str], quiet: bool) -> None:
        module, *arguments = command
        fill_standard_descriptors()
        self.window_file = os.fdopen(memory_file("grt-window", sealable=True), "r+b")
        try:
            self.child = ChildProcess(module, arguments, self.window_file.fileno(), quiet=quiet)
        except BaseException:
            self.window_file.close()
            raise

    def discard(self) -> None:
        self.child.kill()
        self.child.close()
        self.window_file.close()


_ahead: list[TeeProcess] = []


@contextmanager
def launching_ahead() -> Iterator[None]:
    """Launches a process for the first TEE of the block, and ends it if the block has not taken it."""
    _ahead.append(TeeProcess(PROCESS_TEE, quiet=False))
    try:
        yield
    finally:
        discard_unused()


def discard_unused() -> None:
    """Ends the process that was launched ahead, if no TEE has taken it."""
    while _ahead:
        _ahead.pop().discard()


def launch(command: Sequence[str], quiet: bool) -> TeeProcess:
    """Returns a process for a module and its arguments. A `quiet` one does not share this one's stderr."""
    if _ahead and command == PROCESS_TEE and not quiet:
        return _ahead.pop()
    discard_unused()
    return TeeProcess(command, quiet)
