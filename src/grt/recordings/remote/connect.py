"""Opens a WebSocket to a recorder or a host: directly or through an HTTP proxy, with or without outer TLS.

Outer TLS (`wss://`) ends at a gateway, and is separate from the TEE's own TLS inside the WebSocket. Each way
in which connecting can fail becomes a `LinkError`, whose class says whether another attempt may work.
"""

import asyncio
import contextlib
import os
import ssl
from collections.abc import AsyncIterator, Mapping
from urllib.parse import unquote, urlsplit

import aiohttp
from aiohttp_socks import ProxyConnectionError, ProxyConnector, ProxyError, ProxyType

from cloud_recorder.server.handing_on import request_headers
from gpushim.websocket import MAX_MESSAGE_SIZE
from grt.errors import LinkError, Transient, Unreachable
from grt.recordings.remote.endpoint import Route
from grt.recordings.remote.retries import ConnectionDropped, retry_after

CONNECT_SECONDS = 20.0

# HTTP statuses.
_BUSY = (429, 503)
_NO_REPLICA = (502, 504)
_NO_LOGIN = (401, 407)  # tinyproxy gives the first for a wrong password


@contextlib.asynccontextmanager
async def dial(
    route: Route, held_lists: Mapping[str, int] | None = None
) -> AsyncIterator[aiohttp.ClientWebSocketResponse]:
    """Yields an open WebSocket to the route's server, which sends any revocations newer than `held_lists`."""
    connector = proxy_connector(route.proxy) if route.proxy else None
    # The session closes first, and so drops the connection without the round trip of a closing handshake.
    async with contextlib.AsyncExitStack() as last, aiohttp.ClientSession(connector=connector) as http:
        try:
            socket = await _connect(http, route, request_headers(held_lists or {}))
        except (Unreachable, ConnectionDropped) as error:
            if route.answered.is_set():  # The address is right, so the recorder may be restarting.
                raise Transient(str(error)) from None
            raise
        route.answered.set()
        last.push_async_callback(socket.close)
        yield socket


def proxy_connector(proxy: str) -> ProxyConnector:
    """Returns a connector that always uses CONNECT.

    For ws://, aiohttp itself would send a plain request, which proxies do not upgrade.
    """
    parts = urlsplit(proxy)
    # The library encodes a login as Latin-1, so this makes it send the bytes that the address spells.
    user = unquote(os.fsencode(parts.username or ""), "latin-1")
    password = unquote(os.fsencode(parts.password or ""), "latin-1")
    return ProxyConnector(parts.hostname or "", parts.port or 80, ProxyType.HTTP, user, password)


async def _connect(
    http: aiohttp.ClientSession, route: Route, headers: dict[str, str]
) -> aiohttp.ClientWebSocketResponse:
    advice = f"check that `{route.service.command}` runs there"
    try:
        async with asyncio.timeout(CONNECT_SECONDS):
            return await http.ws_connect(
                route.url_of(route.service.path),
                ssl=ssl.create_default_context()
                if route.has_outer_tls
                else True,  # True is aiohttp's default
                headers=headers,
                max_msg_size=2 * MAX_MESSAGE_SIZE,
                autoping=False,
            )
    except TimeoutError:
        cause = f"no answer in {CONNECT_SECONDS:.0f} s"
    except (ProxyError, ProxyConnectionError) as error:
        raise _proxy_failure(route, error) from None
    except aiohttp.ClientResponseError as error:
        if error.status in _BUSY:
            route.answered.set()
            raise Transient(f"{route} is busy or not ready", retry_after(error.headers or {})) from None
        if error.status in _NO_REPLICA:
            raise ConnectionDropped(
                f"cannot reach {route}: its gateway answers HTTP {error.status}; {advice}"
            ) from None
        cause = f"the server there is not a {route.service.noun} (HTTP {error.status})"
        if path := urlsplit(route.url).path.rstrip("/"):
            advice += f", or leave {path} out of the address"
    except aiohttp.ServerDisconnectedError:
        raise ConnectionDropped(f"the link to {route} was lost; try again") from None
    except (aiohttp.ClientError, OSError, ValueError) as error:
        root = _root_cause(error)
        if isinstance(root, ssl.SSLCertVerificationError):
            cause = root.verify_message
            advice = "check the name, or give its authority in SSL_CERT_FILE"
        elif isinstance(root, ssl.SSLError):
            cause = "it does not speak TLS"
            advice = "try {}:// in place of {}://".format(*route.service.schemes)
        elif isinstance(root, ConnectionResetError | BrokenPipeError):
            raise ConnectionDropped(f"the link to {route} was lost; try again") from None
        else:
            cause = _describe(root)
    raise Unreachable(f"cannot reach {route}: {cause}; {advice}")


def _proxy_failure(route: Route, error: ProxyError | ProxyConnectionError) -> LinkError:
    proxy = urlsplit(route.proxy or "").hostname
    if isinstance(error, ProxyConnectionError):
        return Unreachable(f"cannot reach the proxy {proxy}: {_describe(_root_cause(error))}; check it")
    if error.error_code is None:
        return Unreachable(f"the server at {proxy} is not an HTTP proxy; check its address")
    if error.error_code in _NO_LOGIN:
        return LinkError("the proxy wants a valid password; give it as http://USER:PASSWORD@HOST:PORT")
    return Unreachable(
        f"the proxy would not connect to {urlsplit(route.url).netloc} (HTTP {error.error_code}); "
        f"check that the {route.service.noun} runs, and that the proxy allows its port"
    )


def _root_cause(error: BaseException) -> BaseException:
    return _root_cause(error.__cause__) if error.__cause__ else error


def _describe(error: BaseException) -> str:
    if not isinstance(error, OSError):
        return "the connection failed"
    if error.errno is not None and error.errno > 0:
        return os.strerror(error.errno).lower()
    return (error.strerror or "no connection").lower()  # a failed name lookup has a negative number
