"""Implements the `grt` command. `commands` lists the subcommands, and most other modules define one or a few.

To start quickly, a command imports heavy packages such as onnx only when it runs, after starting its TEE.
"""

import gc
import signal
import sys

from grt.errors import Error, InputError, require_workable_limits
from grt_trust.os.process_limits import explain_shortage

_INTERRUPTED = 128 + signal.SIGINT
# With Python's default, a command spends a tenth of its time on garbage collection during imports.
_ALLOCATIONS_PER_COLLECTION = 100_000


def main() -> None:
    """Runs the command in `sys.argv`, and turns grt's errors into one line on stderr and an exit code."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    gc.set_threshold(_ALLOCATIONS_PER_COLLECTION)
    try:
        require_workable_limits()
        from grt.cli.commands import build_app

        try:
            build_app("".join(sys.argv[1:2]))(prog_name="grt")
        finally:
            gc.freeze()  # Otherwise Python would scan every object once more as it exits.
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
