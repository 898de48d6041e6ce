"""Keeps a TEE alive from one command to the next, since approvals serve only the TEE that attested.

`python -m grt.tee.keepalive SECONDS LISTENER FD...` holds the TEE's pipes and window, and lends them to one
process of its own user at a time. It ends when a borrower does not give them back, or when nobody comes. The
TEE then finds its stdin closed, and ends too.
"""

import contextlib
import hashlib
import mmap
import os
import socket
import struct
import subprocess
import sys
from typing import TypeVar

from client_tee.protocol.commands import Answer, Command
from grt.errors import InputError, TeeDied
from grt.home.folder import Home
from grt.tee.client import Tee, converse, expect

WAIT_SECONDS = 3600

_GIVEN_BACK = b"k"
_PEER = struct.Struct("iII")
_Expected = TypeVar("_Expected", bound=Answer)


def _address(home: Home, name: str) -> bytes:
    digest = hashlib.sha256(b"%d\0%s\0%s" % (os.getuid(), bytes(home.folder.resolve()), name.encode()))
    return b"\0grt-" + digest.hexdigest().encode()


def _is_own_user(connection: socket.socket) -> bool:
    _, user, _ = _PEER.unpack(connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _PEER.size))
    return bool(user == os.getuid())


def keep(home: Home, name: str, tee: Tee) -> None:
    """Takes over a detached TEE, in place of any that is kept under this name."""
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
    def __init__(self, home: Home, name: str) -> None:
        self._keeper = socket.socket(socket.AF_UNIX)
        descriptors: list[int] = []
        with contextlib.suppress(OSError):
            self._keeper.connect(_address(home, name))
            descriptors = socket.recv_fds(self._keeper, 1, 3)[1] if _is_own_user(self._keeper) else []
        if not descriptors:
            self._keeper.close()
            raise InputError("no TEE is waiting for this job; run `grt job attest`, and get new approvals")
        *self._pipes, window = descriptors
        self.window = memoryview(mmap.mmap(window, 0))
        os.close(window)

    def invoke(self, command: Command, expected: type[_Expected]) -> _Expected:
        if (answer := converse(self._pipes[0], self._pipes[1], command)) is None:
            raise TeeDied("the job's TEE has ended; run `grt job attest`, and get new approvals")
        return expect(answer, expected)

    def give_back(self) -> None:
        with contextlib.suppress(OSError):
            self._keeper.sendall(_GIVEN_BACK)
        self.close()

    def close(self) -> None:
        """Unless it was given back, this ends the TEE."""
        while self._pipes:
            os.close(self._pipes.pop())
        with self._keeper, contextlib.suppress(OSError):
            self._keeper.shutdown(socket.SHUT_WR)
            self._keeper.recv(1)  # by then the keeper has let go of its address, if it is ending


def _lend(listener: socket.socket, descriptors: list[int]) -> None:
    while True:
        with listener.accept()[0] as borrower:
            if _is_own_user(borrower):
                socket.send_fds(borrower, [b"t"], descriptors)
                if borrower.recv(1) != _GIVEN_BACK:
                    return listener.close()


if __name__ == "__main__":
    seconds, own, *lent = map(int, sys.argv[1:])
    if not os.fork():
        os.setsid()
        with contextlib.suppress(OSError), socket.socket(fileno=own) as waiting:
            waiting.settimeout(seconds)
            _lend(waiting, lent)
    os._exit(0)
