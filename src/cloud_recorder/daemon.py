"""The recorder's server. TLS runs inside the WebSocket, so a proxy in front of it need not be trusted."""

import asyncio
import contextlib
import logging
import socket
from collections.abc import AsyncIterator
from pathlib import Path

from aiohttp import web

from cloud_recorder.connection import Connection
from cloud_recorder.stack import load_stack
from cloud_recorder.workers import Workers
from gpushim.messages import MAX_CARRIED
from trust import store
from trust.authority import endorse_if_development
from trust.errors import Malformed, Refused
from trust.identity import Recorder

_SHUTDOWN_SECONDS = 0.1

_log = logging.getLogger("grt.recorder")


def listen(host: str, port: int) -> socket.socket:
    """One socket, so that port 0 gives one port. Raises OSError."""
    family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
    return socket.create_server(address, family=family)


@contextlib.asynccontextmanager
async def running(home: Path, listener: socket.socket) -> AsyncIterator[None]:
    """Serves for as long as the block lasts. Raises ToolchainError, or Malformed or Refused for the home."""
    if not store.has_recorder(home):
        raise Malformed(
            f"{home} is a device's home, with no recorder's key; record with --server, "
            "or make a recorder's home with `grt init --authority HOME --recorder`"
        )
    stack = load_stack()
    with contextlib.suppress(OSError):  # devices will say that the stack is not endorsed
        endorse_if_development(home, stack.measurement)
    recorder = Recorder.load(home)
    workers = Workers(stack)
    _log.info("recorder %s runs the stack %s", recorder.id, stack.measurement)

    async def record(request: web.Request) -> web.StreamResponse:
        # No compression: it would falsify byte counts, and ciphertext has nothing to gain.
        websocket = web.WebSocketResponse(compress=False, max_msg_size=2 * MAX_CARRIED, timeout=1.0)
        await websocket.prepare(request)
        try:
            await Connection(websocket, recorder, workers).serve()
        except (Malformed, Refused) as error:
            _log.error("admitting no device: %s", error)
        await workers.warm_up()
        return websocket

    app = web.Application()
    app.router.add_get("/", record)
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=_SHUTDOWN_SECONDS)
    await runner.setup()
    try:
        await workers.warm_up()
        await web.SockSite(runner, listener).start()
        yield
    finally:
        await runner.cleanup()
        await workers.close()
        await asyncio.sleep(0)  # lets the transports of the workers' pipes close
