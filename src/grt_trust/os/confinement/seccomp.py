"""A seccomp filter that lists the system calls a process may make, so a kernel's new ones are denied too."""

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
_PRCTLS = (1, 3, 15, 16, 39)  # the signal at the parent's death, threads' names, and questions


class _Word(NamedTuple):
    """A condition on 32 bits of an argument. Both architectures are little-endian."""

    argument: int
    among: tuple[int, ...]
    mask: int = 0xFFFF_FFFF
    high: bool = False


def restrict(forks: bool) -> bool:
    """Says whether it holds."""
    architecture = ARCHITECTURES.get(os.uname().machine)
    if architecture is None or sys.maxsize < 1 << 32:
        return False
    code = ctypes.create_string_buffer(instructions := program(architecture, os.getpid(), forks))
    header = struct.pack("HP", len(instructions) // 8, ctypes.addressof(code))
    try:
        stubborn_thread = syscall(SECCOMP[architecture.column], _SET_FILTER, _ALL_THREADS, header)
    except OSError:
        return False
    return not stubborn_thread and all(map(_is_denied, _probes(architecture, forks)))


def program(architecture: Architecture, pid: int, forks: bool) -> bytes:
    """Classic BPF. A call that is not listed fails, and one made as another architecture is fatal."""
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
    conditional = [(CONDITIONAL[name], words) for name, words in _conditions(pid, forks).items()]
    for numbers, words in (*rules, *conditional):
        if (number := numbers[architecture.column]) is not None:
            body = [*(op for word in words for op in _require(word)), _op(_RETURN, _ALLOW)]
            code += [_op(_IF_EQUAL, number, 0, len(body)), *body]
    return b"".join((*code, _op(_RETURN, _FAIL_WITH | errno.EPERM)))


def _conditions(pid: int, forks: bool) -> dict[str, tuple[_Word, ...]]:
    common = {
        "open": (_Word(1, (0,), _WRITING),),
        "openat": (_Word(2, (0,), _WRITING),),
        "ioctl": (_Word(1, _IOCTLS),),
        "fcntl": (_Word(1, _FCNTLS),),
        "prctl": (_Word(0, _PRCTLS),),
    }
    itself = _Word(0, (0,))
    if not forks:
        thread = _Word(0, (_CLONE_THREAD,), _CLONE_THREAD | _CLONE_NAMESPACES)
        return common | {
            "clone": (thread,),
            "prlimit64": (itself, _Word(2, (0,)), _Word(2, (0,), high=True)),  # only to read its limits
            **dict.fromkeys(("kill", "tgkill"), (_Word(0, (pid,)),)),
        }
    return common | {
        "clone": (_Word(0, (0,), _CLONE_PARENT | _CLONE_NAMESPACES),),
        "prlimit64": (itself,),
        # A connected stream, unlike a datagram socket, can never reach a third party.
        "socketpair": (_Word(0, (_AF_UNIX,)), _Word(1, (_SOCK_STREAM,), _SOCKET_TYPE)),
        # A filter cannot know the forks' ids. From version 6, Landlock keeps signals among them.
        **dict.fromkeys(("fork", "wait4", "kill", "tgkill"), ()),
    }


def _require(word: _Word) -> list[bytes]:
    return [
        _op(_LOAD, _ARGUMENTS_AT + 8 * word.argument + 4 * word.high),
        _op(_AND, word.mask),
        *(_op(_IF_EQUAL, value, len(word.among) - index, 0) for index, value in enumerate(word.among)),
        _op(_RETURN, _FAIL_WITH | errno.EPERM),
    ]


def _op(code: int, value: int, skip_if_true: int = 0, skip_if_false: int = 0) -> bytes:
    return struct.pack("=HBBI", code, skip_if_true, skip_if_false, value)


def _probes(architecture: Architecture, forks: bool) -> list[Callable[[], object]]:
    """Without the filter, each would do nothing, or fail with another error."""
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
