"""Implements the `grt` command. `commands` lists the subcommands, and most other modules define one or a few.

To start quickly, a command imports heavy packages such as onnx only when it runs, after starting its TEE.
Those that often take little longer than their start launch the TEE's process before all else.
"""

import atexit
import gc
import os
import signal
import sys
from contextlib import nullcontext

from grt.errors import Error, InputError, require_workable_limits
from grt.tee.child_process import fill_standard_descriptors
from grt.tee.launch import launching_ahead
from grt_trust.os.process_limits import explain_shortage

_SHORT_COMMANDS = ("demo", "record", "replay", "run")
_INTERRUPTED = 128 + signal.SIGINT
# With Python's default, a command spends a tenth of its time on garbage collection during imports.
_ALLOCATIONS_PER_COLLECTION = 100_000
# An idle thread of numpy's spins for 2 to this power of cycles. By default it takes a core from the other
# process for as long as the rest of the start lasts. The TEE inherits the setting.
_BLAS_SPIN = "20"


def main() -> None:
    """Runs the command in `sys.argv`, and turns grt's errors into one line on stderr and an exit code."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", _BLAS_SPIN)
    gc.set_threshold(_ALLOCATIONS_PER_COLLECTION)
    try:
        require_workable_limits()
        _replace_closed_streams()
        _run_command(_first_word())
    except Error as error:
        print(f"grt: {' '.join(str(error).splitlines())}", file=sys.stderr)
        sys.exit(error.exit_code)
    except KeyboardInterrupt:
        sys.exit(_INTERRUPTED)
    except Exception as error:
        reason = explain_shortage(error)
        if not reason:
            raise
        print(f"grt: {reason}", file=sys.stderr)
        sys.exit(InputError.exit_code)


def _replace_closed_streams() -> None:
    """Makes a stream that the caller has closed behave as /dev/null. Python leaves it as None."""
    fill_standard_descriptors()
    for descriptor, name in enumerate(("stdin", "stdout", "stderr")):
        if getattr(sys, name) is None:
            setattr(sys, name, os.fdopen(descriptor, "w" if descriptor else "r", errors="replace"))


def _run_command(first_word: str) -> None:
    try:
        with launching_ahead() if first_word in _SHORT_COMMANDS else nullcontext():
            from grt.cli.commands import build_app

            build_app(first_word)(prog_name="grt")
    finally:
        gc.freeze()  # Otherwise Python would scan every object once more as it exits.


def run_as_program() -> None:
    """Runs `main` as all that this process does. A short command that succeeds skips Python's teardown."""
    succeeded = False

    @atexit.register  # The first handler runs last, after those of the command and its libraries.
    def exit_at_once() -> None:
        if succeeded and _first_word() in _SHORT_COMMANDS:
            for stream in (sys.stdout, sys.stderr):
                stream.flush()
            os._exit(0)

    try:
        main()
    except SystemExit as ending:
        succeeded = not ending.code
        raise


def _first_word() -> str:
    return sys.argv[1] if sys.argv[1:] else ""
