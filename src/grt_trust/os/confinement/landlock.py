"""Restricts a process to reading a list of paths, with Linux's Landlock.

Everything else that the kernel's version of Landlock can control is denied.
"""

import contextlib
import os
import stat
import struct
from collections.abc import Iterable

from grt_trust.os.confinement.linux import StrPath, refuses_to_open, syscall

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_ASK_VERSION = 1
_PATH_BENEATH = 1
_READ_FILE, _READ_FOLDER = 1 << 2, 1 << 3

# How many rights each ABI version has: over files, over TCP, and over other processes.
# The kernel refuses a ruleset that names more.
_RIGHTS = {1: (13, 0, 0), 2: (14, 0, 0), 3: (15, 0, 0), 4: (15, 2, 0), 5: (16, 2, 0), 6: (16, 2, 2)}


def version() -> int:
    """Returns the kernel's Landlock ABI version, or 0 if it has no Landlock."""
    try:
        return syscall(_CREATE_RULESET, 0, 0, _ASK_VERSION)
    except OSError:
        return 0


def restrict(readable: Iterable[StrPath], private: Iterable[StrPath]) -> bool:
    """Allows only reading, and only of `readable`.

    Returns whether that now binds the whole process, and keeps it out of every `private` folder.
    """
    abi = version()
    if not abi:
        return False
    try:
        # Landlock binds only the calling thread, so any other would stay free.
        single_threaded = len(os.listdir("/proc/self/task")) == 1  # noqa: PTH208
        _enforce(readable, _RIGHTS[min(abi, max(_RIGHTS))])
    except OSError:
        return False
    return single_threaded and all(map(refuses_to_open, ("/proc/self/status", "/", *private)))


def _enforce(readable: Iterable[StrPath], rights: tuple[int, int, int]) -> None:
    handled = struct.pack("=3Q", *((1 << count) - 1 for count in rights))
    ruleset = syscall(_CREATE_RULESET, handled, len(handled), 0)
    try:
        for path in readable:
            with contextlib.suppress(FileNotFoundError, NotADirectoryError, PermissionError):
                _allow(ruleset, path)
        syscall(_RESTRICT_SELF, ruleset, 0)
    finally:
        os.close(ruleset)


def _allow(ruleset: int, path: StrPath) -> None:
    fd = os.open(path, os.O_PATH)
    try:
        rights = _READ_FILE | _READ_FOLDER if stat.S_ISDIR(os.fstat(fd).st_mode) else _READ_FILE
        syscall(_ADD_RULE, ruleset, _PATH_BENEATH, struct.pack("=Qi", rights, fd), 0)
    finally:
        os.close(fd)
