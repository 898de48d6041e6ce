"""Opens the WebSocket to a recorder: directly or through an HTTP proxy, with or without outer TLS."""

import asyncio
import base64
import contextlib
import os
import re
import socket
import ssl
from collections.abc import AsyncIterator
from typing import Any
from urllib.parse import unquote, urlsplit

import aiohttp
from aiohttp.client_proto import ResponseHandler

from gpushim.carrier import MAX_CARRIED
from grt.errors import LinkError, Transient, Unreachable
from grt.remote.recorder import Route

CONNECT_SECONDS = 20.0

_MAX_PROXY_ANSWER = 16 << 10
_BUSY, _NO_REPLICA = (429, 503), (502, 504)
_NO_LOGIN = (401, 407)  # tinyproxy gives the first for a wrong password


@contextlib.asynccontextmanager
async def dial(route: Route) -> AsyncIterator[aiohttp.ClientWebSocketResponse]:
    # Closing the session drops the connection with no closing handshake, which would be a round trip.
    async with aiohttp.ClientSession(connector=_ProxyConnector(route.proxy) if route.proxy else None) as http:
        yield await _connect(http, route)


async def _connect(http: aiohttp.ClientSession, route: Route) -> aiohttp.ClientWebSocketResponse:
    way_out = "check that `grt serve` runs there"
    try:
        async with asyncio.timeout(CONNECT_SECONDS):
            context = urlsplit(route.url).scheme != "wss" or ssl.create_default_context()
            return await http.ws_connect(route.url, ssl=context, max_msg_size=2 * MAX_CARRIED, autoping=False)
    except TimeoutError:
        cause = f"no answer in {CONNECT_SECONDS:.0f} s"
    except aiohttp.ClientResponseError as error:
        if error.status in _BUSY:
            asked = error.headers.get("Retry-After", "") if error.headers else ""
            seconds = int(asked) if re.fullmatch(r"[0-9]{1,6}", asked) else 1
            raise Transient(f"{route} is busy or not ready", max(seconds, 1)) from None
        if error.status in _NO_REPLICA:
            raise Transient(
                f"cannot reach {route}: its gateway answers HTTP {error.status}; {way_out}"
            ) from None
        cause = f"what answers there is no recorder (HTTP {error.status})"
    except aiohttp.ServerDisconnectedError:
        raise Transient(f"the link to {route} was lost; try again") from None
    except (aiohttp.ClientError, OSError, ValueError) as error:
        root = _root_of(error)
        if isinstance(root, ssl.SSLCertVerificationError):
            cause, way_out = root.verify_message, "check the name, or give its authority in SSL_CERT_FILE"
        elif isinstance(root, ssl.SSLError):
            cause, way_out = "it does not speak TLS", "try ws:// in place of wss://"
        elif isinstance(root, ConnectionResetError | BrokenPipeError):
            raise Transient(f"the link to {route} was lost; try again") from None
        else:
            cause = _describe(root)
    raise Unreachable(f"cannot reach {route}: {cause}; {way_out}")


def _root_of(error: BaseException) -> BaseException:
    return _root_of(error.__cause__) if error.__cause__ else error


def _describe(error: BaseException) -> str:
    if not isinstance(error, OSError):
        return "the connection failed"
    known = error.errno is not None and error.errno > 0
    return (os.strerror(error.errno or 0) if known else error.strerror or "no connection").lower()


class _ProxyConnector(aiohttp.BaseConnector):
    """Always asks by CONNECT. For ws://, aiohttp would send a plain request, which proxies do not upgrade."""

    def __init__(self, proxy: str) -> None:
        super().__init__()
        self._proxy = urlsplit(proxy)

    async def _create_connection(self, req: aiohttp.ClientRequest, *_: Any) -> ResponseHandler:
        loop, proxy = asyncio.get_running_loop(), self._proxy
        try:
            address = (proxy.hostname, proxy.port or 80)
            connection = await asyncio.to_thread(socket.create_connection, address, CONNECT_SECONDS)
        except (OSError, UnicodeError) as error:
            raise Unreachable(
                f"cannot reach the proxy {proxy.hostname}: {_describe(error)}; check it"
            ) from None
        try:
            connection.setblocking(False)
            await self._ask(connection, f"{req.url.host_subcomponent}:{req.port}")
            context, name = (ssl.create_default_context(), req.url.raw_host) if req.is_ssl() else (None, None)
            _transport, handler = await loop.create_connection(
                lambda: ResponseHandler(loop), sock=connection, ssl=context, server_hostname=name
            )
        except BaseException:
            connection.close()
            raise
        return handler

    async def _ask(self, connection: socket.socket, target: str) -> None:
        loop, proxy = asyncio.get_running_loop(), self._proxy
        lines = [f"CONNECT {target} HTTP/1.1", f"Host: {target}"]
        if proxy.username is not None:
            secret = base64.b64encode(unquote(f"{proxy.username}:{proxy.password or ''}").encode())
            lines.append(f"Proxy-Authorization: Basic {secret.decode()}")
        await loop.sock_sendall(connection, "\r\n".join((*lines, "", "")).encode())
        answer = b""
        while b"\r\n\r\n" not in answer and len(answer) < _MAX_PROXY_ANSWER:
            if not (piece := await loop.sock_recv(connection, _MAX_PROXY_ANSWER)):
                break
            answer += piece
        match = re.match(rb"HTTP/1\.[01] (\d{3})", answer)
        if not match:
            raise LinkError(f"what answers at {proxy.hostname} is no HTTP proxy; check its address")
        if (status := int(match[1])) in _NO_LOGIN:
            raise LinkError("the proxy wants a valid password; give it as http://USER:PASSWORD@HOST:PORT")
        if status // 100 != 2:
            way_out = "check that the recorder runs, and that the proxy allows its port"
            raise Unreachable(f"the proxy would not connect to {target} (HTTP {status}); {way_out}")
