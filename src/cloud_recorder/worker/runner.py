"""The process that runs the stack for one epoch. It is forked, so a restart keeps the compiled program."""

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
from cloud_recorder.ipc.pipes import WorkerPipe
from cloud_recorder.worker.dry_run import DryRun, InjectedMisprediction
from cloud_recorder.worker.limits import Limits, OutOfTime
from cloud_recorder.worker.request import CompiledRequest
from drivershim.item_stream import Log
from drivershim.memory_sync import StrayAccess
from gpushim.messages import ProtocolError
from gpushim.recording_stats import CloudStats
from gpustack.kernel.machine import KernelPanic, ProbeError
from gpustack.runtime import JobFault, OutOfMemory, WrongGpu
from grt_trust.os.confinement import confine_fork
from grt_trust.os.confinement.linux import die_with_parent

# A limit can strike in the middle of a note, so a runner tells of it by its exit status.
_OUT_OF_MEMORY, _OUT_OF_TIME = 3, 4


class EpochTask(NamedTuple):
    order: CompiledRequest
    stack: Stack
    limits: Limits
    log: Log
    inject_at: int | None
    careful: bool


class EpochRunner:
    """The worker's handle on it. Notes come out of `fd`, and the device's messages go in."""

    def __init__(self, task: EpochTask, withheld: Iterable[int]) -> None:
        ours, theirs = (each.detach() for each in socket.socketpair())
        self.pid = os.fork()
        if not self.pid:
            _run(WorkerPipe(theirs, task.order.mode.metastate_only), task, (ours, *withheld))
        os.close(theirs)
        self.fd = ours
        self._stopped = False

    def stop(self) -> None:
        """Raises MemoryError or OutOfTime if it has ended at a limit."""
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


def _run(pipe: WorkerPipe, task: EpochTask, withheld: Iterable[int]) -> NoReturn:
    order, stack, limits, log, inject_at, careful = task
    try:
        for fd in withheld:
            os.close(fd)
        confine_fork()
        die_with_parent()
        gc.disable()  # nearly all that a run allocates, it keeps
        spoiler = None
        if inject_at is not None:
            spoiler = InjectedMisprediction(
                inject_at, lambda position: pipe.tell(worker_messages.MispredictionInjected(position))
            )
        dry_run = DryRun(order, stack, pipe, log, pipe.beat, careful)
        limits.watch_memory(lambda: os._exit(_OUT_OF_MEMORY))
        outcome = outcome_of(dry_run, spoiler)
        pipe.tell(worker_messages.KernelLog(dry_run.kernel_log))
        pipe.tell(outcome)
    except MemoryError:
        os._exit(_OUT_OF_MEMORY)
    except OutOfTime:
        os._exit(_OUT_OF_TIME)
    finally:
        os._exit(0)


def outcome_of(dry_run: DryRun, spoiler: InjectedMisprediction | None) -> worker_messages.WorkerMessage:
    try:
        body = msgspec.msgpack.encode(dry_run.run(spoiler))
        peak_memory = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        return worker_messages.UnsignedRecording(body, dry_run.history.dump(), CloudStats(peak_memory))
    except OutOfMemory as error:
        return worker_messages.failure("input", dry_run.explain_lack_of_memory(error.needed))
    except (JobFault, KernelPanic, ProbeError, StrayAccess, WrongGpu) as error:
        return worker_messages.failure("gpu", f"the dry run failed: {error}")
    except ProtocolError as error:
        return worker_messages.violation(error)
    except MemoryError:
        raise
    except Exception as error:
        return worker_messages.bug(error)
