"""Creates and seals files that live only in memory (Linux's memfd).

It calls the C library directly, because a Python that is built for old systems, as conda's is, lacks
`os.memfd_create` and the constants for seals.
"""

import ctypes
import fcntl
import os
from enum import IntFlag

_CLOSE_ON_EXEC, _ALLOW_SEALING = 1, 2
_ADD_SEALS = 1033

_libc = ctypes.CDLL(None, use_errno=True)


class FileSeal(IntFlag):
    """An operation that a seal forbids on a memory file. SEAL forbids adding more seals."""

    SEAL = 1
    SHRINK = 2
    GROW = 4
    WRITE = 8


def memory_file(name: str, sealable: bool = False) -> int:
    """Creates an empty file in memory, and returns its descriptor. Raises OSError."""
    flags = (_CLOSE_ON_EXEC | _ALLOW_SEALING) if sealable else _CLOSE_ON_EXEC
    descriptor: int = _libc.memfd_create(name.encode(), flags)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


def seal(descriptor: int, seals: FileSeal) -> None:
    """Forbids these operations for good, on a file that was created as `sealable`."""
    fcntl.fcntl(descriptor, _ADD_SEALS, int(seals))
