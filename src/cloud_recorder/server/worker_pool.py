"""The daemon's side of its workers. Each serves one device and is then discarded."""

import asyncio
import contextlib
import logging
import os
import socket
import subprocess
import sys
from collections import deque
from collections.abc import AsyncIterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from cloud_recorder.drivers import Stack
from cloud_recorder.ipc import worker_messages
from cloud_recorder.server.logs import log
from cloud_recorder.server.metrics import Metrics
from cloud_recorder.server.settings import RecorderSettings
from cloud_recorder.worker.fork_server import PID, USAGE
from cloud_recorder.worker.limits import Limits
from grt_trust.os.confinement.shortfall import shortfall
from grt_trust.os.framing import FrameReader, frame
from grt_trust.os.memory_files import FileSeal, memory_file, seal

_READ_SIZE = 1 << 20
_START_SECONDS = 30.0  # at least; Python may be starting on a crowded machine

# All that a worker sees of our environment, which may hold secrets: how to start Python as we were
# started, and where the home is, so that it can check that it is locked out.
_INHERITED = (
    *("PYTHONPATH", "PYTHONHOME", "PYTHONPLATLIBDIR", "PYTHONUSERBASE", "PYTHONNOUSERSITE"),
    *("PYTHONPYCACHEPREFIX", "PYTHONDONTWRITEBYTECODE", "PYTHONUTF8", "LD_LIBRARY_PATH"),
    *("LANG", "LC_ALL", "LC_CTYPE", "HOME", "GRT_HOME", "XDG_DATA_HOME"),
)


class WorkerLost(Exception):
    """It has died or hung, or could not be started."""


class _Forker:
    """Its methods block, and raise OSError once it is gone."""

    def __init__(self, stack: Stack, library_fds: Mapping[str, int], limits: Limits, patience: float) -> None:
        self._socket, theirs = socket.socketpair()
        with theirs:  # in its own session, since a Ctrl-C is for the daemon
            self._process = subprocess.Popen(
                (sys.executable, "-P", "-m", "cloud_recorder.worker.fork_server"),
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                start_new_session=True,
                pass_fds=list(library_fds.values()),
                env={name: os.environ[name] for name in _INHERITED if name in os.environ},
            )
        self._socket.settimeout(patience)
        self._unsent = frame(worker_messages.pack((stack.loading_from(library_fds), limits)))

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def ask(self, pid: int, descriptors: Sequence[int], answer_size: int) -> bytes:
        try:
            self._socket.sendall(self._unsent)
            self._unsent = b""
            socket.send_fds(self._socket, [PID.pack(pid)], descriptors)
            if len(answer := self._socket.recv(answer_size)) < answer_size:
                raise ConnectionResetError
            return answer
        except OSError:
            self._process.kill()
            self.close()
            raise

    def close(self) -> None:
        self._socket.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(1)
        self._process.kill()
        self._process.wait()


class Worker:
    def __init__(
        self, notes_from: asyncio.StreamReader, ends: Sequence[asyncio.StreamWriter], patience: float
    ) -> None:
        self.origin: tuple[_Forker, int] | None = None  # with its process id
        self._reader = notes_from
        self._ends = ends
        self._frames = FrameReader()
        self._patience = patience
        self._unread: list[worker_messages.WorkerMessage] = []

    @property
    def alive(self) -> bool:
        return not self._reader.at_eof()

    async def confinement(self) -> tuple[str, ...]:
        first, *self._unread = await self.hear()
        if not isinstance(first, worker_messages.Confined):
            raise WorkerLost("did not start")
        return first.mechanisms

    async def send(self, message: bytes) -> None:
        with contextlib.suppress(ConnectionError):  # its death shows as the end of its notes
            self._ends[0].write(frame(message))
            await self._ends[0].drain()

    async def hear(self) -> list[worker_messages.WorkerMessage]:
        heard, self._unread = self._unread, []
        try:
            while not heard:
                async with asyncio.timeout(self._patience):
                    if not (data := await self._reader.read(_READ_SIZE)):
                        raise WorkerLost("died")
                heard = [worker_messages.unpack(each) for each in self._frames.feed(data)]
        except TimeoutError:
            raise WorkerLost("hung") from None
        except (ConnectionError, ValueError):
            raise WorkerLost("died") from None
        return heard

    def hang_up(self) -> None:
        for end in self._ends:
            end.transport.abort()


class WorkerPool:
    """Keeps a few ready, so that a device waits for none to start."""

    def __init__(self, stack: Stack, settings: RecorderSettings, metrics: Metrics) -> None:
        self.mechanisms: tuple[str, ...] | None = None  # that confine the latest worker
        self._stack = stack
        self._settings = settings
        self._metrics = metrics
        self._library_fds = {name: _sealed_copy(Path(each.library)) for name, each in stack.drivers.items()}
        self._forker: _Forker | None = None
        self._thread = ThreadPoolExecutor(1, "grt-forker")  # all talk with the forker, in turn
        self._warm: deque[asyncio.Task[Worker | None]] = deque()
        self._closed = False

    def warm_up(self) -> None:
        while len(self._warm) < self._settings.warm_workers and not self._closed:
            self._warm.append(asyncio.create_task(self._start()))

    async def try_one(self) -> None:
        """Raises WorkerLost if none can start. The one that has is kept."""
        worker = await self._take()
        self._warm.append(asyncio.create_task(asyncio.sleep(0, worker)))

    @contextlib.asynccontextmanager
    async def one(self) -> AsyncIterator[Worker]:
        worker = await self._take()
        try:
            yield worker
        finally:
            self._discard(worker, used=True)
            self.warm_up()  # only now, so that it does not compete with the recording

    async def close(self) -> None:
        self._closed = True
        while self._warm:
            if worker := await self._warm.pop():
                worker.hang_up()
        await asyncio.wrap_future(self._thread.submit(self._close_forker))
        self._thread.shutdown()
        for fd in self._library_fds.values():
            os.close(fd)

    async def _take(self) -> Worker:
        while True:
            fresh = not self._warm
            starting = asyncio.create_task(self._start()) if fresh else self._warm.popleft()
            try:
                worker = await asyncio.shield(starting)
            except asyncio.CancelledError:
                self._warm.appendleft(starting)
                raise
            if worker and worker.alive:
                return worker
            if worker:
                self._discard(worker)
            if fresh:
                raise WorkerLost("did not start")

    async def _start(self) -> Worker | None:
        worker = None
        try:
            with contextlib.ExitStack() as sockets:
                # A pair for each way, since asyncio stops reading a socket on which a write has failed.
                (down, its_down), (up, its_up) = (
                    map(sockets.enter_context, socket.socketpair()) for _ in "12"
                )
                (_, to_it), (reader, from_it) = [
                    await asyncio.open_unix_connection(sock=end.dup(), limit=_READ_SIZE) for end in (down, up)
                ]
                worker = Worker(reader, (to_it, from_it), self._settings.worker_seconds)
                forking = self._thread.submit(self._fork, (its_down.fileno(), its_up.fileno()))
                worker.origin = await asyncio.wrap_future(forking)
            self._note(await worker.confinement())
            return worker
        except (OSError, WorkerLost) as error:
            log("a worker did not start", logging.ERROR, cause=str(error) or type(error).__name__)
            if worker:
                self._discard(worker)
            return None

    def _fork(self, descriptors: Sequence[int]) -> tuple[_Forker, int]:
        if not (self._forker and self._forker.alive):
            self._close_forker()
            patience = max(self._settings.worker_seconds, _START_SECONDS)
            self._forker = _Forker(self._stack, self._library_fds, Limits.of(self._settings), patience)
        return self._forker, PID.unpack(self._forker.ask(0, descriptors, PID.size))[0]

    def _close_forker(self) -> None:
        if self._forker:
            self._forker.close()

    def _discard(self, worker: Worker, used: bool = False) -> None:
        def end(forker: _Forker, pid: int) -> None:
            with contextlib.suppress(OSError):  # its workers have died with it
                seconds, peak = USAGE.unpack(forker.ask(pid, (), USAGE.size))
                if used:
                    self._metrics.cpu_seconds.observe(seconds)
                    self._metrics.memory.observe(peak)

        worker.hang_up()
        if worker.origin and not self._closed:
            self._thread.submit(end, *worker.origin)

    def _note(self, mechanisms: tuple[str, ...]) -> None:
        if mechanisms == self.mechanisms or self._closed:
            return
        self.mechanisms = mechanisms
        if missing := shortfall(mechanisms):
            log(
                f"a worker {missing}; use a newer kernel, and a GRT_HOME outside Python's folders",
                logging.WARNING,
            )
        else:
            log("workers are confined", mechanisms=mechanisms)


def _sealed_copy(library: Path) -> int:
    """Workers need no cache and no compiler this way, and none can alter what the next one loads."""
    fd = memory_file("grt-stack", sealable=True)
    with os.fdopen(fd, "wb", closefd=False) as file:
        file.write(library.read_bytes())
    seal(fd, FileSeal.WRITE | FileSeal.GROW | FileSeal.SHRINK)
    return fd
