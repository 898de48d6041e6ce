"""A worker's pipe to the recorder's server, and a runner's pipe to its worker.

Both block. They send `worker_messages`, and receive what the device has sent. The process at the other end
takes a long silence for a hang, so both also send heartbeats.
"""

import contextlib
import os
import signal
import time
from collections.abc import Iterator

from cloud_recorder.ipc import worker_messages
from cloud_recorder.ipc.worker_messages import Heartbeat, ToDevice, WorkerMessage
from gpushim import messages
from gpushim.messages import Batch, Report, WriteBack
from grt_trust.os.framing import read_frame, write_frame

_WORKER_HEARTBEAT_SECONDS = 0.5
_RUNNER_HEARTBEAT_SECONDS = 0.1
_CPU_TIMER_SECONDS = 0.05


class ServerPipe:
    """A worker's end of its pipe to the server."""

    def __init__(self, incoming: int, outgoing: int) -> None:
        self.fd = incoming
        self._outgoing = outgoing
        self.descriptors = (incoming, outgoing)
        self._last_sent = time.monotonic()

    def receive(self) -> bytes:
        """Waits for the server's next frame. Raises EOFError if the server has closed the pipe."""
        if (data := read_frame(self.fd)) is None:
            raise EOFError
        return data

    def post(self, message: WorkerMessage) -> None:
        """Sends a message to the server."""
        self._last_sent = time.monotonic()
        try:
            # SIGXCPU raises an exception, and half a message would corrupt the next one.
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGXCPU])
            write_frame(self._outgoing, worker_messages.pack(message))
        finally:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGXCPU])

    def heartbeat(self) -> None:
        """Sends a heartbeat, unless something was sent recently."""
        if time.monotonic() - self._last_sent > _WORKER_HEARTBEAT_SECONDS:
            self.post(Heartbeat())

    @contextlib.contextmanager
    def heartbeats_while_computing(self) -> Iterator[None]:
        """Sends heartbeats from a timer while the block uses the CPU. The block itself must not `post`."""
        signal.signal(signal.SIGVTALRM, lambda *_: self.heartbeat())
        signal.setitimer(signal.ITIMER_VIRTUAL, _CPU_TIMER_SECONDS, _CPU_TIMER_SECONDS)
        try:
            yield
        finally:
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)


class WorkerPipe:
    """A runner's end of its pipe to its worker. It serves as the driver shim's `BatchTransport`."""

    def __init__(self, fd: int, compress: bool) -> None:
        self._fd = fd
        self._compress = compress
        self._last_heartbeat = time.monotonic()

    def post(self, message: WorkerMessage) -> None:
        """Sends a message to the worker."""
        write_frame(self._fd, worker_messages.pack(message))

    def heartbeat(self) -> None:
        """Sends a heartbeat, unless one was sent recently."""
        now = time.monotonic()
        if now - self._last_heartbeat > _RUNNER_HEARTBEAT_SECONDS:
            self._last_heartbeat = now
            self.post(Heartbeat())

    def send(self, batch: Batch) -> None:
        """Sends a batch on its way to the device."""
        self.post(ToDevice(messages.encode(batch, self._compress), awaited=batch.awaited is not None))

    def receive(self) -> Report | WriteBack:
        """Waits for the device's next reply. Ends this process if the worker has gone."""
        if (data := read_frame(self._fd)) is None:
            os._exit(0)
        return messages.decode_reply(data)
