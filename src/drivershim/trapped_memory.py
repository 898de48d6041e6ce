"""Holds the recorder's copy of the GPU's memory, and reports when C code touches it.

Python code reads and writes the memory as a file. The C driver sees it through a mapping whose pages are
protected, so that an access traps into `trap.c`. That is how `drivershim.memory_sync` learns which pages the
driver may have changed. A *host page* is a page of the machine that runs this code.
"""

import ctypes
import mmap
import os
from importlib import resources

from grt_trust.os.memory_files import memory_file

TRAP_OP = 64  # the host call that `trap.c` makes

_PROT_NONE = 0
_SCAN_SIZE = 1 << 16
_PUNCH_HOLE_KEEPING_SIZE = 3
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mprotect.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
_libc.fallocate.argtypes = (ctypes.c_int, ctypes.c_int, ctypes.c_int64, ctypes.c_int64)


def trap_sources() -> dict[str, str]:
    """Returns the C source of the trap handler, by file name. It must be linked with the driver."""
    return {"shim/trap.c": resources.files("drivershim").joinpath("trap.c").read_text()}


class TrappedMemory:
    """GPU memory in a sparse file, so that untouched parts, such as a model's weights, cost nothing."""

    def __init__(self, base: int, size: int) -> None:
        self._base = base
        self._size = size
        self._host_page_size = mmap.PAGESIZE
        self._file = memory_file("gpu-memory")
        os.ftruncate(self._file, size)
        self._mapping = mmap.mmap(self._file, size)
        self.cpu_address = ctypes.addressof(ctypes.c_char.from_buffer(self._mapping))
        self._library: ctypes.CDLL | None = None
        _raise_on_error(_libc.mprotect(self.cpu_address, size, _PROT_NONE))

    def trap_accesses_of(self, library: ctypes.CDLL) -> None:
        """Installs the trap handler that is linked into the driver's `library`."""
        self._library = library
        library.grt_trap_install(ctypes.c_size_t(self.cpu_address), ctypes.c_size_t(self._size))

    def read(self, address: int, size: int) -> bytes:
        return os.pread(self._file, size, address - self._base)

    def write(self, address: int, data: bytes | memoryview) -> None:
        os.pwrite(self._file, data, address - self._base)

    def zero(self, address: int, size: int) -> None:
        if size:
            _raise_on_error(_libc.fallocate(self._file, _PUNCH_HOLE_KEEPING_SIZE, address - self._base, size))

    def holds_data(self, address: int, size: int) -> bool:
        """Returns whether any byte of the range is not zero. The file's holes are skipped unread."""
        offset = address - self._base
        end = offset + size
        while offset < end:
            try:
                offset = os.lseek(self._file, offset, os.SEEK_DATA)
            except OSError:  # only a hole follows
                return False
            if offset >= end:
                return False
            if os.pread(self._file, min(_SCAN_SIZE, end - offset), offset).strip(b"\0"):
                return True
            offset += _SCAN_SIZE
        return False

    def host_page(self, address: int) -> tuple[int, int]:
        """Returns the address and size of the host page around `address`.

        That is the least that can be protected, and it may hold several of the GPU's pages.
        """
        offset = (address - self._base) // self._host_page_size * self._host_page_size
        return self._base + offset, min(self._host_page_size, self._size - offset)

    def set_trapping(self, host_page: int, trapping: bool) -> None:
        protection = _PROT_NONE if trapping else mmap.PROT_READ | mmap.PROT_WRITE
        _raise_on_error(
            _libc.mprotect(self.cpu_address + host_page - self._base, self._host_page_size, protection)
        )

    def close(self) -> None:
        """Removes the trap handler and frees the memory. Call it before the library is unloaded."""
        if self._library:
            self._library.grt_trap_remove()
        self._mapping.close()
        os.close(self._file)


def _raise_on_error(result: int) -> None:
    if result:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
