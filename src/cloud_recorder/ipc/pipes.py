"""A worker's pipe to the daemon, and a runner's to its worker. Notes go out; the device's words come in."""

import contextlib
import os
import signal
import time
from collections.abc import Iterator

from cloud_recorder.ipc import worker_messages
from gpushim import messages
from gpushim.messages import Batch, Report, WriteBack
from grt_trust.os.framing import read_frame, write_frame

_WORKER_BEAT_SECONDS = 0.5
_RUNNER_BEAT_SECONDS = 0.1
_COMPUTING_SECONDS = 0.05


class DaemonPipe:
    """A worker's end."""

    def __init__(self, incoming: int, outgoing: int) -> None:
        self.fd = incoming
        self._outgoing = outgoing
        self.descriptors = (incoming, outgoing)
        self._last_word = time.monotonic()

    def receive(self) -> bytes:
        if (data := read_frame(self.fd)) is None:
            raise EOFError
        return data

    def beat(self) -> None:
        """The daemon takes a long silence for a hang."""
        if time.monotonic() - self._last_word > _WORKER_BEAT_SECONDS:
            self.tell(worker_messages.Heartbeat())

    @contextlib.contextmanager
    def beating_while_computing(self) -> Iterator[None]:
        """Nothing else may be told meanwhile."""
        signal.signal(signal.SIGVTALRM, lambda *_: self.beat())
        signal.setitimer(signal.ITIMER_VIRTUAL, _COMPUTING_SECONDS, _COMPUTING_SECONDS)
        try:
            yield
        finally:
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)

    def tell(self, note: worker_messages.WorkerMessage) -> None:
        self._last_word = time.monotonic()
        try:
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGXCPU])  # half a note would garble the next
            write_frame(self._outgoing, worker_messages.pack(note))
        finally:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGXCPU])


class WorkerPipe:
    """A runner's end, which is also its shim's `Wire`."""

    def __init__(self, fd: int, compress: bool) -> None:
        self._fd = fd
        self._compress = compress
        self._last_beat = time.monotonic()

    def tell(self, note: worker_messages.WorkerMessage) -> None:
        write_frame(self._fd, worker_messages.pack(note))

    def beat(self) -> None:
        if (now := time.monotonic()) - self._last_beat > _RUNNER_BEAT_SECONDS:
            self._last_beat = now
            self.tell(worker_messages.Heartbeat())

    def send(self, batch: Batch) -> None:
        self.tell(
            worker_messages.Relay(messages.encode(batch, self._compress), awaited=batch.awaited is not None)
        )

    def receive(self) -> Report | WriteBack:
        if (data := read_frame(self._fd)) is None:
            os._exit(0)
        return messages.decode_reply(data)
