"""Files that live only in memory. A Python built for old systems, as conda's is, lacks these calls."""

import ctypes
import fcntl
import os
from enum import IntFlag

_CLOSE_ON_EXEC, _ALLOW_SEALING = 1, 2
_ADD_SEALS = 1033

_libc = ctypes.CDLL(None, use_errno=True)


class FileSeal(IntFlag):
    """What can no longer be done to a file."""

    SEAL = 1
    SHRINK = 2
    GROW = 4
    WRITE = 8


def memory_file(name: str, sealable: bool = False) -> int:
    """Its descriptor. Raises OSError."""
    descriptor: int = _libc.memfd_create(name.encode(), _CLOSE_ON_EXEC | _ALLOW_SEALING * sealable)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


def seal(descriptor: int, seals: FileSeal) -> None:
    fcntl.fcntl(descriptor, _ADD_SEALS, int(seals))
