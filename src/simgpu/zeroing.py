"""Zeroes a part of a lazily backed mapping, in a time that follows how much of it has been used.

A page that holds data is overwritten, which is several times quicker than to drop it and fault it in again.
All the others go back to Linux, so an untouched one stays untouched. Either way the page reads as zeros, so
the guess at which is which affects only the speed.
"""

import ctypes
import mmap

import numpy as np
from numpy.typing import NDArray

_libc = ctypes.CDLL(None)
_libc.mincore.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_void_p)


def zero(mapping: mmap.mmap, start: int, end: int, page_size: int, discard: int) -> None:
    """Zeroes `mapping[start:end]`. `discard` is the advice after which its pages read as zeros."""
    data = np.frombuffer(mapping, np.uint8, end - start, start)
    head = min(-data.ctypes.data % page_size, len(data))
    tail = len(data) - (len(data) - head) % page_size
    data[:head] = data[tail:] = 0
    if head == tail:
        return
    pages = data[head:tail].view(np.uint64).reshape(-1, page_size // 8)
    used = _seem_used(pages)
    pages[used] = 0
    firsts, stops = np.append(0, used + 1), np.append(used, len(pages))
    gaps = firsts < stops
    for first, stop in zip(firsts[gaps].tolist(), stops[gaps].tolist(), strict=True):
        mapping.madvise(discard, start + head + first * page_size, (stop - first) * page_size)


def _seem_used(pages: NDArray[np.uint64]) -> NDArray[np.intp]:
    """Returns the numbers of the pages that are in RAM and do not start with zeros."""
    in_ram = np.zeros(pages.nbytes // mmap.PAGESIZE, np.bool_)
    _libc.mincore(pages.ctypes.data, pages.nbytes, in_ram.ctypes.data)  # If it fails, none seems used.
    resident = np.flatnonzero(in_ram[:: len(in_ram) // len(pages)])
    return resident[np.flatnonzero(pages[resident, 0])]
