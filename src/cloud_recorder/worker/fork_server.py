"""The fork server: a process that has loaded the GPU stack's code, and forks a worker for each recording.

A fork takes milliseconds, where starting Python takes a third of a second. This process holds no key and
never receives anything from a device. Its stdin is a socket to the recorder's server, whose requests
`cloud_recorder.ipc.fork_protocol` describes. When that socket closes, it ends all its workers and exits.
"""

import contextlib
import os
import signal
import socket
from typing import NoReturn

import msgspec

from cloud_recorder.drivers import Stack
from cloud_recorder.ipc.fork_protocol import PID, START_WORKER, USAGE, Limits
from cloud_recorder.ipc.pipes import ServerPipe
from cloud_recorder.worker import supervisor
from grt_trust.os.confinement.linux import die_with_parent, prctl
from grt_trust.os.framing import read_frame

_SET_CHILD_SUBREAPER = 36


def _start_worker(descriptors: list[int], stack: Stack, limits: Limits, unchanged: bool) -> int:
    """Forks a worker that talks to the server through `descriptors`, and returns its process id."""
    pid = os.fork()
    if pid == 0:
        _become_worker(descriptors, stack, limits, unchanged)
    os.setpgid(pid, pid)  # This is before it is given a device, so the group will hold its runners too.
    for fd in descriptors:
        os.close(fd)
    return pid


def _become_worker(descriptors: list[int], stack: Stack, limits: Limits, unchanged: bool) -> NoReturn:
    try:
        die_with_parent()
        null = os.open(os.devnull, os.O_RDONLY)
        os.dup2(null, 0)  # a worker must not keep the fork server's socket
        os.close(null)
        with contextlib.suppress(EOFError, ConnectionError):
            supervisor.serve(ServerPipe(*descriptors), stack, limits, unchanged)
    finally:
        os._exit(0)


def _end_worker(pid: int) -> bytes:
    """Kills a worker and its runner, and returns their packed `USAGE`.

    A worker is reaped only here, so its id cannot have passed to another process.
    """
    with contextlib.suppress(ProcessLookupError):
        os.killpg(pid, signal.SIGKILL)
    cpu_seconds = 0.0
    peak_memory = 0
    with contextlib.suppress(ChildProcessError):
        while True:
            _, _, usage = os.wait4(-pid, 0)
            cpu_seconds += usage.ru_utime + usage.ru_stime
            peak_memory = max(peak_memory, 1024 * usage.ru_maxrss)
    return USAGE.pack(cpu_seconds, peak_memory)


def main() -> None:
    """Answers the server's requests until its socket closes."""
    if (settings := read_frame(0)) is None:
        return
    stack, limits = msgspec.msgpack.decode(settings, type=tuple[Stack, Limits])
    unchanged = stack.is_installed()
    prctl(_SET_CHILD_SUBREAPER, 1)  # in a container, nothing else would reap a killed worker's runner
    server = socket.socket(fileno=0)
    workers: set[int] = set()
    with contextlib.suppress(ConnectionError):
        while True:
            request, descriptors, _, _ = socket.recv_fds(server, PID.size, maxfds=2)
            if not request:
                break
            (pid,) = PID.unpack(request)
            if pid == START_WORKER:
                pid = _start_worker(descriptors, stack, limits, unchanged)
                workers.add(pid)
                server.sendall(PID.pack(pid))
            else:
                workers.remove(pid)
                server.sendall(_end_worker(pid))
    for pid in workers:
        _end_worker(pid)


if __name__ == "__main__":
    main()
    os._exit(0)
