"""The TEE process, started as `python -m client_tee`.

It reads its settings from stdin and boots its platform. Then it reads commands from there, and writes answers
to stdout, until the host closes the pipe. This is the one place that chooses and builds the platform.
"""

import gc
import mmap
import os
from functools import partial


def _serve() -> None:
    gc.disable()  # Booting makes many objects that last, and little garbage.
    from client_tee.platforms import simulated
    from client_tee.protocol.commands import Failure
    from client_tee.protocol.serving import await_endorsement, await_settings, serve_commands, take_stdout
    from gpushim.messages import Failed
    from grt_trust.errors import Malformed, Refused
    from grt_trust.os.process_limits import explain_shortage

    answers_fd = take_stdout()
    settings = await_settings()
    try:
        window = memoryview(mmap.mmap(settings.window_fd, 0))
        platform = simulated.boot(settings, partial(await_endorsement, answers_fd))
        # This imports numpy, which starts threads, so it must wait until the process is confined.
        from client_tee.service import TeeService

        service = TeeService(platform, window)
    except Exception as error:
        reason = str(error) if isinstance(error, Malformed | Refused) else explain_shortage(error)
        if reason is None:
            raise
        # The host does not wait for the boot, so it learns of a failure from its first command.
        failure = Failure(Failed("trust" if isinstance(error, Refused) else "input", reason))
        serve_commands(lambda _: failure, answers_fd)
        return
    gc.freeze()
    gc.enable()
    try:
        serve_commands(service.answer, answers_fd)
    finally:
        service.unload()


if __name__ == "__main__":
    _serve()
    os._exit(0)  # The host waits for this exit, and Python's own clean-up is slow.
