"""Zeroing parts of the secure memory, and what that costs."""

import ctypes
import mmap
import os

import numpy as np
import pytest

from grt_trust.os.memory_files import memory_file
from simgpu.memory import BASE, PhysicalMemory

MIB = 1 << 20


def resident(memory):
    """Returns the bytes of the memory that are in RAM."""
    flags = np.zeros(memory.size // mmap.PAGESIZE, np.uint8)
    start = np.frombuffer(memory.mapping, np.uint8).ctypes.data
    arguments = ctypes.c_void_p(start), ctypes.c_size_t(memory.size), ctypes.c_void_p(flags.ctypes.data)
    assert ctypes.CDLL(None).mincore(*arguments) == 0
    return int(flags.sum()) * mmap.PAGESIZE


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("sparse", [False, True])
def test_exactly_the_range_is_zeroed(shared, sparse):
    rng, size, released = np.random.default_rng(0), 12 * MIB, []
    with os.fdopen(memory_file("test"), "r+b") as file:
        file.truncate(size)
        memory = PhysicalMemory(
            size, lambda *extent: released.append(extent), file.fileno() if shared else None
        )
    data = np.frombuffer(memory.mapping, np.uint8)
    for start, end in [
        (0, size),
        (5, 5),
        (70, 900),
        (64, 2 * MIB + 64),
        (4097, size - 1),
        (2 * MIB, 9 * MIB),
    ]:
        expected = np.zeros(size, np.uint8)
        # Some pages start with data, some hold it only further in, and some hold none.
        places = [*rng.integers(size, size=900), *rng.integers(size // 4096, size=900) * 4096]
        places += [place % size for place in (start - 1, start, end - 1, end, 4 * MIB)]
        memory.scrub()
        data[places] = expected[places] = 7
        memory.zero(BASE + start, end - start, sparse)
        expected[start:end] = 0
        assert np.array_equal(data, expected)
        assert released[-1] == (BASE + start, end - start), "an engine's copy must be dropped too"
    with pytest.raises(ValueError, match="outside"):
        memory.zero(BASE + 1, size)


def test_a_cache_holds_only_the_pages_that_its_last_use_touched():
    memory = PhysicalMemory(512 * MIB, lambda *_: None)
    heads = np.frombuffer(memory.mapping, np.uint8).reshape(512, MIB)
    memory.zero(BASE, memory.size, sparse=True)
    assert resident(memory) == 0
    for pages in (4, 1):
        heads[:, : pages * mmap.PAGESIZE] = 1
        memory.zero(BASE, memory.size, sparse=True)
        assert resident(memory) == len(heads) * pages * mmap.PAGESIZE
