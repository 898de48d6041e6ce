"""Runs one role's command, as `python -m grt.hosted.local LOG_FD WORDS`, until its parent has gone."""

import os
import signal
import sys
import threading

from grt import cli

_STDIN, _STDERR = 0, 2


def _interrupt_when_stdin_closes() -> None:
    os.read(_STDIN, 1)
    os.kill(os.getpid(), signal.SIGINT)


if __name__ == "__main__":
    os.dup2(log_fd := int(sys.argv.pop(1)), _STDERR)
    os.close(log_fd)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job would ignore it.
    threading.Thread(target=_interrupt_when_stdin_closes, daemon=True).start()
    cli.main()
