"""Chooses the recorder for a recording: the one at the user's address, or a local one started on demand.

A local recorder is a child process that listens on loopback. This module also checks the addresses of a
recorder and of a proxy.
"""

import contextlib
import os
import socket
import threading
from typing import NamedTuple, Self
from urllib.parse import urlsplit

from gpustack import build_folders
from grt.errors import InputError
from grt.home.folder import Home
from grt.tee.child_process import ChildProcess, fill_standard_descriptors

# Importing aiohttp reads the system's certificates, which is slow and of no use to a recorder.
_NO_PUBLIC_AUTHORITIES = {"SSL_CERT_FILE": os.devnull}


class Service(NamedTuple):
    """A kind of server that relays a TEE's channel in a WebSocket, as errors speak of it."""

    noun: str
    command: str
    schemes: tuple[str, str]  # without outer TLS, and with it
    port: int  # its usual one
    path: str  # of its WebSocket, by which one kind is not mistaken for another


RECORDER = Service("recorder", "grt serve", ("ws", "wss"), 8470, "")
HOST = Service("host", "grt host", ("http", "https"), 8471, "/channel")


class Route(NamedTuple):
    """A server's address, and the HTTP proxy that leads to it, if any."""

    url: str
    proxy: str | None
    answered: threading.Event  # Set once a recorder has answered, in this recording or an earlier one.
    service: Service = RECORDER

    @classmethod
    def to_host(cls, address: str) -> "Route":
        """Checks the address of a `grt host`, which is reached through any proxy that $GRT_PROXY names."""
        proxy = os.environ.get("GRT_PROXY", "").strip()
        return cls(_server_url(address, HOST), _proxy_url(proxy) if proxy else None, threading.Event(), HOST)

    def url_of(self, path: str) -> str:
        """Returns the address of one of the server's paths, or with "" the server's own."""
        parts = urlsplit(self.url)
        return parts._replace(path=parts.path.rstrip("/") + path).geturl() if path else self.url

    @property
    def has_outer_tls(self) -> bool:
        return urlsplit(self.url).scheme == self.service.schemes[1]

    def __repr__(self) -> str:
        """Describes the route for errors. It omits the proxy's address, which may hold a password."""
        via = " through the proxy" if self.proxy else ""
        return f"the {self.service.noun} at {self.url}{via}"

    @property
    def round_trips(self) -> int:
        """The number of round trips that it takes to open the WebSocket."""
        count = 2  # TCP's handshake, and the WebSocket's upgrade
        if self.proxy:
            count += 1  # CONNECT
        if self.has_outer_tls:
            count += 1  # the handshake of outer TLS
        return count


class RecorderEndpoint:
    """The recorder to use. With no `server`, a local one starts when first needed and runs until `close`."""

    def __init__(self, home: Home, server: str | None = None, proxy: str | None = None) -> None:
        if proxy and server is None:
            raise InputError("a proxy needs a remote recorder to connect to; give its address with --server")
        if proxy is None and server is not None:
            proxy = os.environ.get("GRT_PROXY", "").strip()
        self._proxy = _proxy_url(proxy) if proxy else None
        self._home = home
        self._server = None if server is None else _server_url(server, RECORDER)
        self._local: _LocalRecorder | None = None
        self._answered = threading.Event()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def warm_up(self) -> None:
        """Starts the local recorder, if one is needed, without waiting: other work can overlap its start."""
        if self._server is None:
            self._ensure_local()

    def url(self) -> str:
        """Returns the recorder's address, and first waits for a local one to be ready."""
        return self._server or self._ensure_local().url()

    def route(self) -> Route:
        return Route(self.url(), self._proxy, self._answered)

    def close(self) -> None:
        if self._local:
            self._local.stop()
            self._local = None

    def _ensure_local(self) -> "_LocalRecorder":
        if self._local and self._local.needs_replacing:
            self.close()
        self._local = self._local or _LocalRecorder(self._home)
        return self._local


class _LocalRecorder:
    """A `python -m cloud_recorder` child process."""

    def __init__(self, home: Home) -> None:
        home.ensure()
        self._owner = os.getpid()
        self._ready = False
        self._failed = False
        fill_standard_descriptors()
        with socket.create_server(("127.0.0.1", 0)) as listener:
            self._port = listener.getsockname()[1]
            fd = listener.fileno()
            self._child = ChildProcess("cloud_recorder", (home.folder, fd), fd, _NO_PUBLIC_AUTHORITIES)

    @property
    def needs_replacing(self) -> bool:
        """True if it failed to start, has died since it was ready, or belongs to the process that forked us.

        One that ended before it was ready is kept until `url` has reported the reason.
        """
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


def _proxy_url(text: str) -> str:
    url = text if "://" in text else f"http://{text}"
    with contextlib.suppress(ValueError):
        parts = urlsplit(url)
        if parts.scheme == "http" and parts.hostname and parts.port != 0 and url.isprintable():
            return url
    # The address is not quoted, since it may hold a password.
    raise InputError("the proxy's address is unusable; give one like http://host:3128")


def _server_url(text: str, service: Service) -> str:
    url = text if "://" in text else f"{service.schemes[0]}://{text}"
    if "@" in url:  # other errors quote the address, and would show the password
        raise InputError(
            f"a {service.noun}'s address cannot hold a user or a password; its certificates are the login"
        )
    try:
        parts = urlsplit(url)
        usable = parts.scheme in service.schemes and parts.hostname and parts.port != 0 and url.isprintable()
    except ValueError:
        usable = False
    if not usable:
        example = f"{service.schemes[0]}://host:{service.port}"
        raise InputError(f"{text!r} is not a {service.noun}'s address; give one like {example}")
    return url
