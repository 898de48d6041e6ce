"""A real `grt serve`, and devices light enough to come in crowds and to misbehave."""

import asyncio
import contextlib
import json
import resource
import signal
import subprocess
import time
import urllib.error
import urllib.request
from functools import cache
from pathlib import Path

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

import models
from gpushim import messages
from gpushim.carrier import MAX_CARRIED
from gpushim.device import GpuShim
from gpushim.messages import Batch, Failed, Finished, Request
from grt.home import Home
from support.commands import descendants, wait_until
from support.loopback import TracedGpu, hello_for, skeleton_of
from trust import identity

DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@cache
def tiny():
    return skeleton_of(models.chain(2))


class Recorder:
    def __init__(self, device, process, log):
        self.device, self.process, self._log = device, process, log
        line = process.stdout.readline()
        assert line.startswith("listening on ws://"), log.read_text()
        self.url = line.split()[-1]
        self.port = int(self.url.rpartition(":")[2])

    def get(self, path):
        try:
            with DIRECT.open(f"http://127.0.0.1:{self.port}{path}", timeout=30) as answer:
                return answer.status, answer.read().decode()
        except urllib.error.HTTPError as error:
            return error.code, error.read().decode()

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.get("/metrics")[1])
        (value,) = (it.value for f in families for it in f.samples if (it.name, it.labels) == (name, labels))
        return value

    def count(self, outcome):
        return self.metric("grt_recordings_total", outcome=outcome)

    def log(self):
        return [json.loads(line) for line in self._log.read_text().splitlines()]

    def forker(self):
        return next(iter(descendants(self.process.pid)))

    def busy_workers(self):
        """Each with its runner."""
        workers = Path(f"/proc/{self.forker()}/task/{self.forker()}/children").read_text().split()
        return [(int(pid), *runners) for pid in workers if (runners := descendants(pid))]

    def memory(self, kind):
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return 1024 * int(status.partition(f"{kind}:")[2].split()[0])

    @contextlib.contextmanager
    def capped(self, seconds=10):
        """Meanwhile the daemon can take only 64 MiB more, and all must be over in time."""
        pid, started = self.process.pid, time.monotonic()
        usual = resource.prlimit(pid, resource.RLIMIT_DATA)
        resource.prlimit(pid, resource.RLIMIT_DATA, (self.memory("VmData") + (64 << 20), usual[1]))
        yield
        assert time.monotonic() - started < seconds
        resource.prlimit(pid, resource.RLIMIT_DATA, usual)


@contextlib.contextmanager
def recorder(device, *words, name="serve", **settings):
    flags = [word for key, value in settings.items() for word in (f"--{key.replace('_', '-')}", value)]
    log = device.folder / f"{name}.log"
    with log.open("w") as errors:
        process = device.start("serve", "--port", 0, *words, *flags, errors=errors)
    try:
        yield (running := Recorder(device, process, log))
        assert not [entry for entry in running.log() if "where" in entry]
    finally:
        process.send_signal(signal.SIGINT)
        try:
            process.communicate(timeout=30)
        except subprocess.TimeoutExpired:
            process.kill()
            raise


class Phone:
    """A device of the recorder's authority, without the TEE's process."""

    def __init__(self, device, name):
        home = Home(device.folder / name)
        home.ensure(maker=device.home, recorder=False)
        self.identity = identity.Device.load(home.folder)
        self.history = b""

    @contextlib.asynccontextmanager
    async def call(self, url, skeleton=None, mode="pipelined", history=None):
        """It has asked, and does no more unless told to."""
        async with aiohttp.ClientSession() as http:
            call = Call(await http.ws_connect(url, max_msg_size=0), self.identity.channel())
            request = Request(skeleton or tiny(), mode, history=self.history if history is None else history)
            await call.send(messages.encode(hello_for(call.gpu, request), compress=False))
            while not call.channel.established:
                call.unread += call.channel.feed(await call.socket.receive_bytes())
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
        self.unread = []

    async def send(self, *encoded):
        for message in encoded:
            self.channel.send(message)
        data = self.channel.drain()
        for start in range(0, len(data), MAX_CARRIED):
            await self.socket.send_bytes(data[start : start + MAX_CARRIED])

    async def hear(self):
        while not self.unread:
            self.unread += self.channel.feed(await self.socket.receive_bytes())
        return messages.decode_from_cloud(self.unread.pop(0))

    async def finish(self, obeying=True):
        while not isinstance(message := await self.hear(), Finished | Failed):
            if obeying and isinstance(message, Batch):
                await self.send(*map(messages.encode, self.shim.execute(message)))
        return message


async def until(condition):
    return await asyncio.to_thread(wait_until, condition, 30)


class Wire:
    """Forwards a loopback port until `budget` bytes have come down a connection; then it cuts, or stalls."""

    def __init__(self, port):
        self.target, self.budgets, self.stalls, self.carried = port, iter(()), False, 0

    @contextlib.asynccontextmanager
    async def open(self, **options):
        async with await asyncio.start_server(self.forward, "127.0.0.1", 0, **options) as server:
            self.port = server.sockets[0].getsockname()[1]
            self.url = f"ws://127.0.0.1:{self.port}"
            yield self
            await asyncio.sleep(0.05)  # lets the last connection close before the loop does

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
                    return await asyncio.sleep(3600 * self.stalls)
                near_out.write(data)
            return None

        tasks = [asyncio.create_task(way()) for way in (up, down)]
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
            near_out.close()
            far_out.close()
            await asyncio.gather(*tasks, return_exceptions=True)
