"""Landlock: a list of what may be read. All else that the kernel's version of it covers is denied."""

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

# How many rights each version knows: over files, over TCP, and over other processes. Naming more is an error.
_RIGHTS = {1: (13, 0, 0), 2: (14, 0, 0), 3: (15, 0, 0), 4: (15, 2, 0), 5: (16, 2, 0), 6: (16, 2, 2)}


def version() -> int:
    """0 if the kernel has no Landlock."""
    try:
        return syscall(_CREATE_RULESET, 0, 0, _ASK_VERSION)
    except OSError:
        return 0


def restrict(readable: Iterable[StrPath], private: Iterable[StrPath]) -> bool:
    """Says whether it holds for the whole process, and keeps it out of every `private` folder."""
    if not (known := version()):
        return False
    try:
        alone = len(os.listdir("/proc/self/task")) == 1  # noqa: PTH208 (other threads would stay free)
        _enforce(readable, _RIGHTS[min(known, max(_RIGHTS))])
    except OSError:
        return False
    return alone and all(map(refuses_to_open, ("/proc/self/status", "/", *private)))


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
