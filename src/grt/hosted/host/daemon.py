"""The host's HTTP server. `/` upgrades to the WebSocket that carries a party's channel to the TEE."""

import asyncio
import contextlib
import itertools
import socket
from collections.abc import AsyncIterator

from aiohttp import WSMsgType, web

from client_tee.protocol.commands import HostLimits, Relay
from gpushim.websocket import split_ciphertext
from grt.home.folder import Home
from grt.hosted.host.hosting_tee import HostingTee
from grt.recordings.remote.endpoint import RecorderEndpoint
from grt.sealed.model_file import HostedFile


@contextlib.asynccontextmanager
async def running(
    home: Home, model: HostedFile, listener: socket.socket, server: str | None
) -> AsyncIterator[None]:
    """Hosts the model on `listener` for as long as the block lasts."""
    sockets: dict[int, web.WebSocketResponse] = {}
    numbers, news, has_news = itertools.count(), Relay([], [], []), asyncio.Event()

    async def serve(request: web.Request) -> web.StreamResponse:
        websocket, number = web.WebSocketResponse(compress=False, heartbeat=5), next(numbers)
        await websocket.prepare(request)
        sockets[number] = websocket
        news.opened.append(number)
        has_news.set()
        async for message in websocket:
            if message.type is WSMsgType.BINARY:
                news.received.append((number, message.data))
                has_news.set()
        del sockets[number]
        news.closed.append(number)
        has_news.set()
        return websocket

    async def pump() -> None:
        nonlocal news
        loading: asyncio.Future[None] | None = None
        while await has_news.wait():
            has_news.clear()
            taken, news = news, Relay([], [], [])
            relayed = await asyncio.to_thread(tee.relay, taken)
            for number, ciphertext in relayed.sent:
                for piece in split_ciphertext(ciphertext):
                    with contextlib.suppress(KeyError, ConnectionError):
                        await sockets[number].send_bytes(piece)
            if relayed.phase == "loading" and (not loading or loading.done()):
                loading = asyncio.ensure_future(asyncio.to_thread(tee.load_model, recorder))
                loading.add_done_callback(lambda _: has_news.set())
            if relayed.busy:
                has_news.set()

    with (
        HostingTee(home, model, HostLimits(256, 600, 64, 16)) as tee,
        RecorderEndpoint(home, server) as recorder,
    ):
        app = web.Application()
        app.router.add_get("/", serve)
        runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.1)
        await runner.setup()
        await web.SockSite(runner, listener).start()
        task = asyncio.create_task(pump())
        try:
            yield
        finally:
            task.cancel()
            await runner.cleanup()
