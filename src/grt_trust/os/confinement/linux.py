"""Wraps the Linux system calls that confinement needs and Python does not offer. A failure raises OSError."""

import ctypes
import os
import signal

StrPath = str | os.PathLike[str]

_SET_PDEATHSIG = 1

_libc = ctypes.CDLL(None, use_errno=True)
_libc.syscall.restype = ctypes.c_long


def syscall(number: int, *arguments: int | bytes) -> int:
    """Makes a system call by its number, and returns its result. Bytes are passed by address."""
    values = (value if isinstance(value, bytes) else ctypes.c_long(value) for value in (number, *arguments))
    return _checked(_libc.syscall(*values))


def prctl(option: int, first: int = 0, second: int | bytes = 0) -> int:
    third = second if isinstance(second, bytes) else ctypes.c_ulong(second)
    return _checked(_libc.prctl(option, ctypes.c_ulong(first), third, ctypes.c_ulong(0), ctypes.c_ulong(0)))


def die_with_parent() -> None:
    """Has the kernel kill this process when its parent ends."""
    prctl(_SET_PDEATHSIG, signal.SIGKILL)


def refuses_to_open(path: StrPath) -> bool:
    """Returns whether opening the path for reading fails."""
    try:
        os.close(os.open(path, os.O_RDONLY))
    except OSError:
        return True
    return False


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result
