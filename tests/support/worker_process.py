"""A real worker on stdin and stdout, whose runners' silences do not depend on the machine's load.

The worker judges a silence by the CPU time of its runner, plus the time that a test has skipped. While it
waits for the device, each look at the clock finds it an hour later.

Its argument is the hex of a pickle: the stack, the limits, the longest silence, and code to run before some
functions. That code can use this module's names.
"""

import mmap
import os
import pickle
import sys
import time
from types import SimpleNamespace

from cloud_recorder.ipc import pipes
from cloud_recorder.worker import supervisor
from cloud_recorder.worker.dry_run import DryRun
from cloud_recorder.worker.limits import cpu_time_of
from gpustack.runtime import Runtime

kept = []

_shared = memoryview(mmap.mmap(-1, 16)).cast("d")  # between the worker and its runners
_SKIPPED, _READINGS = 0, 1


def spin(seconds):
    """Uses that much CPU time."""
    end = time.process_time() + seconds
    while time.process_time() < end:
        pass


def stay_silent(seconds):
    """In a runner: skips time, and returns once the worker has seen that and has acted on it."""
    _wait_for_clock_readings()  # so that the worker has started to time this silence
    _shared[_SKIPPED] += seconds
    _wait_for_clock_readings()


def _wait_for_clock_readings():
    readings = _shared[_READINGS]
    while _shared[_READINGS] < readings + 3:
        time.sleep(0.01)


def _replace_clocks():
    wait_readable = supervisor.Supervisor._wait_readable

    def wait_by_the_runners_clock(self, runner):
        def now():
            if self._awaiting_device:
                self.waited = getattr(self, "waited", 0) + 3600
            _shared[_READINGS] += 1
            return cpu_time_of(runner.pid) + _shared[_SKIPPED] + getattr(self, "waited", 0)

        supervisor.time = SimpleNamespace(monotonic=now)
        return wait_readable(self, runner)

    supervisor.Supervisor._wait_readable = wait_by_the_runners_clock
    supervisor._CHECK_SECONDS = 0.05
    pipes.time = SimpleNamespace(monotonic=lambda: time.monotonic() + _shared[_SKIPPED])


def _precede(owner, name, code):
    function = getattr(owner, name)

    def preceded(*arguments):
        exec(code, globals(), {"self": arguments[0]})
        return function(*arguments)

    setattr(owner, name, preceded)


def main():
    stack, limits, supervisor.RUNNER_SILENCE_SECONDS, extra_work = pickle.loads(bytes.fromhex(sys.argv[1]))
    owners = {"compile_request": supervisor, "run": DryRun, "submit": Runtime}
    for name, code in extra_work.items():
        _precede(owners[name], name, code)
    _replace_clocks()
    if os.fork():  # a fork's CPU clock starts at zero, however slow the imports were
        os._exit(1 if os.wait()[1] else 0)
    supervisor.serve(pipes.ServerPipe(0, 1), stack, limits)


if __name__ == "__main__":
    main()
