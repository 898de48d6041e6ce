"""What the HTTP servers of a recorder and of a host share: their sockets, and their answers to probes."""

import asyncio
import contextlib
import resource
import socket
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import cast

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest

from gpushim.websocket import MAX_MESSAGE_SIZE

SHUTDOWN_SECONDS = 0.1

_BACKLOG = 1024


def listen(host: str, port: int) -> socket.socket:
    """Returns a listening socket. There is only one, so that port 0 picks only one port. Raises OSError.

    `::` means every address: IPv6 and IPv4, or IPv4 alone on a machine without IPv6.
    """
    family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
    everywhere = address[0] == "::"
    if everywhere and not socket.has_dualstack_ipv6():
        return listen("0.0.0.0", port)
    return socket.create_server(address, family=family, backlog=_BACKLOG, dualstack_ipv6=everywhere)


def allow_many_descriptors() -> None:
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


class InactiveConnections:
    """The connections that no other limit counts: those with no request yet, and those that have an answer.

    Each is closed when its time is up. When there are too many the oldest is closed, so that unknown peers
    who send nothing cannot keep a known one out.
    """

    def __init__(self, most: int, seconds: float) -> None:
        self._most = most
        self._seconds = seconds
        self._timers: dict[asyncio.Transport, asyncio.TimerHandle] = {}

    def __len__(self) -> int:
        return len(self._timers)

    def add(self, transport: asyncio.Transport, seconds: float | None = None) -> None:
        """Gives a connection `seconds` to live, or by default the time that a handshake may take."""
        if transport in self._timers or transport.is_closing():
            return
        if len(self._timers) >= self._most:
            self._evict(next(iter(self._timers)))
        seconds = seconds or self._seconds
        self._timers[transport] = asyncio.get_running_loop().call_later(seconds, self._evict, transport)

    def remove(self, transport: asyncio.Transport) -> None:
        if timer := self._timers.pop(transport, None):
            timer.cancel()

    def _evict(self, transport: asyncio.Transport) -> None:
        self.remove(transport)
        transport.abort()


class _TrackedProtocol(asyncio.Protocol):
    """A wrapper that counts a connection as inactive from its first moment, and so limits its time.

    aiohttp alone would wait for ever for the HTTP request.
    """

    def __init__(self, handler: asyncio.Protocol, inactive: InactiveConnections) -> None:
        self._handler = handler
        self._inactive = inactive

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._inactive.add(self._transport)
        self._handler.connection_made(transport)

    def connection_lost(self, error: Exception | None) -> None:
        self._inactive.remove(self._transport)
        self._handler.connection_lost(error)

    def data_received(self, data: bytes) -> None:
        self._handler.data_received(data)

    def pause_writing(self) -> None:
        self._handler.pause_writing()

    def resume_writing(self) -> None:
        self._handler.resume_writing()


@contextlib.asynccontextmanager
async def accepting(
    app: web.Application,
    listener: socket.socket,
    inactive: InactiveConnections,
    abort_connections: Callable[[], Awaitable[None]],
) -> AsyncIterator[None]:
    """Serves `app` while the block runs, and then calls `abort_connections`, once no more can come."""
    async with contextlib.AsyncExitStack() as cleanup:
        runner = web.AppRunner(app, access_log=None, shutdown_timeout=SHUTDOWN_SECONDS)
        await runner.setup()
        cleanup.push_async_callback(runner.cleanup)
        cleanup.push_async_callback(abort_connections)
        handlers = cast(web.Server, runner.server)
        acceptor = await asyncio.get_running_loop().create_server(
            lambda: _TrackedProtocol(handlers(), inactive), sock=listener, backlog=_BACKLOG
        )
        cleanup.callback(acceptor.close)
        yield


def new_websocket() -> web.WebSocketResponse:
    # Compression would falsify the byte counts, and ciphertext does not compress.
    return web.WebSocketResponse(compress=False, max_msg_size=MAX_MESSAGE_SIZE + 1, autoping=False)


def text_response(text: str, status: int = 200, headers: dict[str, str] | None = None) -> web.Response:
    return closing(web.Response(text=f"{text}\n", status=status, headers=headers))


async def metrics_response(registry: CollectorRegistry) -> web.Response:
    body = await asyncio.to_thread(generate_latest, registry)
    return closing(web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_LATEST}))


def closing(response: web.Response) -> web.Response:
    """Has a response close its connection, which would otherwise count as an inactive one."""
    response.force_close()
    return response
