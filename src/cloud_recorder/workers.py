"""The daemon's side of its workers. Each serves one device and is then discarded."""

import asyncio
import contextlib
import os
import signal
import sys
from collections.abc import AsyncIterator

from cloud_recorder import notes
from cloud_recorder.stack import Stack
from trust.framing import FrameReader, frame

_READ_SIZE = 1 << 20


class Worker:
    def __init__(self, process: asyncio.subprocess.Process) -> None:
        if process.stdin is None or process.stdout is None:
            raise ValueError("a worker needs pipes")
        self._process = process
        self._stdin = process.stdin
        self._stdout = process.stdout

    @classmethod
    async def start(cls, stack: Stack) -> "Worker":
        command = (sys.executable, "-P", "-m", "cloud_recorder.worker")
        pipe = asyncio.subprocess.PIPE
        # Its own session: a Ctrl-C is for the daemon, which then ends the whole group.
        process = await asyncio.create_subprocess_exec(
            *command, stdin=pipe, stdout=pipe, limit=_READ_SIZE, start_new_session=True
        )
        worker = cls(process)
        await worker.send(notes.pack(stack))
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
            yield [notes.unpack(each) for each in reader.feed(data)]

    async def stop(self) -> None:
        if self.alive:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
        self._stdin.close()
        await self._stdout.read()  # asyncio waits for the pipes as well as the process
        await self._process.wait()


class Workers:
    """Keeps one warm, so that a device does not wait for Python to start."""

    def __init__(self, stack: Stack) -> None:
        self._stack = stack
        self._spares: list[Worker] = []
        self._closed = False

    async def warm_up(self) -> None:
        if not self._spares and not self._closed:
            self._spares.append(await Worker.start(self._stack))

    @contextlib.asynccontextmanager
    async def one(self) -> AsyncIterator[Worker]:
        worker = self._spares.pop() if self._spares else await Worker.start(self._stack)
        if not worker.alive:
            worker = await Worker.start(self._stack)
        try:
            yield worker
        finally:
            await worker.stop()

    async def close(self) -> None:
        self._closed = True
        while self._spares:
            await self._spares.pop().stop()
