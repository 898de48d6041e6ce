"""Enforces, inside a worker, the limits on the CPU time and memory that one recording may use.

A worker serves one device, and forks a runner for each run of the GPU stack. The time limit is on the CPU
time of the worker and all its runners together, so a slow link uses none of it. The memory limit applies to
the worker and to its runner separately. Of the runner's large, sparse copy of GPU memory, only the pages
that it has touched count.
"""

import contextlib
import os
import resource
import signal
import time
from collections.abc import Callable
from typing import NoReturn

from cloud_recorder.ipc.fork_protocol import Limits
from gpushim.messages import Failed
from grt_trust.os.memory_files import memory_file

_GRACE_SECONDS = 10  # lets a process that is out of time report that, before the kernel kills it
_WATCH_SECONDS = 0.05
_LOW_DESCRIPTORS = range(64)
_BLOCK_SIZE = 512
_CPUCLOCK_SCHED = 2


class OutOfTime(BaseException):
    """The CPU time is used up. A signal raises this anywhere, so `except Exception` must not catch it."""


def impose(limits: Limits) -> Limits:
    """Limits this process and its forks. Returns the limits in force, since inherited ones may be lower."""
    memory = _lower_rlimit(resource.RLIMIT_DATA, limits.memory, margin=0)
    signal.signal(signal.SIGXCPU, _raise_out_of_time)
    cpu_seconds = _lower_rlimit(resource.RLIMIT_CPU, limits.cpu_seconds, margin=_GRACE_SECONDS)
    return Limits(cpu_seconds, memory, limits.quota)


def check_time(limits: Limits, runner_pid: int) -> None:
    """Adds up the CPU time of this worker and all its runners, and raises OutOfTime if it is over the limit.

    The kernel's own limit is not enough, because it starts afresh in each fork.
    """
    ended = resource.getrusage(resource.RUSAGE_CHILDREN)
    used = time.process_time() + ended.ru_utime + ended.ru_stime + cpu_time_of(runner_pid)
    if used > limits.cpu_seconds:
        raise OutOfTime


def cpu_time_of(pid: int) -> float:
    """Returns the CPU seconds that a process has used so far."""
    clock_id = (~pid << 3) | _CPUCLOCK_SCHED  # how Linux numbers the CPU clock of a process
    return time.clock_gettime(clock_id)


def watch_memory(limits: Limits, on_excess: Callable[[], object]) -> None:
    """Starts a timer that calls `on_excess` once this process uses more memory than its limit.

    The timer counts the touched pages of the process, and of the in-memory files that it has open now.
    """
    files = _open_memory_files()

    def check(*_: object) -> None:
        used = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        with contextlib.suppress(OSError):  # the files are closed at the end of the run
            used += _BLOCK_SIZE * sum(os.fstat(fd).st_blocks for fd in files)
        if used > limits.memory:
            on_excess()

    signal.signal(signal.SIGPROF, check)
    signal.setitimer(signal.ITIMER_PROF, _WATCH_SECONDS, _WATCH_SECONDS)


def time_failure(limits: Limits) -> Failed:
    """Returns the failure to report when the CPU time is used up."""
    return _over_limit(f"{limits.cpu_seconds} s of CPU time")


def memory_failure(limits: Limits) -> Failed:
    """Returns the failure to report when the memory is used up."""
    return _over_limit(f"{limits.memory >> 20} MiB of memory")


def _over_limit(limit: str) -> Failed:
    advice = "record a smaller model, or use --mode pipelined"
    return Failed("input", f"the recording needs more than the recorder's limit of {limit}; {advice}")


def _lower_rlimit(kind: int, wanted: int, margin: int) -> int:
    """Lowers a soft limit to `wanted` and the hard one to `margin` above it. Returns the soft limit."""
    soft, hard = resource.getrlimit(kind)
    soft = wanted if soft < 0 else min(soft, wanted)  # a negative limit means that there is none
    hard = soft + margin if hard < 0 else min(hard, soft + margin)
    resource.setrlimit(kind, (soft, hard))
    return soft


def _raise_out_of_time(*_: object) -> NoReturn:
    signal.signal(signal.SIGXCPU, signal.SIG_IGN)  # it would come again every second
    raise OutOfTime


def _open_memory_files() -> list[int]:
    """Returns one descriptor for each open in-memory file, though a mapped file is open twice.

    Files on a disk, such as a log, take no memory and are left out.
    """
    with os.fdopen(memory_file("sample"), "rb") as sample:
        memory_device = os.fstat(sample.fileno()).st_dev
    by_inode: dict[int, int] = {}
    for fd in _LOW_DESCRIPTORS:
        with contextlib.suppress(OSError):
            status = os.fstat(fd)
            if status.st_dev == memory_device:
                by_inode[status.st_ino] = fd
    return list(by_inode.values())
