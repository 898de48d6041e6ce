"""The server's side of its workers: it starts them, exchanges messages with them, and ends them.

A worker is a confined process that makes one device's recording and is then discarded. The server holds
keys, so it never forks a worker from itself. It asks the fork server, a separate process that has only
loaded the code (`cloud_recorder.worker.fork_server`).
"""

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
from cloud_recorder.ipc.fork_protocol import PID, START_WORKER, USAGE, Limits, Quota
from cloud_recorder.server.logs import log
from cloud_recorder.server.metrics import RecorderMetrics
from cloud_recorder.server.settings import RecorderSettings
from grt_trust.os.confinement.shortfall import shortfall
from grt_trust.os.framing import FrameReader, frame
from grt_trust.os.memory_files import FileSeal, memory_file, seal

_READ_SIZE = 1 << 20
_MIN_START_SECONDS = 30.0  # Python may be starting on a busy machine

# Our environment may hold secrets, so a worker sees only these variables. They say how to start Python as we
# were started, and where the home is, so that the worker can check that it is locked out of it.
_INHERITED = (
    *("PYTHONPATH", "PYTHONHOME", "PYTHONPLATLIBDIR", "PYTHONUSERBASE", "PYTHONNOUSERSITE"),
    *("PYTHONPYCACHEPREFIX", "PYTHONDONTWRITEBYTECODE", "PYTHONUTF8", "LD_LIBRARY_PATH"),
    *("LANG", "LC_ALL", "LC_CTYPE", "HOME", "GRT_HOME", "XDG_DATA_HOME"),
)


class WorkerLost(Exception):
    """A worker has died or hung, or could not be started. The message completes "the worker ..."."""


def worker_limits(settings: RecorderSettings) -> Limits:
    """Returns the settings that a worker enforces, with their sizes in bytes."""
    quota = Quota(settings.skeleton_kib << 10, settings.nodes, settings.gpu_memory_mib << 20)
    return Limits(settings.cpu_seconds, settings.memory_mib << 20, quota)


class _ForkServer:
    """A handle on the fork server's process. Its methods block, and raise OSError once that has gone."""

    def __init__(self, stack: Stack, library_fds: Mapping[str, int], limits: Limits, timeout: float) -> None:
        self._socket, child_end = socket.socketpair()
        with child_end:
            self._process = subprocess.Popen(
                (sys.executable, "-P", "-m", "cloud_recorder.worker.fork_server"),
                stdin=child_end.fileno(),
                stdout=subprocess.DEVNULL,
                start_new_session=True,  # a Ctrl-C is meant for the server alone
                pass_fds=list(library_fds.values()),
                env={name: os.environ[name] for name in _INHERITED if name in os.environ},
            )
        self._socket.settimeout(timeout)
        self._unsent = frame(worker_messages.pack((stack.loading_from(library_fds), limits)))

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def start_worker(self, descriptors: Sequence[int]) -> int:
        """Starts a worker that reads the first descriptor and writes the second. Returns its process id."""
        (pid,) = PID.unpack(self._request(START_WORKER, descriptors, PID.size))
        return int(pid)

    def end_worker(self, pid: int) -> tuple[float, int]:
        """Ends a worker, and returns the CPU seconds and the peak memory that it and its runners used."""
        cpu_seconds, peak_memory = USAGE.unpack(self._request(pid, (), USAGE.size))
        return cpu_seconds, peak_memory

    def close(self) -> None:
        self._socket.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(1)
        self._process.kill()
        self._process.wait()

    def _request(self, pid: int, descriptors: Sequence[int], answer_size: int) -> bytes:
        try:
            self._socket.sendall(self._unsent)
            self._unsent = b""
            socket.send_fds(self._socket, [PID.pack(pid)], descriptors)
            answer = self._socket.recv(answer_size)
            if len(answer) < answer_size:
                raise ConnectionResetError
            return answer
        except OSError:
            self._process.kill()
            self.close()
            raise


class Worker:
    """The server's end of the pipes to one worker. A silence of `timeout` seconds counts as a hang."""

    def __init__(
        self,
        writer: asyncio.StreamWriter,
        reader: asyncio.StreamReader,
        reader_socket: asyncio.StreamWriter,
        timeout: float,
    ) -> None:
        self.origin: tuple[_ForkServer, int] | None = None  # its fork server, and its process id
        self._writer = writer
        self._reader = reader
        self._reader_socket = reader_socket  # asyncio closes a socket only through its writer
        self._frames = FrameReader()
        self._timeout = timeout
        self._unread: list[worker_messages.WorkerMessage] = []

    @property
    def alive(self) -> bool:
        return not self._reader.at_eof()

    async def wait_until_confined(self) -> tuple[str, ...]:
        """Waits for the worker's first message, and returns the mechanisms that confine it."""
        first, *self._unread = await self.receive()
        if not isinstance(first, worker_messages.Confined):
            raise WorkerLost("did not start")
        return first.mechanisms

    async def send(self, message: bytes) -> None:
        with contextlib.suppress(ConnectionError):  # if the worker has died, `receive` reports it
            self._writer.write(frame(message))
            await self._writer.drain()

    async def receive(self) -> list[worker_messages.WorkerMessage]:
        """Waits for at least one message. Raises WorkerLost."""
        received = self._unread
        self._unread = []
        try:
            while not received:
                async with asyncio.timeout(self._timeout):
                    data = await self._reader.read(_READ_SIZE)
                if not data:
                    raise WorkerLost("died")
                received = [worker_messages.unpack(payload) for payload in self._frames.feed(data)]
        except TimeoutError:
            raise WorkerLost("hung") from None
        except (ConnectionError, ValueError):
            raise WorkerLost("died") from None
        return received

    def disconnect(self) -> None:
        self._writer.transport.abort()
        self._reader_socket.transport.abort()


class WorkerPool:
    """A source of fresh workers. It keeps a few warm, so that a device need not wait for one to start."""

    def __init__(self, stack: Stack, settings: RecorderSettings, metrics: RecorderMetrics) -> None:
        self.mechanisms: tuple[str, ...] | None = None  # those that confine the latest worker
        self._stack = stack
        self._settings = settings
        self._metrics = metrics
        self._library_fds = {
            name: _immutable_copy(Path(driver.library)) for name, driver in stack.drivers.items()
        }
        self._fork_server: _ForkServer | None = None
        # Every request to the fork server runs on this one thread, so they never overlap.
        self._thread = ThreadPoolExecutor(1, "grt-fork-server")
        self._warm: deque[asyncio.Task[Worker | None]] = deque()
        self._closed = False

    def warm_up(self) -> None:
        """Starts workers in the background, until as many are warm as the settings ask for."""
        while len(self._warm) < self._settings.warm_workers and not self._closed:
            self._warm.append(asyncio.create_task(self._start()))

    async def check_workers_start(self) -> None:
        """Waits for one worker to start, and keeps it warm. Raises WorkerLost if none can."""
        worker = await self._take()
        self._warm.append(asyncio.create_task(asyncio.sleep(0, result=worker)))

    @contextlib.asynccontextmanager
    async def fresh_worker(self) -> AsyncIterator[Worker]:
        """Yields a worker that has served nobody, and ends it afterwards. Raises WorkerLost."""
        worker = await self._take()
        try:
            yield worker
        finally:
            self._discard(worker, used=True)
            self.warm_up()  # only now, so that it does not compete with the recording

    async def close(self) -> None:
        """Ends the fork server, and with it every worker."""
        self._closed = True
        while self._warm:
            if worker := await self._warm.pop():
                worker.disconnect()
        await asyncio.wrap_future(self._thread.submit(self._close_fork_server))
        self._thread.shutdown()
        for fd in self._library_fds.values():
            os.close(fd)

    async def _take(self) -> Worker:
        """Returns the oldest warm worker that is still alive, or else starts one."""
        while True:
            none_warm = not self._warm
            starting = asyncio.create_task(self._start()) if none_warm else self._warm.popleft()
            try:
                worker = await asyncio.shield(starting)
            except asyncio.CancelledError:
                self._warm.appendleft(starting)
                raise
            if worker and worker.alive:
                return worker
            if worker:
                self._discard(worker)
            if none_warm:
                raise WorkerLost("did not start")

    async def _start(self) -> Worker | None:
        """Returns a new, confined worker. If it does not start, logs why and returns None."""
        worker = None
        try:
            with contextlib.ExitStack() as sockets:
                # Each direction has its own pair, since asyncio stops reading a socket once a write fails.
                to_worker, worker_input = map(sockets.enter_context, socket.socketpair())
                from_worker, worker_output = map(sockets.enter_context, socket.socketpair())
                _, writer = await _open_streams(to_worker)
                reader, reader_socket = await _open_streams(from_worker)
                worker = Worker(writer, reader, reader_socket, self._settings.worker_seconds)
                forking = self._thread.submit(self._fork, (worker_input.fileno(), worker_output.fileno()))
                worker.origin = await asyncio.wrap_future(forking)
            self._log_confinement(await worker.wait_until_confined())
            return worker
        except (OSError, WorkerLost) as error:
            log("a worker did not start", logging.ERROR, cause=str(error) or type(error).__name__)
            if worker:
                self._discard(worker)
            return None

    def _fork(self, descriptors: Sequence[int]) -> tuple[_ForkServer, int]:
        """Has the fork server start a worker. A fork server that has died is replaced first."""
        if not (self._fork_server and self._fork_server.alive):
            self._close_fork_server()
            timeout = max(self._settings.worker_seconds, _MIN_START_SECONDS)
            limits = worker_limits(self._settings)
            self._fork_server = _ForkServer(self._stack, self._library_fds, limits, timeout)
        return self._fork_server, self._fork_server.start_worker(descriptors)

    def _close_fork_server(self) -> None:
        if self._fork_server:
            self._fork_server.close()

    def _discard(self, worker: Worker, used: bool = False) -> None:
        def end(fork_server: _ForkServer, pid: int) -> None:
            with contextlib.suppress(OSError):  # if the fork server has died, so have its workers
                cpu_seconds, peak_memory = fork_server.end_worker(pid)
                if used:
                    self._metrics.cpu_seconds.observe(cpu_seconds)
                    self._metrics.memory.observe(peak_memory)

        worker.disconnect()
        if worker.origin and not self._closed:
            self._thread.submit(end, *worker.origin)

    def _log_confinement(self, mechanisms: tuple[str, ...]) -> None:
        """Logs how workers are confined, for the first one and whenever that changes."""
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


async def _open_streams(end: socket.socket) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
    return await asyncio.open_unix_connection(sock=end.dup(), limit=_READ_SIZE)


def _immutable_copy(library: Path) -> int:
    """Returns the descriptor of an in-memory copy of a library, which nobody can change.

    Workers then need neither the build cache nor a compiler, and none can alter what the next one loads.
    """
    fd = memory_file("grt-stack", sealable=True)
    with os.fdopen(fd, "wb", closefd=False) as file:
        file.write(library.read_bytes())
    seal(fd, FileSeal.WRITE | FileSeal.GROW | FileSeal.SHRINK)
    return fd
