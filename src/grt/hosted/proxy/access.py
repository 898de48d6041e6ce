"""Decides who may use the proxy, which speaks for its user and spends that user's budget.

Any page in the user's browser can send requests to loopback. A browser names such a page in `Origin` or marks
it in `Sec-Fetch-Site`, unless the page's own name has been made to resolve to this machine. That name is then
in `Host`.
"""

import hashlib
import hmac
import ipaddress
import re
from collections.abc import Iterable, Mapping

from aiohttp import web

from grt.errors import InputError
from grt.hosted.proxy.errors import ApiError

_KEY = re.compile(r"[!-~]{1,1024}")
_NAME_AND_PORT = r"(\[[0-9a-f:.]+\]|[a-z0-9._-]+)(:[0-9]{1,5})?"
_HOST = re.compile(_NAME_AND_PORT)
_ORIGIN = re.compile(rf"[a-z][a-z0-9+.-]*://{_NAME_AND_PORT}")


def is_loopback(name: str) -> bool:
    """Returns whether a name or an address means this machine, whatever any name server says."""
    try:
        return ipaddress.ip_address(name).is_loopback
    except ValueError:
        return name.lower() == "localhost"


class Access:
    """Without a key, every program on this machine may use the proxy, but no web page outside `origins`."""

    def __init__(self, key: str | None = None, origins: Iterable[str] = ()) -> None:
        if key is not None and not _KEY.fullmatch(key):
            raise InputError("the API key must be 1 to 1,024 ASCII characters without spaces; choose another")
        self._key_digest = None if key is None else _digest(key)
        self._origins = {origin.lower().removesuffix("/") for origin in origins}
        for origin in self._origins:
            if not _ORIGIN.fullmatch(origin):
                raise InputError(f"{origin!r:.80} is not an origin; give one like http://localhost:3000")

    def require_safe_on(self, address: str) -> None:
        if self._key_digest is None and not is_loopback(address):
            raise InputError(
                f"on {address!r}, anyone who reaches this machine could use the model in your name; "
                "give a key, by --api-key-file or $GRT_API_KEY, or listen on 127.0.0.1"
            )

    def is_preflight(self, request: web.Request) -> bool:
        """Returns whether a browser is asking what an allowed page may send. It shows no key for that."""
        return request.method == "OPTIONS" and request.headers.get("Origin") in self._origins

    def check(self, request: web.Request) -> None:
        """Raises ApiError unless the request may be served."""
        headers = request.headers
        site = headers.get("Sec-Fetch-Site", "none")
        from_page = "Origin" in headers or site not in ("none", "same-origin")
        if from_page and headers.get("Origin") not in self._origins:
            advice = "to let in one of your own, start it with --allow-origin"
            raise ApiError(403, "origin_not_allowed", f"the proxy is closed to web pages; {advice}")
        if self._key_digest is None:
            host = _HOST.fullmatch(headers.get("Host", "").lower())
            if not (host and is_loopback(host[1].strip("[]"))):
                advice = "call it 127.0.0.1 or localhost, or start it with an API key"
                raise ApiError(403, "host_not_allowed", f"the proxy does not answer to that name; {advice}")
            return
        scheme, _, key = headers.get("Authorization", "").partition(" ")
        if not (hmac.compare_digest(_digest(key.strip()), self._key_digest) and scheme.lower() == "bearer"):
            message = "the API key is missing or wrong; send the proxy's own, as `Authorization: Bearer KEY`"
            raise ApiError(401, "invalid_api_key", message, headers={"WWW-Authenticate": "Bearer"})

    def cors_headers(self, request: web.Request) -> Mapping[str, str]:
        """Returns the headers that let an allowed page read a response, and none for anyone else."""
        if (origin := request.headers.get("Origin", "")) not in self._origins:
            return {}
        headers = {"Access-Control-Allow-Origin": origin, "Vary": "Origin"}
        if not self.is_preflight(request):
            return headers | {"Access-Control-Expose-Headers": "Retry-After, X-Should-Retry"}
        asked = request.headers.get("Access-Control-Request-Headers", "")
        return headers | {"Access-Control-Allow-Headers": asked, "Access-Control-Max-Age": "600"}


def _digest(key: str) -> bytes:
    """Keys are compared by their digests, so that the time does not even show a key's length."""
    return hashlib.sha256(key.encode(errors="surrogatepass")).digest()
