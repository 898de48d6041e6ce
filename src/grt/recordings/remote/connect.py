"""Opens the WebSocket to a recorder: directly or through an HTTP proxy, with or without outer TLS."""

import asyncio
import contextlib
import os
import ssl
from collections.abc import AsyncIterator
from urllib.parse import unquote, urlsplit

import aiohttp
from aiohttp_socks import ProxyConnectionError, ProxyConnector, ProxyError, ProxyType

from gpushim.websocket import MAX_CARRIED
from grt.errors import LinkError, Transient, Unreachable
from grt.recordings.remote.endpoint import Route
from grt.recordings.remote.retries import Dropped, retry_after

CONNECT_SECONDS = 20.0

_BUSY, _NO_REPLICA = (429, 503), (502, 504)
_NO_LOGIN = (401, 407)  # tinyproxy gives the first for a wrong password


@contextlib.asynccontextmanager
async def dial(route: Route) -> AsyncIterator[aiohttp.ClientWebSocketResponse]:
    # Closing the session drops the connection with no closing handshake, which would be a round trip.
    async with aiohttp.ClientSession(connector=_through(route.proxy) if route.proxy else None) as http:
        try:
            socket = await _connect(http, route)
        except (Unreachable, Dropped) as error:
            if route.answered.is_set():  # The address is right, so the recorder may be restarting.
                raise Transient(str(error)) from None
            raise
        route.answered.set()
        yield socket


def _through(proxy: str) -> ProxyConnector:
    """Always asks by CONNECT. For ws://, aiohttp would send a plain request, which proxies do not upgrade."""
    parts = urlsplit(proxy)
    # The library encodes a login as Latin-1, so this makes it send the bytes that the address spells.
    user, password = (
        unquote(os.fsencode(text or ""), "latin-1") for text in (parts.username, parts.password)
    )
    return ProxyConnector(parts.hostname or "", parts.port or 80, ProxyType.HTTP, user, password)


async def _connect(http: aiohttp.ClientSession, route: Route) -> aiohttp.ClientWebSocketResponse:
    way_out = "check that `grt serve` runs there"
    try:
        async with asyncio.timeout(CONNECT_SECONDS):
            context = urlsplit(route.url).scheme != "wss" or ssl.create_default_context()
            return await http.ws_connect(route.url, ssl=context, max_msg_size=2 * MAX_CARRIED, autoping=False)
    except TimeoutError:
        cause = f"no answer in {CONNECT_SECONDS:.0f} s"
    except (ProxyError, ProxyConnectionError) as error:
        raise _proxy_failure(route, error) from None
    except aiohttp.ClientResponseError as error:
        if error.status in _BUSY:
            route.answered.set()
            raise Transient(f"{route} is busy or not ready", retry_after(error.headers or {})) from None
        if error.status in _NO_REPLICA:
            raise Dropped(
                f"cannot reach {route}: its gateway answers HTTP {error.status}; {way_out}"
            ) from None
        cause = f"what answers there is no recorder (HTTP {error.status})"
    except aiohttp.ServerDisconnectedError:
        raise Dropped(f"the link to {route} was lost; try again") from None
    except (aiohttp.ClientError, OSError, ValueError) as error:
        root = _root_of(error)
        if isinstance(root, ssl.SSLCertVerificationError):
            cause, way_out = root.verify_message, "check the name, or give its authority in SSL_CERT_FILE"
        elif isinstance(root, ssl.SSLError):
            cause, way_out = "it does not speak TLS", "try ws:// in place of wss://"
        elif isinstance(root, ConnectionResetError | BrokenPipeError):
            raise Dropped(f"the link to {route} was lost; try again") from None
        else:
            cause = _describe(root)
    raise Unreachable(f"cannot reach {route}: {cause}; {way_out}")


def _proxy_failure(route: Route, error: ProxyError | ProxyConnectionError) -> LinkError:
    proxy = urlsplit(route.proxy or "").hostname
    if isinstance(error, ProxyConnectionError):
        return Unreachable(f"cannot reach the proxy {proxy}: {_describe(_root_of(error))}; check it")
    if error.error_code is None:
        return Unreachable(f"what answers at {proxy} is no HTTP proxy; check its address")
    if error.error_code in _NO_LOGIN:
        return LinkError("the proxy wants a valid password; give it as http://USER:PASSWORD@HOST:PORT")
    return Unreachable(
        f"the proxy would not connect to {urlsplit(route.url).netloc} (HTTP {error.error_code}); "
        "check that the recorder runs, and that the proxy allows its port"
    )


def _root_of(error: BaseException) -> BaseException:
    return _root_of(error.__cause__) if error.__cause__ else error


def _describe(error: BaseException) -> str:
    if not isinstance(error, OSError):
        return "the connection failed"
    known = error.errno is not None and error.errno > 0
    return (os.strerror(error.errno or 0) if known else error.strerror or "no connection").lower()
