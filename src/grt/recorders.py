"""Where a recording is made: at a given address, or by a recorder started on loopback for the occasion."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from urllib.parse import urlsplit

from grt.errors import InputError
from grt.home import Home

_STOP_SECONDS = 5.0
# Importing aiohttp reads the system's certificates, which is slow and of no use to a recorder.
_NO_PUBLIC_AUTHORITIES = {"SSL_CERT_FILE": os.devnull}


def server_url(text: str) -> str:
    url = text if "://" in text else f"ws://{text}"
    try:
        parts = urlsplit(url)
        usable = parts.scheme in ("ws", "wss") and parts.hostname and parts.port != 0 and url.isprintable()
    except ValueError:
        usable = False
    if not usable:
        raise InputError(f"{text!r} is not a recorder's address; give one like ws://host:8470")
    return url


@contextlib.contextmanager
def recorder(home: Home, server: str | None) -> Iterator[Callable[[], str]]:
    """Yields a function that gives the address once the recorder is ready, so work can overlap its start."""
    if server is not None:
        url = server_url(server)
        yield lambda: url
        return
    local = _LocalRecorder(home)
    try:
        yield local.url
    finally:
        local.stop()


class _LocalRecorder:
    def __init__(self, home: Home) -> None:
        home.ensure()
        self._ready = False
        # Ours to remove, since a build that is cut short cannot clean up after itself.
        self._scratch = tempfile.TemporaryDirectory(prefix="grt-recorder-", ignore_cleanup_errors=True)
        with socket.create_server(("127.0.0.1", 0)) as listener:
            self._port = listener.getsockname()[1]
            # Its own session, so that a Ctrl-C reaches only us. It ends when its stdin closes.
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "cloud_recorder", home.folder, str(listener.fileno())],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                pass_fds=[listener.fileno()],
                start_new_session=True,
                env=os.environ | _NO_PUBLIC_AUTHORITIES | {"TMPDIR": self._scratch.name},
            )

    def url(self) -> str:
        if not self._ready and self._process.stdout:
            line = self._process.stdout.readline().decode(errors="replace")
            if not line:
                raise RuntimeError(f"the local recorder crashed with status {self._process.wait()}")
            if line.strip():
                raise InputError(line.strip())
            self._ready = True
        return f"ws://127.0.0.1:{self._port}"

    def stop(self) -> None:
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                if self._ready:  # then it has workers to end
                    self._process.communicate(timeout=_STOP_SECONDS)
        finally:
            if self._process.poll() is None:
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.communicate()
            self._scratch.cleanup()
