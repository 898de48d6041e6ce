"""What one recording may cost the cloud.

Time is CPU time, of the worker and all its runners together, so a slow link uses none. Memory is limited
in the worker and in its runner, each. Of the large sparse copy of GPU memory, only touched pages count.
"""

import contextlib
import os
import resource
import signal
import time
from collections.abc import Callable
from typing import NamedTuple, NoReturn

from cloud_recorder.ipc import worker_messages
from cloud_recorder.server.settings import RecorderSettings
from cloud_recorder.worker.request import Quota
from grt_trust.os.memory_files import memory_file

_GRACE_SECONDS = 10  # for a process past its time to say so, before the kernel kills it
_WATCH_SECONDS = 0.05
_LOW_DESCRIPTORS = range(64)
_BLOCK_SIZE = 512


class OutOfTime(BaseException):
    """It can be raised anywhere, so it must pass the handlers of ordinary errors."""


class Limits(NamedTuple):
    cpu_seconds: int
    memory: int
    quota: Quota

    @classmethod
    def of(cls, settings: RecorderSettings) -> "Limits":
        quota = Quota(settings.skeleton_kib << 10, settings.nodes, settings.gpu_memory_mib << 20)
        return cls(settings.cpu_seconds, settings.memory_mib << 20, quota)

    def impose(self) -> "Limits":
        """On this process and its forks. Returns the limits in force, since inherited ones may be lower."""
        memory = _lower(resource.RLIMIT_DATA, self.memory, margin=0)
        signal.signal(signal.SIGXCPU, _raise_out_of_time)
        return Limits(_lower(resource.RLIMIT_CPU, self.cpu_seconds, _GRACE_SECONDS), memory, self.quota)

    def check_time(self, runner_pid: int) -> None:
        """The kernel's own limit starts afresh in each fork."""
        ended = resource.getrusage(resource.RUSAGE_CHILDREN)
        running = time.clock_gettime(~runner_pid << 3 | 2)  # Linux's id for the CPU clock of a process
        if time.process_time() + ended.ru_utime + ended.ru_stime + running > self.cpu_seconds:
            raise OutOfTime

    def watch_memory(self, on_excess: Callable[[], object]) -> None:
        """Counts the touched pages, of the process and of the files in memory that it has open now."""
        files = _files_in_memory()

        def check(*_: object) -> None:
            used = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
            with contextlib.suppress(OSError):  # they are closed at the end of the run
                used += _BLOCK_SIZE * sum(os.fstat(fd).st_blocks for fd in files)
            if used > self.memory:
                on_excess()

        signal.signal(signal.SIGPROF, check)
        signal.setitimer(signal.ITIMER_PROF, _WATCH_SECONDS, _WATCH_SECONDS)

    def out_of_time(self) -> worker_messages.WorkerFailure:
        return _refusal(f"{self.cpu_seconds} s of CPU time")

    def out_of_memory(self) -> worker_messages.WorkerFailure:
        return _refusal(f"{self.memory >> 20} MiB of memory")


def _refusal(limit: str) -> worker_messages.WorkerFailure:
    way_out = "record a smaller model, or use --mode pipelined"
    return worker_messages.failure(
        "input", f"the recording needs more than the recorder's limit of {limit}; {way_out}"
    )


def _lower(kind: int, wanted: int, margin: int) -> int:
    soft, hard = (wanted + margin if each < 0 else each for each in resource.getrlimit(kind))
    soft = min(soft, wanted)
    resource.setrlimit(kind, (soft, min(hard, soft + margin)))
    return soft


def _raise_out_of_time(*_: object) -> NoReturn:
    signal.signal(signal.SIGXCPU, signal.SIG_IGN)  # it would come again every second
    raise OutOfTime


def _files_in_memory() -> list[int]:
    """One descriptor for each, though a mapping holds a second. Files on a disk, such as a log, are free."""
    with os.fdopen(memory_file("sample"), "rb") as sample:
        memory_device = os.fstat(sample.fileno()).st_dev
    by_inode: dict[int, int] = {}
    for fd in _LOW_DESCRIPTORS:
        with contextlib.suppress(OSError):
            if (status := os.fstat(fd)).st_dev == memory_device:
                by_inode[status.st_ino] = fd
    return list(by_inode.values())
