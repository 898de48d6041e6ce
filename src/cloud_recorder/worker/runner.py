"""The runner: the process that runs the GPU stack for one epoch, which ends at the first misprediction.

A worker (`cloud_recorder.worker.supervisor`) forks it, so a restart need not compile the model again. It is
confined more tightly than its worker, and talks only to that.
"""

import gc
import os
import resource
import signal
import socket
from collections.abc import Iterable
from typing import NamedTuple, NoReturn

import msgspec

from cloud_recorder.drivers import Stack
from cloud_recorder.ipc import worker_messages
from cloud_recorder.ipc.fork_protocol import Limits
from cloud_recorder.ipc.pipes import WorkerPipe
from cloud_recorder.tracebacks import redacted_traceback
from cloud_recorder.worker.dry_run import DryRun, InjectedMisprediction
from cloud_recorder.worker.limits import OutOfTime, watch_memory
from cloud_recorder.worker.request import CompiledRequest
from drivershim.item_stream import ReportLog
from drivershim.memory_sync import StrayAccess
from drivershim.unrepeatable import UnrepeatableValue
from gpushim.messages import Failed, ProtocolError
from gpushim.recording_stats import CloudStats
from gpustack.kernel.machine import KernelPanic, ProbeError
from gpustack.runtime import IoctlFailed, JobFault, OutOfMemory, WrongGpu
from grt_trust.os.confinement import confine_fork
from grt_trust.os.confinement.linux import die_with_parent

# A runner can reach a limit in the middle of sending a message, so it reports that by its exit status.
_OUT_OF_MEMORY = 3
_OUT_OF_TIME = 4


class EpochTask(NamedTuple):
    """What one runner is to do."""

    compiled: CompiledRequest
    stack: Stack
    limits: Limits
    log: ReportLog  # the device's answers in earlier epochs
    inject_at: int | None  # the submission at which to make a prediction wrong on purpose
    careful: bool  # sends each prediction before the driver acts on it; see `DryRun`


class EpochRunner:
    """A worker's handle on a runner. The runner's messages come out of `fd`, and the device's go into it."""

    def __init__(self, task: EpochTask, withheld: Iterable[int]) -> None:
        """Forks the runner. `withheld` are the worker's file descriptors that the runner must not keep."""
        worker_end, runner_end = socket.socketpair()
        self.fd = worker_end.detach()
        runner_fd = runner_end.detach()
        self.pid = os.fork()
        if self.pid == 0:
            pipe = WorkerPipe(runner_fd, compress=task.compiled.mode.metastate_only)
            _become_runner(pipe, task, (self.fd, *withheld))
        os.close(runner_fd)
        self._stopped = False

    def stop(self) -> None:
        """Kills the runner. Raises MemoryError or OutOfTime if it had already ended at a limit."""
        if self._stopped:
            return
        self._stopped = True
        os.kill(self.pid, signal.SIGKILL)
        status = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
        os.close(self.fd)
        if status == _OUT_OF_MEMORY:
            raise MemoryError
        if status == _OUT_OF_TIME:
            raise OutOfTime


def _become_runner(pipe: WorkerPipe, task: EpochTask, withheld: Iterable[int]) -> NoReturn:
    try:
        for fd in withheld:
            os.close(fd)
        confine_fork()
        die_with_parent()
        gc.disable()  # a run keeps nearly all that it allocates
        _run_epoch(pipe, task)
    except MemoryError:
        os._exit(_OUT_OF_MEMORY)
    except OutOfTime:
        os._exit(_OUT_OF_TIME)
    finally:
        os._exit(0)


def _run_epoch(pipe: WorkerPipe, task: EpochTask) -> None:
    injection = None
    if task.inject_at is not None:
        injection = InjectedMisprediction(
            task.inject_at, lambda position: pipe.post(worker_messages.MispredictionInjected(position))
        )
    dry_run = DryRun(task.compiled, task.stack, pipe, task.log, pipe.heartbeat, task.careful)
    watch_memory(task.limits, lambda: os._exit(_OUT_OF_MEMORY))
    try:
        outcome = run_to_outcome(dry_run, injection)
    except MemoryError:
        raise
    except Exception as error:
        pipe.post(worker_messages.BugTrace(redacted_traceback(error)))
        outcome = Failed("bug", repr(error))
    pipe.post(worker_messages.KernelLog(dry_run.kernel_log))
    pipe.post(outcome)


def run_to_outcome(dry_run: DryRun, injection: InjectedMisprediction | None) -> worker_messages.Outcome:
    """Returns the recording, or a failure that the model, the GPU or the device has caused. A bug raises."""
    try:
        recording = dry_run.run(injection)
        body = msgspec.msgpack.encode(recording)
        peak_memory = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        return worker_messages.UnsignedRecording(
            body, dry_run.history.dump(), CloudStats(peak_memory), recording.version
        )
    except OutOfMemory as error:
        return Failed("input", dry_run.explain_lack_of_memory(error.needed))
    except UnrepeatableValue as error:
        return Failed("input", str(error))
    except (JobFault, KernelPanic, ProbeError, IoctlFailed, StrayAccess, WrongGpu) as error:
        return Failed("gpu", f"the dry run failed: {error}")
    except ProtocolError as error:
        return worker_messages.protocol_failure(error)
