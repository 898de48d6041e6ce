"""Where a recording is made: at a given address, or by a recorder started on loopback for the occasion."""

import contextlib
import os
import socket
import threading
from typing import NamedTuple, Self
from urllib.parse import urlsplit

from gpustack import build_folders
from grt.errors import InputError
from grt.home.folder import Home
from grt.tee.child_process import ChildProcess

# Importing aiohttp reads the system's certificates, which is slow and of no use to a recorder.
_NO_PUBLIC_AUTHORITIES = {"SSL_CERT_FILE": os.devnull}


class Route(NamedTuple):
    url: str
    proxy: str | None
    answered: threading.Event  # Set once a recorder has answered, in this recording or an earlier one.

    def __repr__(self) -> str:
        """The proxy's address may hold a password."""
        return f"the recorder at {self.url}{' through the proxy' * bool(self.proxy)}"

    @property
    def round_trips(self) -> int:
        """TCP's handshake, the WebSocket's, and those of the proxy and of outer TLS."""
        return 2 + bool(self.proxy) + (urlsplit(self.url).scheme == "wss")


class RecorderEndpoint:
    """With no `server`, a local one starts on first need and stays until `close`."""

    def __init__(self, home: Home, server: str | None = None, proxy: str | None = None) -> None:
        if proxy and server is None:
            raise InputError("a proxy leads to a recorder elsewhere; name that one too, with --server")
        proxy = os.environ.get("GRT_PROXY", "").strip() if proxy is None and server is not None else proxy
        self._proxy = _checked_proxy(proxy) if proxy else None
        self._home = home
        self._server = None if server is None else _checked_url(server)
        self._local: _LocalRecorder | None = None
        self._answered = threading.Event()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def warm_up(self) -> None:
        """Returns at once, so that other work can overlap a local recorder's start."""
        if self._server is None:
            self._running()

    def url(self) -> str:
        return self._server or self._running().url()

    def route(self) -> Route:
        return Route(self.url(), self._proxy, self._answered)

    def close(self) -> None:
        if self._local:
            self._local.stop()
            self._local = None

    def _running(self) -> "_LocalRecorder":
        if self._local and self._local.spent:
            self.close()
        self._local = self._local or _LocalRecorder(self._home)
        return self._local


class _LocalRecorder:
    def __init__(self, home: Home) -> None:
        home.ensure()
        self._owner = os.getpid()
        self._ready = self._failed = False
        with socket.create_server(("127.0.0.1", 0)) as listener:
            self._port = listener.getsockname()[1]
            fd = listener.fileno()
            self._child = ChildProcess("cloud_recorder", (home.folder, fd), fd, _NO_PUBLIC_AUTHORITIES)

    @property
    def spent(self) -> bool:
        """One that has ended before it was ready still has its reason to give."""
        return self._failed or self._owner != os.getpid() or (self._ready and not self._child.alive)

    def url(self) -> str:
        if not self._ready:
            line = self._child.stdout.readline().decode(errors="replace")
            self._failed = line != "\n"
            if not line:
                raise RuntimeError(f"the local recorder crashed with status {self._child.exit_status()}")
            if self._failed:
                raise InputError(line.strip())
            self._ready = True
        return f"ws://127.0.0.1:{self._port}"

    def stop(self) -> None:
        if not self._ready:  # it has no workers to end yet, and may be in the middle of a long build
            self._child.kill()
            build_folders.remove_abandoned(build_folders.cache_folder())
        self._child.close()


def _checked_proxy(text: str) -> str:
    url = text if "://" in text else f"http://{text}"
    with contextlib.suppress(ValueError):
        parts = urlsplit(url)
        if parts.scheme == "http" and parts.hostname and parts.port != 0 and url.isprintable():
            return url
    # It is not quoted, since it may hold a password.
    raise InputError("the proxy's address is unusable; give one like http://host:3128")


def _checked_url(text: str) -> str:
    url = text if "://" in text else f"ws://{text}"
    if "@" in url:  # errors quote the address
        raise InputError(
            "a recorder's address cannot hold a user or a password; its certificates are the login"
        )
    try:
        parts = urlsplit(url)
        usable = parts.scheme in ("ws", "wss") and parts.hostname and parts.port != 0 and url.isprintable()
    except ValueError:
        usable = False
    if not usable:
        raise InputError(f"{text!r} is not a recorder's address; give one like ws://host:8470")
    return url
