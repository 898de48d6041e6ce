"""The worker: the process that serves one device. It is confined, holds no key, and has no network.

It compiles the device's request and forks a runner, which runs the GPU stack. It then relays messages
between that runner and the recorder's server, and keeps a log of the device's answers. After a misprediction
it kills the runner and forks another, which catches up against the log without using the network. This
also survives a driver that crashes or hangs on a wrongly predicted value.
"""

import contextlib
import select
import signal
import time

from cloud_recorder.drivers import Stack
from cloud_recorder.ipc import worker_messages
from cloud_recorder.ipc.fork_protocol import Limits
from cloud_recorder.ipc.pipes import ServerPipe
from cloud_recorder.tracebacks import redacted_traceback
from cloud_recorder.worker.limits import OutOfTime, check_time, impose, memory_failure, time_failure
from cloud_recorder.worker.request import BadRequest, CompiledRequest, compile_request
from cloud_recorder.worker.runner import EpochRunner, EpochTask
from drivershim.item_stream import ReportLog
from gpushim import messages
from gpushim.messages import Batch, Commit, Failed, ProtocolError, RecordingPlan, Report, WriteBack
from grt_trust.os.confinement import confine_worker
from grt_trust.os.framing import read_frame, write_frame

MAX_RESTARTS = 5000
RUNNER_SILENCE_SECONDS = 30.0

_CHECK_SECONDS = 0.25


class Supervisor:
    """The loop that starts runners for one request, one after another, until one of them finishes."""

    def __init__(self, server: ServerPipe, compiled: CompiledRequest, stack: Stack, limits: Limits) -> None:
        self._server = server
        self._compiled = compiled
        self._stack = stack
        self._limits = limits
        self._log = ReportLog()
        self._injected = 0  # the injected mispredictions that the device has caught
        self._awaiting_device = False
        self._careful = False

    def record(self) -> worker_messages.Outcome:
        """Returns the recording, or the reason why none can be made."""
        chains = self._compiled.chains
        plan = RecordingPlan(len(chains.setup) + len(chains.inference))
        self._server.post(worker_messages.ToDevice(messages.encode(plan)))
        for _ in range(MAX_RESTARTS):
            task = EpochTask(
                self._compiled, self._stack, self._limits, self._log, self._next_injection(), self._careful
            )
            runner = EpochRunner(task, withheld=self._server.descriptors)
            try:
                if outcome := self._relay_epoch(runner):
                    return outcome
            finally:
                runner.stop()
        return Failed("gpu", f"the GPU's answers forced more than {MAX_RESTARTS} restarts")

    def _next_injection(self) -> int | None:
        """Returns the submission at which to inject the next misprediction. They are spread evenly."""
        wanted = self._compiled.hello.request.injected_mispredictions
        if self._injected >= wanted:
            return None
        return (self._injected + 1) * len(self._compiled.chains.inference) // (wanted + 1)

    def _relay_epoch(self, runner: EpochRunner) -> worker_messages.Outcome | None:
        """Relays messages for one runner. Returns its outcome, or None if another runner must take over."""
        injected_at = None
        while True:
            ready = self._wait_readable(runner)
            if self._server.fd in ready:
                data, reply = self._receive_from_device()
                if isinstance(reply, Report) and reply.mispredicted:
                    if reply.position == injected_at:
                        self._injected += 1
                    return None
                with contextlib.suppress(ConnectionError):  # if the runner has died, the next read shows it
                    write_frame(runner.fd, data)
                continue
            message = _receive_from_runner(runner) if ready else None
            match message:
                case None:
                    runner.stop()
                    return self._diagnose_crash(injected_at)
                case worker_messages.MispredictionInjected():
                    injected_at = message.position
                case worker_messages.UnsignedRecording():
                    message.stats.injected_mispredictions = self._injected
                    return message
                case Failed():
                    return message
                case worker_messages.ToDevice():
                    self._awaiting_device |= message.awaited
                    self._server.post(message)
                case worker_messages.KernelLog() | worker_messages.BugTrace():
                    self._server.post(message)

    def _wait_readable(self, runner: EpochRunner) -> list[int]:
        """Returns the descriptors that can be read, or none if the runner has been silent for too long."""
        deadline = time.monotonic() + RUNNER_SILENCE_SECONDS
        while True:
            check_time(self._limits, runner.pid)
            self._server.heartbeat()
            # The clock is read first, so that a pause of this process is not taken for the runner's silence.
            overdue = not self._awaiting_device and time.monotonic() > deadline
            ready, _, _ = select.select([self._server.fd, runner.fd], [], [], _CHECK_SECONDS)
            if ready or overdue:
                return ready

    def _receive_from_device(self) -> tuple[bytes, Report | WriteBack]:
        """Waits for the device's next reply, logs it, and returns it both encoded and decoded."""
        while not select.select([self._server.fd], [], [], _CHECK_SECONDS)[0]:
            self._server.heartbeat()
        data = self._server.receive()
        reply = messages.decode_reply(data)
        if isinstance(reply, Report):
            self._awaiting_device = False
        # In `naive` mode, write-backs hold tensors too, which are too large to keep.
        if isinstance(reply, Report) or self._compiled.mode.metastate_only:
            self._log.add(reply)
        return data, reply

    def _diagnose_crash(self, injected_at: int | None) -> Failed | None:
        """Asks the device whether a wrong prediction made the runner crash or hang. Only the device knows.

        Returns the failure, or None if another runner should try.
        """
        if not self._awaiting_device:
            question = Batch(self._log.epoch, [Commit("kernel:crash", awaited=True)])
            self._server.post(worker_messages.ToDevice(messages.encode(question)))
        report = self._receive_report()
        if report.mispredicted:
            if report.position == injected_at:
                self._injected += 1
        elif self._careful or not self._compiled.mode.runs_ahead:
            return Failed("gpu", "the driver crashed or hung in the dry run")
        else:  # The runner may have died before it sent the wrong prediction.
            self._careful = True
        return None

    def _receive_report(self) -> Report:
        while True:
            _, reply = self._receive_from_device()
            if isinstance(reply, Report):
                return reply


def _receive_from_runner(runner: EpochRunner) -> worker_messages.WorkerMessage | None:
    """Returns the runner's next message, or None if it has died."""
    try:
        data = read_frame(runner.fd)
    except (EOFError, ConnectionError):
        return None
    return worker_messages.unpack(data) if data else None


def serve(server: ServerPipe, stack: Stack, limits: Limits, unchanged: bool = True) -> None:
    """Confines this process, makes one recording, and sends the outcome to the server.

    The server sends the device's id first, and then each message from the device. `unchanged` says that
    this process runs the code that the server attests; if it does not, the recording is refused.
    """
    limits = impose(limits)
    # These are made now, while there is time and memory to make them.
    out_of_time = time_failure(limits)
    out_of_memory = memory_failure(limits)
    server.post(worker_messages.Confined(confine_worker()))
    bug_trace = None
    try:
        device = server.receive().decode()
        if not unchanged:
            server.post(Failed("trust", "grt or Python was changed under the recorder; restart `grt serve`"))
            return
        hello = messages.decode_hello(server.receive())
        with server.heartbeats_while_computing():
            compiled = compile_request(device, hello, stack.drivers, limits.quota)
        outcome = Supervisor(server, compiled, stack, limits).record()
    except OutOfTime:
        outcome = out_of_time
    except MemoryError:
        outcome = out_of_memory
    except BadRequest as error:
        outcome = Failed("input", str(error))
    except ProtocolError as error:
        outcome = worker_messages.protocol_failure(error)
    except (EOFError, ConnectionError):
        raise
    except Exception as error:
        bug_trace = worker_messages.BugTrace(redacted_traceback(error))
        outcome = Failed("bug", repr(error))
    signal.signal(signal.SIGXCPU, signal.SIG_IGN)
    if bug_trace:
        server.post(bug_trace)
    server.post(outcome)
