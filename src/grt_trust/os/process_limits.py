"""Deals with the resource limits that `ulimit` or a service manager puts on a process.

Some functions choose sizes that fit within the limits. The others word error messages that name the limit
which is in the way.
"""

import bisect
import errno
import mmap
import resource

MIB = 1 << 20

_KIB = 1 << 10
_MEMORY = (resource.RLIMIT_AS, resource.RLIMIT_DATA)
_NAMES = {
    resource.RLIMIT_AS: ("address space", "-v"),
    resource.RLIMIT_DATA: ("data", "-d"),
    resource.RLIMIT_FSIZE: ("the size of a file", "-f"),
}
# Python, numpy and onnx do not load in less, and the C compiler's output does not fit.
_LEAST = {resource.RLIMIT_AS: 768 * MIB, resource.RLIMIT_DATA: 512 * MIB, resource.RLIMIT_FSIZE: 4 * MIB}
_MAP_NORESERVE = 0x4000


def sparse_mapping(size: int, shared: bool = False) -> mmap.mmap:
    """Maps memory that costs nothing until it is touched. Raises OSError."""
    return mmap.mmap(-1, size, flags=(mmap.MAP_SHARED if shared else mmap.MAP_PRIVATE) | _MAP_NORESERVE)


def can_map(size: int, shared: bool = False) -> bool:
    """Returns whether the address space has room for a mapping of this size."""
    try:
        sparse_mapping(size, shared).close()
    except OSError:
        return False
    return True


def fitting_mapping_size(wanted: int, shared: bool = False) -> int:
    """Returns `wanted`, or as many whole MiB as leave a quarter of the free address space for other use."""

    def too_large(mib: int) -> bool:
        return not can_map(mib * MIB * 4 // 3, shared)

    if can_map(wanted * 4 // 3, shared):
        return wanted
    return MIB * max(1, bisect.bisect_left(range(1, wanted // MIB), True, key=too_large))


def fitting_file_size(wanted: int) -> int:
    """Returns `wanted`, or as many whole MiB as a file may have. The limit holds for files in memory too."""
    limit = _limit(resource.RLIMIT_FSIZE)
    return wanted if limit is None or wanted <= limit else limit // MIB * MIB


def unworkable_limit() -> str | None:
    """Returns an error message if a limit is too low for any model, and None otherwise."""
    for kind, least in _LEAST.items():
        limit = _limit(kind)
        if limit is not None and limit < least:
            return f"{_describe(kind)} is too low for grt; raise it to at least {least // MIB} MiB"
    return None


def memory_limits() -> str:
    """Returns a phrase that names the limits on memory that are in force, or "" if there are none."""
    return " and ".join(_describe(kind) for kind in _MEMORY if _limit(kind) is not None)


def address_space_limit() -> str:
    """Returns a phrase that names the limit on address space."""
    return _describe(resource.RLIMIT_AS)


def file_size_limit() -> str:
    """Returns a phrase that names the limit on a file's size."""
    return _describe(resource.RLIMIT_FSIZE)


def out_of_memory() -> str:
    """Returns the error message for running out of memory, which names any limit that is in force."""
    if limits := memory_limits():
        return f"memory ran out under {limits}; raise the limit"
    return "memory ran out; free some, and try again"


def explain_shortage(error: BaseException) -> str | None:
    """Returns a message with the cause and advice if `error` means that a resource ran out, or else None."""
    code = error.errno if isinstance(error, OSError) else None
    if isinstance(error, MemoryError) or code == errno.ENOMEM:
        return out_of_memory()
    if code == errno.EFBIG:
        return f"a file would pass {file_size_limit()}; raise the limit"
    if code == errno.EMFILE:
        return (
            f"the limit of {_limit(resource.RLIMIT_NOFILE)} open files is too low; raise it with `ulimit -n`"
        )
    # The dynamic loader and Python's threads report a lack of memory only in their messages.
    if isinstance(error, ImportError | OSError) and "failed to map segment" in str(error) and memory_limits():
        return out_of_memory()
    if isinstance(error, RuntimeError) and "can't start new thread" in str(error):
        return (
            "no further thread can start; raise the limit on processes (`ulimit -u`) or memory (`ulimit -v`)"
        )
    return None


def _limit(kind: int) -> int | None:
    soft, _ = resource.getrlimit(kind)
    return None if soft == resource.RLIM_INFINITY else soft


def _describe(kind: int) -> str:
    noun, flag = _NAMES[kind]
    if (limit := _limit(kind)) is None:
        return f"the system's limit on {noun}"
    return f"the limit of {_size_text(limit)} on {noun} (`ulimit {flag}`)"


def _size_text(size: int) -> str:
    if size >= MIB:
        return f"{size / MIB:,.1f} MiB"
    if size >= _KIB:
        return f"{size / _KIB:,.1f} KiB"
    return f"{size} bytes"
