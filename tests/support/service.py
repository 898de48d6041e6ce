"""A real `grt serve`, and simulated devices that are light enough to come in numbers and to misbehave."""

import asyncio
import contextlib
import json
import os
import resource
import signal
import struct
import subprocess
import time
import urllib.error
import urllib.request
from functools import cache
from pathlib import Path

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

import grt_models
from gpushim import messages
from gpushim.messages import Batch, Failed, Finished, Request
from gpushim.shim import GpuShim
from gpushim.websocket import MAX_MESSAGE_SIZE
from grt.home.folder import Home
from grt_trust import identity
from support.commands import WAIT_SECONDS, descendants, wait_until
from support.loopback import TracedGpu, hello_for, skeleton_of

DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))

# Python runs this as it starts. The event loop then reads the time from a file, unless that holds zero.
_STOPPABLE_CLOCK = """
import os
if path := os.environ.get("TEST_CLOCK"):
    import asyncio, mmap, time
    with open(path, "r+b") as file:
        shown = memoryview(mmap.mmap(file.fileno(), 8)).cast("d")
    asyncio.BaseEventLoop.time = lambda loop: shown[0] or time.monotonic()
"""


@cache
def tiny():
    return skeleton_of(grt_models.chain(2))


def cpu_seconds(pid):
    user, system = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


def is_asleep(pid):
    """Returns whether every thread of a process is blocked, rather than running or waiting for a CPU."""
    try:
        stats = [path.read_text() for path in Path(f"/proc/{pid}/task").glob("*/stat")]
    except OSError:  # a thread has just ended
        return False
    return all(stat.rpartition(")")[2].split()[0] == "S" for stat in stats)


class Clock:
    """The time that a recorder sees. At zero it is the real time."""

    def __init__(self, folder):
        folder.mkdir(exist_ok=True)
        (folder / "sitecustomize.py").write_text(_STOPPABLE_CLOCK)
        self._file = folder / "now"
        self._file.touch()
        search = os.pathsep.join(filter(None, (str(folder), os.environ.get("PYTHONPATH"))))
        self.environment = {"TEST_CLOCK": str(self._file), "PYTHONPATH": search}
        self.set(0)

    def set(self, now):
        self.now = now
        with self._file.open("r+b") as file:
            file.write(struct.pack("d", now))


class Recorder:
    def __init__(self, device, process, log, clock):
        self.device, self.process, self._log, self._clock = device, process, log, clock
        line = process.stdout.readline()
        assert line.startswith("listening on ws://"), log.read_text()
        self.url = line.split()[-1]
        self.port = int(self.url.rpartition(":")[2])

    def get(self, path):
        try:
            with DIRECT.open(f"http://127.0.0.1:{self.port}{path}", timeout=WAIT_SECONDS) as answer:
                return answer.status, answer.read().decode()
        except urllib.error.HTTPError as error:
            return error.code, error.read().decode()

    def catch_up(self):
        """Returns when the server has dealt with what reached it before: requests take it several turns."""
        for _ in range(2):
            assert self.get("/healthz")[0] == 200

    def advance(self, seconds):
        """Moves a stopped clock on."""
        assert self._clock.now, "start the recorder with stopped_clock=True"
        self.catch_up()
        self._clock.set(self._clock.now + seconds)
        self.catch_up()

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.get("/metrics")[1])
        (value,) = (
            sample.value
            for family in families
            for sample in family.samples
            if (sample.name, sample.labels) == (name, labels)
        )
        return value

    def count(self, outcome):
        return self.metric("grt_recordings_total", outcome=outcome)

    def log(self):
        return [json.loads(line) for line in self._log.read_text().splitlines()]

    def fork_server(self):
        return next(iter(descendants(self.process.pid)))

    def busy_workers(self):
        """Returns the process ids of each worker that has a runner, and of that runner."""
        workers = Path(f"/proc/{self.fork_server()}/task/{self.fork_server()}/children").read_text().split()
        return [(int(pid), *runners) for pid in workers if (runners := descendants(pid))]

    def memory(self, kind):
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return 1024 * int(status.partition(f"{kind}:")[2].split()[0])

    @contextlib.contextmanager
    def capped(self, seconds=10):
        """Meanwhile the server can take only 64 MiB more, and that many seconds of CPU time."""
        pid, spent = self.process.pid, cpu_seconds(self.process.pid)
        usual = resource.prlimit(pid, resource.RLIMIT_DATA)
        resource.prlimit(pid, resource.RLIMIT_DATA, (self.memory("VmData") + (64 << 20), usual[1]))
        yield
        assert cpu_seconds(pid) - spent < seconds
        resource.prlimit(pid, resource.RLIMIT_DATA, usual)


@contextlib.contextmanager
def recorder(device, *words, name="serve", stopped_clock=False, **settings):
    """With `stopped_clock`, no limit on time is reached but by `advance`, however slow the machine."""
    flags = [word for key, value in settings.items() for word in (f"--{key.replace('_', '-')}", value)]
    log = device.folder / f"{name}.log"
    clock = Clock(device.folder / f"{name}-clock") if stopped_clock else None
    environment = clock.environment if clock else {}
    with log.open("w") as errors:
        process = device.start("serve", "--port", 0, *words, *flags, errors=errors, **environment)
    try:
        running = Recorder(device, process, log, clock)
        if clock:
            clock.set(int(time.monotonic()))
        yield running
        assert not [entry for entry in running.log() if "where" in entry]
    finally:
        if clock:
            clock.set(0)
        process.send_signal(signal.SIGINT)
        try:
            process.communicate(timeout=WAIT_SECONDS)
        except subprocess.TimeoutExpired:
            process.kill()
            raise


class Phone:
    """A device of the recorder's authority, without the TEE's process."""

    def __init__(self, device, name):
        home = Home(device.folder / name)
        home.ensure(maker=device.home, recorder=False)
        self.identity = identity.DeviceIdentity.load(home.folder)
        self.history = b""

    @contextlib.asynccontextmanager
    async def call(self, url, skeleton=None, mode="pipelined", history=None):
        """Yields a connection that has sent its request, and does no more unless told to."""
        async with aiohttp.ClientSession() as http:
            call = Call(await http.ws_connect(url, max_msg_size=0, autoping=False), self.identity.channel())
            request = Request(skeleton or tiny(), mode, history=self.history if history is None else history)
            await call.send(messages.encode(hello_for(call.gpu, request), compress=False))
            while not call.channel.established:
                await call.receive()
            await call.send()
            yield call

    async def record(self, url, **options):
        async with self.call(url, **options) as call:
            if isinstance(ending := await call.finish(), Finished):
                self.history = ending.history
            return ending


class Call:
    def __init__(self, socket, channel):
        self.socket, self.channel, self.gpu = socket, channel, TracedGpu()
        self.shim = GpuShim(self.gpu, self.gpu.sku)
        self.unread, self.pongs = [], []

    async def send(self, *encoded):
        for message in encoded:
            self.channel.send(message)
        data = self.channel.drain()
        for start in range(0, len(data), MAX_MESSAGE_SIZE):
            await self.socket.send_bytes(data[start : start + MAX_MESSAGE_SIZE])

    async def receive(self):
        frame = await self.socket.receive(WAIT_SECONDS)
        if frame.type is aiohttp.WSMsgType.PONG:
            self.pongs.append(frame.data)
        elif frame.type is aiohttp.WSMsgType.BINARY:
            self.unread += self.channel.feed(frame.data)
        else:
            raise ConnectionResetError(f"the recorder sent {frame.type!r}")

    async def next_message(self):
        while not self.unread:
            await self.receive()
        return messages.decode_from_cloud(self.unread.pop(0))

    async def finish(self, obeying=True):
        while not isinstance(message := await self.next_message(), Finished | Failed):
            if obeying and isinstance(message, Batch):
                await self.send(*map(messages.encode, self.shim.execute(message)))
        return message


async def until(condition):
    return await asyncio.to_thread(wait_until, condition)


class Wire:
    """Forwards a loopback port until `budget` bytes have come down a connection; then it cuts, or stalls."""

    def __init__(self, port):
        self.target = port
        self.budgets = iter(())  # one for each connection; None, or none left, means no limit
        self.stalls = False
        self.carried = 0

    @contextlib.asynccontextmanager
    async def open(self, **options):
        handlers = []

        def accept(reader, writer):
            handlers.append(asyncio.create_task(self.forward(reader, writer)))
            handlers[-1].add_done_callback(lambda _: writer.close())

        async with await asyncio.start_server(accept, "127.0.0.1", 0, **options) as server:
            self.port = server.sockets[0].getsockname()[1]
            self.url = f"ws://127.0.0.1:{self.port}"
            try:
                yield self
            finally:
                for handler in handlers:
                    handler.cancel()
                await asyncio.gather(*handlers, return_exceptions=True)

    async def forward(self, near_in, near_out):
        far_in, far_out = await asyncio.open_connection("127.0.0.1", self.target)
        budget, self.carried = next(self.budgets, None), 0

        async def up():
            while data := await near_in.read(1 << 16):
                far_out.write(data)

        async def down():
            while data := await far_in.read(1 << 16):
                self.carried += len(data)
                if budget is not None and self.carried > budget:
                    if self.stalls:
                        await asyncio.Event().wait()
                    return
                near_out.write(data)

        tasks = [asyncio.create_task(way()) for way in (up, down)]
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
            near_out.close()
            far_out.close()
            await asyncio.gather(*tasks, return_exceptions=True)
