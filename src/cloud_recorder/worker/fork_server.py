"""The process that has the GPU stack's code loaded, and forks a worker from it on request.

That costs milliseconds, where starting Python costs a third of a second. It holds no key and never hears
from a device. Its stdin is a socket: a process id asks it to end that worker, and 0 with two descriptors to
start one. When the socket closes, all its workers end.
"""

import contextlib
import os
import signal
import socket
import struct
from typing import NoReturn

import msgspec

from cloud_recorder.drivers import Stack
from cloud_recorder.ipc.pipes import DaemonPipe
from cloud_recorder.worker import supervisor
from cloud_recorder.worker.limits import Limits
from grt_trust.os.confinement.linux import die_with_parent, prctl
from grt_trust.os.framing import read_frame

PID = struct.Struct("<q")
USAGE = struct.Struct("<dq")  # CPU seconds, and the peak of memory in bytes

_SET_CHILD_SUBREAPER = 36


def _become_worker(descriptors: list[int], stack: Stack, limits: Limits, unchanged: bool) -> NoReturn:
    try:
        die_with_parent()
        os.dup2(null := os.open(os.devnull, os.O_RDONLY), 0)
        os.close(null)
        with contextlib.suppress(EOFError, ConnectionError):
            supervisor.serve(DaemonPipe(*descriptors), stack, limits, unchanged)
    finally:
        os._exit(0)


def _end(pid: int) -> bytes:
    """Only here is a worker reaped, so its id cannot have passed to another process."""
    with contextlib.suppress(ProcessLookupError):
        os.killpg(pid, signal.SIGKILL)
    seconds, peak = 0.0, 0
    with contextlib.suppress(ChildProcessError):
        while True:
            usage = os.wait4(-pid, 0)[2]
            seconds, peak = seconds + usage.ru_utime + usage.ru_stime, max(peak, 1024 * usage.ru_maxrss)
    return USAGE.pack(seconds, peak)


def main() -> None:
    if (settings := read_frame(0)) is None:
        return
    stack, limits = msgspec.msgpack.decode(settings, type=tuple[Stack, Limits])
    unchanged = stack.is_installed()
    prctl(_SET_CHILD_SUBREAPER, 1)  # in a container, nobody else would reap a killed worker's runner
    daemon = socket.socket(fileno=0)
    workers: set[int] = set()
    with contextlib.suppress(ConnectionError):
        while (request := socket.recv_fds(daemon, PID.size, 2))[0]:
            (pid,), descriptors = PID.unpack(request[0]), request[1]
            if pid:
                workers.remove(pid)
                daemon.sendall(_end(pid))
                continue
            if not (pid := os.fork()):
                _become_worker(descriptors, stack, limits, unchanged)
            os.setpgid(pid, pid)  # before it is given a device, and so before it forks
            workers.add(pid)
            for fd in descriptors:
                os.close(fd)
            daemon.sendall(PID.pack(pid))
    for pid in workers:
        _end(pid)


if __name__ == "__main__":
    main()
    os._exit(0)
