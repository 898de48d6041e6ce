"""The command line. Commands import what is heavy only once they run, and after starting the TEE."""

import gc
import signal
import sys

from grt.errors import Error, InputError, require_workable_limits
from grt_trust.os.process_limits import explain_shortage

_INTERRUPTED = 128 + signal.SIGINT
_COLLECT_EVERY = 100_000  # allocations; the default spends a tenth of a command on collecting its imports


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    gc.set_threshold(_COLLECT_EVERY)
    try:
        require_workable_limits()
        from grt.cli.app import app

        try:
            app(prog_name="grt")
        finally:
            gc.freeze()  # or Python's exit would walk every object once more
    except Error as error:
        print(f"grt: {' '.join(str(error).splitlines())}", file=sys.stderr)
        sys.exit(error.exit_code)
    except KeyboardInterrupt:
        sys.exit(_INTERRUPTED)
    except Exception as error:
        if not (reason := explain_shortage(error)):
            raise
        print(f"grt: {reason}", file=sys.stderr)
        sys.exit(InputError.exit_code)
