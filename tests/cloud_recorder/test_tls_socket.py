"""The recorder's end of a link that is slower than what it has to send."""

import asyncio
import os
import socket
from types import SimpleNamespace

import aiohttp
from aiohttp import test_utils, web

from cloud_recorder.server.tls_socket import TlsSocket
from support.commands import WAIT_SECONDS


async def until_stuck(tls_socket):
    """Returns once a flush has sent nothing for a hundred turns of the event loop."""
    unsent = None
    while unsent != len(tls_socket._unsent):
        unsent = len(tls_socket._unsent)
        for _ in range(100):
            await asyncio.sleep(0)


async def test_a_cancelled_flush_loses_nothing_and_all_comes_in_small_pieces():
    bulk, last_message = os.urandom(4 << 20), b"why"
    ciphertexts, cancelled = [bulk, last_message], asyncio.Event()

    async def send(request):
        transport = request.transport
        transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 16)
        await (websocket := web.WebSocketResponse(compress=False)).prepare(request)
        tls_socket = TlsSocket(websocket, SimpleNamespace(drain=lambda: ciphertexts.pop(0)))
        flushing = asyncio.create_task(tls_socket.flush())
        await until_stuck(tls_socket)
        assert flushing.cancel()
        cancelled.set()
        await asyncio.sleep(0)
        await tls_socket.flush()
        return websocket

    async with test_utils.RawTestServer(send) as server, aiohttp.ClientSession() as http:
        connection = await http.ws_connect(server.make_url("/"))
        async with asyncio.timeout(WAIT_SECONDS):
            await cancelled.wait()
            pieces = [message.data async for message in connection]
    assert b"".join(pieces) == bulk + last_message
    assert 8 * max(map(len, pieces)) / 10e3 < 30, "seconds of silence at 10 kbit/s"
