"""The recorder's end of a link that is slower than what it has to send."""

import asyncio
import os
import socket
from types import SimpleNamespace

import aiohttp
from aiohttp import test_utils, web

from cloud_recorder.server.tls_socket import TlsSocket


def test_a_cancelled_flush_loses_nothing_and_all_comes_in_small_pieces():
    bulk, last_word = os.urandom(4 << 20), b"why"
    ciphertexts, cancelled = [bulk, last_word], asyncio.Event()

    async def speak(request):
        request.transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 16)
        await (websocket := web.WebSocketResponse(compress=False)).prepare(request)
        line = TlsSocket(websocket, SimpleNamespace(drain=lambda: ciphertexts.pop(0)))
        _, stuck = await asyncio.wait([asyncio.create_task(line.flush())], timeout=0.3)
        for task in stuck:
            task.cancel()
            cancelled.set()
        await asyncio.sleep(0)
        await line.flush()
        return websocket

    async def listen_late():
        app = web.Application()
        app.router.add_get("/", speak)
        async with test_utils.TestServer(app) as server, aiohttp.ClientSession() as http:
            connection = await http.ws_connect(server.make_url("/"))
            async with asyncio.timeout(30):
                await cancelled.wait()
                return [message.data async for message in connection]

    pieces = asyncio.run(listen_late())
    assert b"".join(pieces) == bulk + last_word
    assert 8 * max(map(len, pieces)) / 10e3 < 30, "seconds of silence at 10 kbit/s"
