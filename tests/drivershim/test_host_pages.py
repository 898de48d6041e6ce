"""The host's pages may be larger than the GPU's, as on many Arm servers."""

import ctypes
import errno
import mmap

import pytest

from drivershim import trapped_memory
from support.loopback import Snippet, record, skeleton_of
from support.networks import small_network

SIZES = [size for size in (16 << 10, 64 << 10) if size > mmap.PAGESIZE]


def use_host_pages(monkeypatch, page_size):
    """Makes `mprotect` as strict as on such a host. The mapping's own start counts as aligned."""
    real, starts = trapped_memory._libc.mprotect, []

    def mprotect(address, size, protection):
        if size > page_size:  # the whole mapping
            starts.append(address)
        if (address - starts[-1]) % page_size:
            ctypes.set_errno(errno.EINVAL)
            return -1
        return real(address, -(-size // page_size) * page_size, protection)

    monkeypatch.setattr(mmap, "PAGESIZE", page_size)
    monkeypatch.setattr(trapped_memory._libc, "mprotect", mprotect)


@pytest.mark.parametrize("page_size", SIZES)
@pytest.mark.parametrize("mode", ["naive", "pipelined"])
def test_the_recording_and_the_traffic_are_the_same(monkeypatch, mode, page_size):
    skeleton = skeleton_of(small_network(0))
    usual = record(skeleton, mode)
    use_host_pages(monkeypatch, page_size)
    large = record(skeleton, mode)
    assert large.result == usual.result
    assert large.wire.sent == usual.wire.sent


@pytest.mark.parametrize("page_size", SIZES)
def test_a_page_that_is_used_again_beside_an_open_one_is_recorded_alike(monkeypatch, tmp_path, page_size):
    snippet = Snippet(
        tmp_path,
        """
        #include <linux/dma-mapping.h>
        #include <linux/slab.h>
        static dma_addr_t handle;
        static u64 *page(void) { return dma_alloc_attrs(NULL, 4096, &handle, GFP_KERNEL, 0); }
        long reuse(void) {
            u64 *kept = page(), *freed = page();
            dma_addr_t freed_handle = handle;
            dma_alloc_attrs(NULL, 4096, &handle, GFP_KERNEL, DMA_ATTR_NO_KERNEL_MAPPING);
            freed[0] = handle | 0x4c3;
            dma_free_attrs(NULL, 4096, freed, freed_handle, 0);
            kept[511] = 2;
            page()[0] = 4;
            dma_sync_single_for_device(NULL, 0, 0, DMA_TO_DEVICE);
            dma_sync_single_for_cpu(NULL, 0, 0, DMA_FROM_DEVICE);
            return kept[511] + freed[0];
        }
        """,
    )
    usual = snippet.run("reuse", "pipelined").result
    use_host_pages(monkeypatch, page_size)
    assert snippet.run("reuse", "pipelined").result == usual
    assert usual[0] == 6
