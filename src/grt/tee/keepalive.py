"""Keeps a TEE alive from one command to the next, since approvals serve only the TEE that attested.

`grt job attest` calls `keep`, which starts this module as a background process, the keeper. That holds the
TEE's pipes and window, and lends them over a Unix socket to one process of the same user at a time. `grt job
run` borrows them as an `AttachedTee`. The keeper ends when a borrower does not give them back, or when nobody
comes for an hour. The TEE then finds its stdin closed, and ends too.
"""

import contextlib
import hashlib
import mmap
import os
import socket
import struct
import subprocess
import sys

from client_tee.protocol.commands import Command
from grt.errors import InputError, TeeDied
from grt.home.folder import Home
from grt.tee.client import Tee
from grt.tee.connection import ExpectedAnswer, expect, round_trip
from grt.tee.free_memory import require_room_for

WAIT_SECONDS = 3600

_LENT, _GIVEN_BACK = b"t", b"k"
_PEER_CREDENTIALS = struct.Struct("iII")  # The process, user and group ids.


def _address(home: Home, name: str) -> bytes:
    """Returns a socket address in Linux's abstract namespace, which leaves no file behind."""
    digest = hashlib.sha256(b"%d\0%s\0%s" % (os.getuid(), bytes(home.folder.resolve()), name.encode()))
    return b"\0grt-" + digest.hexdigest().encode()


def _is_own_user(connection: socket.socket) -> bool:
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _PEER_CREDENTIALS.size)
    _, user, _ = _PEER_CREDENTIALS.unpack(credentials)
    return bool(user == os.getuid())


def keep(home: Home, name: str, tee: Tee) -> None:
    """Hands a detached TEE to a new keeper. Any TEE that was kept under this name is ended first."""
    with contextlib.suppress(InputError):
        AttachedTee(home, name).close()
    with socket.socket(socket.AF_UNIX) as listener:
        try:
            listener.bind(_address(home, name))
        except OSError:
            raise InputError("another process is attesting this job; wait for it, and try again") from None
        listener.listen()
        descriptors = [listener.fileno(), *tee.descriptors]
        null = subprocess.DEVNULL
        command = [sys.executable, "-P", "-m", __name__, *map(str, (WAIT_SECONDS, *descriptors))]
        subprocess.run(command, stdin=null, stdout=null, stderr=null, pass_fds=descriptors, check=True)
    tee.disown()


class AttachedTee:
    """A `TeeConnection` to the TEE that a keeper holds under this name."""

    def __init__(self, home: Home, name: str) -> None:
        self._keeper = socket.socket(socket.AF_UNIX)
        descriptors: list[int] = []
        with contextlib.suppress(OSError):
            self._keeper.connect(_address(home, name))
            if _is_own_user(self._keeper):
                _, descriptors, _, _ = socket.recv_fds(self._keeper, len(_LENT), maxfds=3)
        if not descriptors:
            self._keeper.close()
            raise InputError("no TEE is waiting for this job; run `grt job attest`, and get new approvals")
        *self._pipes, window_fd = descriptors
        self.window = memoryview(mmap.mmap(window_fd, 0))
        os.close(window_fd)

    def invoke(self, command: Command, expected: type[ExpectedAnswer]) -> ExpectedAnswer:
        answer = round_trip(self._pipes[0], self._pipes[1], command)
        if answer is None:
            raise TeeDied("the job's TEE has ended; run `grt job attest`, and get new approvals")
        return expect(answer, expected)

    def require_room(self, weight_bytes: int) -> None:
        require_room_for(weight_bytes)

    def give_back(self) -> None:
        """Closes this connection, and leaves the TEE waiting for the next command."""
        with contextlib.suppress(OSError):
            self._keeper.sendall(_GIVEN_BACK)
        self.close()

    def close(self) -> None:
        """Ends the TEE, unless it has been given back."""
        while self._pipes:
            os.close(self._pipes.pop())
        with self._keeper, contextlib.suppress(OSError):
            self._keeper.shutdown(socket.SHUT_WR)
            self._keeper.recv(1)  # This waits until a keeper that is ending has released its address.


def _lend_until_not_returned(listener: socket.socket, descriptors: list[int]) -> None:
    while True:
        borrower, _ = listener.accept()
        with borrower:
            if _is_own_user(borrower):
                try:
                    socket.send_fds(borrower, [_LENT], descriptors)
                except BrokenPipeError:  # It was interrupted while it waited for its turn.
                    continue
                if borrower.recv(1) != _GIVEN_BACK:
                    listener.close()
                    return


if __name__ == "__main__":
    timeout, listener_fd, *tee_fds = map(int, sys.argv[1:])
    if not os.fork():  # The parent exits at once, so that `keep` returns.
        os.setsid()
        with contextlib.suppress(OSError), socket.socket(fileno=listener_fd) as listening:
            listening.settimeout(timeout)
            _lend_until_not_returned(listening, tee_fds)
    os._exit(0)
