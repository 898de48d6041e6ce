"""The process that serves one device. It is confined, holds no key, and talks only to the daemon.

It keeps the log of the device's answers. After a misprediction it kills the runner and forks another,
which catches up against the log with no network. That also survives a driver which crashes or hangs on
a wrong value.
"""

import contextlib
import select
import signal
import time

from cloud_recorder.drivers import Stack
from cloud_recorder.ipc import worker_messages
from cloud_recorder.ipc.pipes import DaemonPipe
from cloud_recorder.worker.limits import Limits, OutOfTime
from cloud_recorder.worker.request import BadRequest, CompiledRequest, accept
from cloud_recorder.worker.runner import EpochRunner, EpochTask
from drivershim.item_stream import Log
from gpushim import messages
from gpushim.messages import Batch, Commit, ProtocolError, RecordingPlan, Report, WriteBack
from grt_trust.os.confinement import confine_worker
from grt_trust.os.framing import read_frame, write_frame

MAX_RESTARTS = 5000
RUNNER_SILENCE_SECONDS = 30.0

_CHECK_SECONDS = 0.25


class Supervisor:
    def __init__(self, daemon: DaemonPipe, order: CompiledRequest, stack: Stack, limits: Limits) -> None:
        self._daemon = daemon
        self._order = order
        self._stack = stack
        self._limits = limits
        self._log = Log()
        self._injected = 0
        self._awaiting = False
        self._careful = False

    def record(self) -> worker_messages.WorkerMessage:
        plan = RecordingPlan(len(self._order.chains.setup) + len(self._order.chains.inference))
        self._daemon.tell(worker_messages.Relay(messages.encode(plan)))
        for _ in range(MAX_RESTARTS):
            task = EpochTask(
                self._order, self._stack, self._limits, self._log, self._next_injection(), self._careful
            )
            runner = EpochRunner(task, withheld=self._daemon.descriptors)
            try:
                if outcome := self._follow(runner):
                    return outcome
            finally:
                runner.stop()
        return worker_messages.failure("gpu", f"the GPU's answers forced more than {MAX_RESTARTS} restarts")

    def _next_injection(self) -> int | None:
        wanted = self._order.hello.request.injected_mispredictions
        if self._injected >= wanted:
            return None
        return (self._injected + 1) * len(self._order.chains.inference) // (wanted + 1)

    def _follow(self, runner: EpochRunner) -> worker_messages.WorkerMessage | None:
        """Relays for one runner. None calls for a restart."""
        spoilt_at = None
        while True:
            ready = self._wait(runner)
            if self._daemon.fd in ready:
                data, message = self._hear_device()
                if isinstance(message, Report) and message.mispredicted:
                    self._injected += message.position == spoilt_at
                    return None
                with contextlib.suppress(ConnectionError):  # if it has died, the next read says so
                    write_frame(runner.fd, data)
                continue
            match note := _hear_runner(runner) if ready else None:
                case None:
                    runner.stop()
                    return self._after_crash(spoilt_at)
                case worker_messages.MispredictionInjected():
                    spoilt_at = note.position
                case worker_messages.UnsignedRecording():
                    note.stats.injected_mispredictions = self._injected
                    return note
                case worker_messages.WorkerFailure():
                    return note
                case worker_messages.Relay():
                    self._awaiting |= note.awaited
                    self._daemon.tell(note)
                case worker_messages.KernelLog():
                    self._daemon.tell(note)

    def _wait(self, runner: EpochRunner) -> list[int]:
        """The descriptors that can be read, or none if the runner has been silent for too long."""
        deadline = time.monotonic() + RUNNER_SILENCE_SECONDS
        while True:
            self._limits.check_time(runner.pid)
            self._daemon.beat()
            ready, _, _ = select.select([self._daemon.fd, runner.fd], [], [], _CHECK_SECONDS)
            if ready or (not self._awaiting and time.monotonic() > deadline):
                return ready

    def _hear_device(self) -> tuple[bytes, Report | WriteBack]:
        while not select.select([self._daemon.fd], [], [], _CHECK_SECONDS)[0]:
            self._daemon.beat()
        data = self._daemon.receive()
        message = messages.decode_reply(data)
        if isinstance(message, Report):
            self._awaiting = False
        if isinstance(message, Report) or self._order.mode.metastate_only:  # program data is too much
            self._log.add(message)
        return data, message

    def _after_crash(self, spoilt_at: int | None) -> worker_messages.WorkerMessage | None:
        """Only the device can say whether a wrong prediction was to blame."""
        if not self._awaiting:
            question = Batch(self._log.epoch, [Commit("kernel:crash", awaited=True)])
            self._daemon.tell(worker_messages.Relay(messages.encode(question)))
        while not isinstance(report := self._hear_device()[1], Report):
            pass
        if report.mispredicted:
            self._injected += report.position == spoilt_at
        elif self._careful or not self._order.mode.runs_ahead:
            return worker_messages.failure("gpu", "the driver crashed or hung in the dry run")
        else:
            self._careful = True
        return None


def _hear_runner(runner: EpochRunner) -> worker_messages.WorkerMessage | None:
    try:
        data = read_frame(runner.fd)
    except (EOFError, ConnectionError):
        return None
    return worker_messages.unpack(data) if data else None


def serve(daemon: DaemonPipe, stack: Stack, limits: Limits, unchanged: bool = True) -> None:
    """The daemon sends the device's id, and then whatever the device says.

    `unchanged` says that this is the code that the daemon attests.
    """
    limits = limits.impose()
    out_of_time, out_of_memory = limits.out_of_time(), limits.out_of_memory()
    daemon.tell(worker_messages.Confined(confine_worker()))
    try:
        device = daemon.receive().decode()
        if not unchanged:
            daemon.tell(
                worker_messages.failure("trust", "grt was changed under the recorder; restart `grt serve`")
            )
            return
        hello = messages.decode_hello(daemon.receive())
        with daemon.beating_while_computing():
            order = accept(device, hello, limits.quota, stack.drivers)
        outcome = Supervisor(daemon, order, stack, limits).record()
    except OutOfTime:
        outcome = out_of_time
    except MemoryError:
        outcome = out_of_memory
    except BadRequest as error:
        outcome = worker_messages.failure("input", str(error))
    except ProtocolError as error:
        outcome = worker_messages.violation(error)
    except (EOFError, ConnectionError):
        raise
    except Exception as error:
        outcome = worker_messages.bug(error)
    signal.signal(signal.SIGXCPU, signal.SIG_IGN)
    daemon.tell(outcome)
