"""Builds and installs the seccomp filter that limits a confined process's system calls.

The filter lists the calls that are allowed, so those that a later kernel adds are denied too.
"""

import ctypes
import errno
import os
import struct
import sys
from collections.abc import Callable
from typing import NamedTuple

from grt_trust.os.confinement.linux import syscall
from grt_trust.os.confinement.syscalls import (
    ARCHITECTURES,
    CONDITIONAL,
    FIRST_RECENT,
    HARMLESS,
    PROBED,
    SECCOMP,
    Architecture,
)

_SET_FILTER, _ALL_THREADS = 1, 1
_LOAD, _AND, _IF_EQUAL, _IF_AT_LEAST, _RETURN = 0x20, 0x54, 0x15, 0x35, 0x06
_KILL_PROCESS, _FAIL_WITH, _ALLOW = 0x8000_0000, 0x5_0000, 0x7FFF_0000
_NUMBER_AT, _ARCHITECTURE_AT, _ARGUMENTS_AT = 0, 4, 16

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_CLONE_THREAD, _CLONE_PARENT, _CLONE_NAMESPACES = 0x1_0000, 0x8000, 0x7E02_0000
_AF_UNIX, _SOCK_STREAM, _SOCKET_TYPE = 1, 1, 0xF
_NO_SUCH_PID = 0x7FFF_FFFF

# Left out: typing into a terminal, signals on I/O, and becoming dumpable again.
_IOCTLS = (0x5401, 0x5413, 0x5421, 0x5450, 0x5451)  # TCGETS, TIOCGWINSZ, FIONBIO, FIONCLEX, FIOCLEX
_FCNTLS = (0, 1, 2, 3, 4, 1030, 1033, 1034)  # duplicates, flags and seals
_PRCTLS = (1, 3, 15, 16, 39)  # the signal at the parent's death, threads' names, and queries


class _Condition(NamedTuple):
    """A test that 32 bits of an argument, under a mask, have one of the allowed values.

    Both supported architectures are little-endian.
    """

    argument: int
    allowed: tuple[int, ...]
    mask: int = 0xFFFF_FFFF
    high: bool = False  # whether to test the upper half


def restrict(forks: bool) -> bool:
    """Installs the filter on every thread, and returns whether it is in force. `forks` allows forking."""
    architecture = ARCHITECTURES.get(os.uname().machine)
    if architecture is None or sys.maxsize < (1 << 32):
        return False
    instructions = program(architecture, os.getpid(), forks)
    code = ctypes.create_string_buffer(instructions)
    header = struct.pack("HP", len(instructions) // 8, ctypes.addressof(code))
    try:
        unfiltered_thread = syscall(SECCOMP[architecture.column], _SET_FILTER, _ALL_THREADS, header)
    except OSError:
        return False
    return not unfiltered_thread and all(map(_is_denied, _probes(architecture, forks)))


def program(architecture: Architecture, pid: int, forks: bool) -> bytes:
    """Returns the filter as classic BPF.

    A call that is not listed fails, and one that is made as another architecture kills the process.
    """
    code = [
        _op(_LOAD, _ARCHITECTURE_AT),
        _op(_IF_EQUAL, architecture.audit_id, 1, 0),
        _op(_RETURN, _KILL_PROCESS),
        _op(_LOAD, _NUMBER_AT),
        # The C library falls back on older calls only for ENOSYS. This covers io_uring and all of x32.
        _op(_IF_AT_LEAST, FIRST_RECENT, 0, 1),
        _op(_RETURN, _FAIL_WITH | errno.ENOSYS),
    ]
    rules = [(numbers, ()) for numbers in HARMLESS.values()]
    conditional = [(CONDITIONAL[name], conditions) for name, conditions in _conditions(pid, forks).items()]
    for numbers, conditions in (*rules, *conditional):
        number = numbers[architecture.column]
        if number is not None:
            body = [*(op for condition in conditions for op in _require(condition)), _op(_RETURN, _ALLOW)]
            code += [_op(_IF_EQUAL, number, 0, len(body)), *body]
    return b"".join((*code, _op(_RETURN, _FAIL_WITH | errno.EPERM)))


def _conditions(pid: int, forks: bool) -> dict[str, tuple[_Condition, ...]]:
    """Returns the system calls that are allowed only with certain arguments, with the tests of those."""
    common = {
        "open": (_Condition(1, (0,), _WRITING),),
        "openat": (_Condition(2, (0,), _WRITING),),
        "ioctl": (_Condition(1, _IOCTLS),),
        "fcntl": (_Condition(1, _FCNTLS),),
        "prctl": (_Condition(0, _PRCTLS),),
    }
    own_process = _Condition(0, (0,))
    if not forks:
        thread = _Condition(0, (_CLONE_THREAD,), _CLONE_THREAD | _CLONE_NAMESPACES)
        return common | {
            "clone": (thread,),
            # It may only read its limits: both halves of the pointer to new ones must be zero.
            "prlimit64": (own_process, _Condition(2, (0,)), _Condition(2, (0,), high=True)),
            **dict.fromkeys(("kill", "tgkill"), (_Condition(0, (pid,)),)),
        }
    return common | {
        "clone": (_Condition(0, (0,), _CLONE_PARENT | _CLONE_NAMESPACES),),
        "prlimit64": (own_process,),
        # A connected stream, unlike a datagram socket, can never reach a third party.
        "socketpair": (_Condition(0, (_AF_UNIX,)), _Condition(1, (_SOCK_STREAM,), _SOCKET_TYPE)),
        # A filter cannot know the forks' ids. From version 6, Landlock keeps signals among them.
        **dict.fromkeys(("fork", "wait4", "kill", "tgkill"), ()),
    }


def _require(condition: _Condition) -> list[bytes]:
    """Returns the instructions that fail the call unless the condition holds."""
    offset = _ARGUMENTS_AT + 8 * condition.argument + (4 if condition.high else 0)
    return [
        _op(_LOAD, offset),
        _op(_AND, condition.mask),
        *(
            _op(_IF_EQUAL, value, len(condition.allowed) - index, 0)
            for index, value in enumerate(condition.allowed)
        ),
        _op(_RETURN, _FAIL_WITH | errno.EPERM),
    ]


def _op(code: int, value: int, skip_if_true: int = 0, skip_if_false: int = 0) -> bytes:
    """Encodes one BPF instruction."""
    return struct.pack("=HBBI", code, skip_if_true, skip_if_false, value)


def _probes(architecture: Architecture, forks: bool) -> list[Callable[[], object]]:
    """Returns calls that the filter must deny. Without it, each does nothing or fails with another error."""
    socket, trace = (PROBED[name][architecture.column] for name in ("socket", "process_vm_readv"))
    probes: list[Callable[[], object]] = [
        lambda: os.close(syscall(socket, _AF_UNIX, _SOCK_STREAM, 0)),
        lambda: syscall(trace, os.getpid(), 0, 0, 0, 0, 0),
        lambda: os.execv("", ["nothing"]),
        lambda: os.open("", os.O_WRONLY),
    ]
    return probes if forks else [*probes, lambda: os.kill(_NO_SUCH_PID, 0)]


def _is_denied(attempt: Callable[[], object]) -> bool:
    try:
        attempt()
    except OSError as error:
        return error.errno == errno.EPERM
    return False
