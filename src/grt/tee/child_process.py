"""Starts the TEE or a local recorder as a child process that cannot outlive its parent.

The child is a Python module that exits when its stdin closes, which happens however the parent ends.
"""

import contextlib
import os
import signal
import subprocess
import sys
import weakref
from collections.abc import Mapping, Sequence

_EXIT_TIMEOUT_SECONDS = 5.0
_STDERR = 2


class ChildProcess:
    """A running `python -m MODULE ARGUMENTS` that inherits one file descriptor, `shared_fd`."""

    def __init__(
        self,
        module: str,
        arguments: Sequence[object],
        shared_fd: int,
        environment: Mapping[str, str] | None = None,
        quiet: bool = False,
    ) -> None:
        # -P keeps the user's own modules from shadowing ours. In its own session, a Ctrl-C reaches only us.
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", module, *map(str, arguments)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL if quiet else None,
            pass_fds=[shared_fd],
            start_new_session=True,
            env={**os.environ, **(environment or {})},
        )
        if self._process.stdin is None or self._process.stdout is None:
            raise RuntimeError(f"{module} has no pipes")
        self.stdin, self.stdout = self._process.stdin, self._process.stdout
        self.pid = self._process.pid
        self._end = weakref.finalize(self, _end, self._process)
        _children.add(self)

    @property
    def alive(self) -> bool:
        return self._end.alive and self._process.poll() is None

    def exit_status(self) -> int:
        return self._process.wait()

    def close(self) -> None:
        """Closes the child's stdin, and kills it if it has not exited within a few seconds."""
        self._end()

    def kill(self) -> None:
        """Kills the child. Its pipes stay open until `close`, since another thread may be reading them."""
        _kill(self._process)

    def disown(self) -> None:
        """Closes this process's ends of the pipes, and leaves the child running.

        A fork of this process does so for all children, or it would read answers meant for its parent.
        """
        self._end.detach()
        self._process.returncode = 0
        self.stdin.close()
        self.stdout.close()


def fill_standard_descriptors() -> None:
    """Opens /dev/null as each of stdin, stdout and stderr that is closed.

    Otherwise a file that is meant for a child takes that number, and the child's pipe then replaces it.
    """
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= _STDERR:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)


def _kill(process: subprocess.Popen[bytes]) -> None:
    if process.poll() is None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def _end(process: subprocess.Popen[bytes]) -> None:
    try:
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.communicate(timeout=_EXIT_TIMEOUT_SECONDS)
    finally:
        _kill(process)


def _disown_all() -> None:
    for child in _children:
        child.disown()


_children: weakref.WeakSet[ChildProcess] = weakref.WeakSet()
os.register_at_fork(after_in_child=_disown_all)
