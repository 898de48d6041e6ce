"""The daemon's side of its workers. Each serves one device and is then discarded."""

import asyncio
import contextlib
import fcntl
import logging
import os
import signal
import sys
import weakref
from collections.abc import AsyncIterator
from pathlib import Path

from cloud_recorder import notes
from cloud_recorder.limits import Limits
from cloud_recorder.stack import Stack
from trust.confinement.shortfall import shortfall
from trust.framing import FrameReader, frame

_READ_SIZE = 1 << 20
_DEFAULT_LIMITS = Limits()

# All that a worker sees of our environment, which may hold secrets: how to start Python as we were
# started, and where the home is, so that it can check that it is locked out.
_INHERITED = (
    *("PYTHONPATH", "PYTHONHOME", "PYTHONPLATLIBDIR", "PYTHONUSERBASE", "PYTHONNOUSERSITE"),
    *("PYTHONPYCACHEPREFIX", "PYTHONDONTWRITEBYTECODE", "PYTHONUTF8", "LD_LIBRARY_PATH"),
    *("LANG", "LC_ALL", "LC_CTYPE", "HOME", "GRT_HOME", "XDG_DATA_HOME"),
)

_log = logging.getLogger("grt.recorder")


class Worker:
    def __init__(self, process: asyncio.subprocess.Process) -> None:
        if process.stdin is None or process.stdout is None:
            raise ValueError("a worker needs pipes")
        self._process = process
        self._stdin = process.stdin
        self._stdout = process.stdout

    @classmethod
    async def start(cls, stack: Stack, library_fd: int, limits: Limits) -> "Worker":
        command = (sys.executable, "-P", "-m", "cloud_recorder.worker")
        pipe = asyncio.subprocess.PIPE
        # Its own session: a Ctrl-C is for the daemon, which then ends the whole group.
        process = await asyncio.create_subprocess_exec(
            *command,
            stdin=pipe,
            stdout=pipe,
            limit=_READ_SIZE,
            start_new_session=True,
            pass_fds=[library_fd],
            env={name: os.environ[name] for name in _INHERITED if name in os.environ},
        )
        worker = cls(process)
        await worker.send(notes.pack((stack._replace(library=f"/proc/self/fd/{library_fd}"), limits)))
        return worker

    @property
    def alive(self) -> bool:
        return self._process.returncode is None

    async def send(self, message: bytes) -> None:
        with contextlib.suppress(ConnectionError):  # its death shows as the end of its notes
            self._stdin.write(frame(message))
            await self._stdin.drain()

    async def notes(self) -> AsyncIterator[list[notes.Note]]:
        reader = FrameReader()
        while data := await self._stdout.read(_READ_SIZE):
            batch = [notes.unpack(each) for each in reader.feed(data)]
            for note in batch:
                if isinstance(note, notes.Confined):
                    _log_confinement(note.mechanisms)
            yield batch

    async def stop(self) -> None:
        if self.alive:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
        self._stdin.close()
        await self._stdout.read()  # asyncio waits for the pipes as well as the process
        await self._process.wait()


class Workers:
    """Keeps one warm, so that a device does not wait for Python to start."""

    def __init__(self, stack: Stack, limits: Limits = _DEFAULT_LIMITS) -> None:
        self._stack = stack
        self._limits = limits
        self._library_fd = _sealed_copy(Path(stack.library))
        self._spares: list[Worker] = []
        weakref.finalize(self, os.close, self._library_fd)
        self._closed = False

    async def warm_up(self) -> None:
        if not self._spares and not self._closed:
            self._spares.append(await self._start())

    @contextlib.asynccontextmanager
    async def one(self) -> AsyncIterator[Worker]:
        worker = self._spares.pop() if self._spares else await self._start()
        if not worker.alive:
            worker = await self._start()
        try:
            yield worker
        finally:
            await worker.stop()

    async def close(self) -> None:
        self._closed = True
        while self._spares:
            await self._spares.pop().stop()

    async def _start(self) -> Worker:
        return await Worker.start(self._stack, self._library_fd, self._limits)


def _sealed_copy(library: Path) -> int:
    """Workers need no cache and no compiler this way, and none can alter what the next one loads."""
    fd = os.memfd_create("grt-stack", os.MFD_ALLOW_SEALING | os.MFD_CLOEXEC)
    with os.fdopen(fd, "wb", closefd=False) as file:
        file.write(library.read_bytes())
    fcntl.fcntl(fd, fcntl.F_ADD_SEALS, fcntl.F_SEAL_WRITE | fcntl.F_SEAL_GROW | fcntl.F_SEAL_SHRINK)
    return fd


def _log_confinement(active: tuple[str, ...]) -> None:
    if missing := shortfall(active):
        _log.warning("a worker %s; use a newer kernel, and a GRT_HOME outside Python's folders", missing)
    else:
        _log.info("a worker is confined by %s", ", ".join(active))
