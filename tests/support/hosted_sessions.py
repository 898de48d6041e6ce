"""A hosted ONNX model with its parties, for the tests of `grt.Session` on a host's address."""

import asyncio
import contextlib
import os
from unittest import mock
from urllib.parse import urlsplit

import onnx

import grt
from grt.background_loop import BackgroundLoop
from support.hosting import Parties, listening


def parsed(text):
    return onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17, "ai.grt": 1]>{text}')


class Hosted:
    def __init__(self, world, url, sealed, card):
        self.world, self.url, self.sealed, self.card = world, url, sealed, card

    def session(self, name="alice", url=None, **options):
        with mock.patch.dict(os.environ, GRT_HOME=str(self.world.devices[name].home)):
            return grt.Session(url or self.url, allow_unconfined=True, **options)

    def admit(self, *names, **budget):
        return self.world.release(self.url, self.sealed, *names, **budget)


@contextlib.contextmanager
def hosting(folder, model, **options):
    """Seals the model, hosts it, and admits Alice and Bob."""
    world, sealed = Parties(folder), folder / "model.sealed"
    card = world.owner.seal_model(model, sealed, **options)
    with listening(world.host, "host", sealed) as (url, _):
        hosted = Hosted(world, url, sealed, card)
        hosted.admit("alice", "bob")
        yield hosted


class Cable:
    """Forwards a port to a host and counts the bytes.

    `on_answer` is called when the next answer arrives, which is dropped unless it returns true.
    """

    SHORTEST_MESSAGE = 256  # Anything less is a heartbeat.

    def __init__(self, url):
        self.sent = self.received = self.connected = 0
        self.on_answer = None
        self._target = urlsplit(url).port
        self._writers = set()
        self._loop = BackgroundLoop("cable")
        self._server = self._loop.run(asyncio.start_server(self._forward, "127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self._server.sockets[0].getsockname()[1]}"

    def cut(self):
        """Ends every connection. Call it from `on_answer`, or through `cut_now`."""
        for writer in self._writers:
            writer.write_eof()

    def cut_now(self):
        async def cut():
            self.cut()

        self._loop.run(cut())

    def settle(self):
        """Waits until any `on_answer` that is under way has returned."""
        self._loop.run(asyncio.sleep(0))

    def close(self):
        async def stop_listening():
            self._server.close()

        self._loop.run(stop_listening())
        self._loop.close()

    async def _forward(self, near_in, near_out):
        far_in, far_out = await asyncio.open_connection("127.0.0.1", self._target)
        self._writers.add(near_out)
        self.connected += 1
        answers = asyncio.create_task(self._answers(far_in, near_out))
        try:
            with contextlib.suppress(ConnectionError, asyncio.CancelledError):
                while data := await near_in.read(1 << 20):
                    self.sent += len(data)
                    far_out.write(data)
        finally:
            answers.cancel()
            self._writers.remove(near_out)
            near_out.close()
            far_out.close()
            self.connected -= 1

    async def _answers(self, far_in, near_out):
        with contextlib.suppress(ConnectionError, RuntimeError):  # The second is a write after a cut.
            while data := await far_in.read(1 << 20):
                self.received += len(data)
                if self.on_answer and len(data) >= self.SHORTEST_MESSAGE:
                    action, self.on_answer = self.on_answer, None
                    if not action():
                        continue
                near_out.write(data)
