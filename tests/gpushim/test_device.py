import contextlib
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpushim import messages
from gpushim.messages import SYNC_CHUNK, Batch, Commit, Ownership, Pages, ProtocolError, Report
from gpushim.page_deltas import SentImage, merged, whole_pages
from gpushim.shim import GpuShim, StrayGpuAccess
from gpuspec.registers import Reg
from replayer.actions import Expect, Read, Write
from replayer.expressions import Op, Slot
from support.loopback import TracedGpu, record, skeleton_of
from support.networks import small_network

quick = settings(derandomize=True, deadline=None, database=None)
SEND, AWAIT = Commit("test", awaited=False), Commit("test", awaited=True)
GPU_ID = 0x60A00002
SKU = TracedGpu().sku


def test_a_later_write_may_name_a_value_that_was_never_reported():
    gpu = TracedGpu()
    shim = GpuShim(gpu, gpu.sku)
    assert shim.execute(Batch(0, [Read(Reg.GPU_ID, 0), SEND])) == []
    assert shim.execute(Batch(0, [Write(Reg.JM_CONFIG, Op("or", Slot(0), 0x10)), SEND])) == []
    assert gpu.trace[-1] == ("write", Reg.JM_CONFIG, GPU_ID | 0x10)


def test_a_report_holds_only_what_is_new():
    shim = GpuShim(TracedGpu(), SKU)
    assert shim.execute(Batch(0, [Read(Reg.GPU_ID, 0), AWAIT])) == [Report(1, {0: GPU_ID}, False)]
    assert shim.execute(Batch(0, [Read(Reg.JS_PRESENT, 1), AWAIT])) == [Report(2, {1: 7}, False)]


@pytest.mark.parametrize("right", [True, False])
def test_a_failed_guard_drops_the_rest_of_its_epoch(right):
    gpu = TracedGpu()
    shim = GpuShim(gpu, gpu.sku)
    guard = Expect(Slot(0), GPU_ID if right else 1)
    replies = shim.execute(Batch(0, [Read(Reg.GPU_ID, 0), guard, Write(Reg.JM_CONFIG, 1), SEND]))
    shim.execute(Batch(0, [Write(Reg.JM_CONFIG, 2), SEND]))
    if right:
        assert (replies, [value for *_, value in gpu.trace]) == ([], [GPU_ID, 1, 2])
    else:
        shim.execute(Batch(1, [Write(Reg.JM_CONFIG, 3), SEND]))
        assert (replies, [value for *_, value in gpu.trace]) == ([Report(1, {0: GPU_ID}, True)], [GPU_ID, 3])


@pytest.mark.parametrize(
    "batch",
    [
        Batch(1, []),
        Batch(0, [Pages(((0, 1),), b"x", raw=True)]),
        Batch(0, [Pages(((0x8000_0000, 2),), b"x", raw=True)]),
        Batch(0, [Pages(((0x8000_0000, 1),), b"x", raw=False)]),
    ],
    ids=["a later epoch", "outside memory", "too little data", "not zstd"],
)
def test_what_cannot_be_carried_out_is_a_protocol_error(batch):
    with pytest.raises(ProtocolError):
        GpuShim(TracedGpu(), SKU).execute(batch)


@pytest.mark.parametrize("handed_over", [True, False])
def test_the_gpu_may_touch_memory_only_while_it_owns_it(handed_over):
    batches = record(skeleton_of(small_network(0)), "md").wire.sent
    shim = GpuShim(TracedGpu(), SKU)
    refusal = pytest.raises(StrayGpuAccess, match="while the CPU owned the memory")
    with contextlib.nullcontext() if handed_over else refusal:
        for batch in batches:
            shim.execute(
                Batch(0, [item for item in batch.items if handed_over or item != Ownership(gpu=True)])
            )


@quick
@given(st.binary(max_size=60), st.integers(0, 200), st.integers(0, 255))
def test_any_bytes_decode_or_are_refused(noise, at, byte):
    honest = messages.encode(Batch(0, [Read(0, 0), Expect(Op("ne", Slot(0), 0), 1), AWAIT]))
    assert messages.decode_from_cloud(honest).items[1] == Expect(Op("ne", Slot(0), 0), 1)
    at %= len(honest)
    for data in (noise, honest[:at], honest[:at] + bytes([byte]) + honest[at + 1 :]):
        for decode in (messages.decode_from_cloud, messages.decode_from_device):
            with contextlib.suppress(ProtocolError):
                assert isinstance(decode(data), messages.FromCloud | messages.FromDevice)


ranges = st.lists(st.tuples(st.integers(0, 9000), st.integers(0, 300)), max_size=6)


@quick
@given(ranges)
def test_merging_keeps_the_same_bytes(some):
    def covered(spans):
        return {address + offset for address, size in spans for offset in range(size)}

    assert covered(merged(some)) == covered(some)
    assert sum(size for _, size in merged(some)) == len(covered(some))
    assert {byte // 4096 for byte in covered(whole_pages(some))} == {byte // 4096 for byte in covered(some)}


@quick
@given(st.lists(st.tuples(st.booleans(), ranges), max_size=6), st.randoms(use_true_random=False))
def test_deltas_carry_memory_both_ways(syncs, rng):
    cloud, device = SentImage(0, 10_000), SentImage(0, 10_000)
    for to_device, some in syncs:
        memory, copy = rng.randbytes(10) * 1000, bytearray(10_000)
        sender, receiver = (cloud, device) if to_device else (device, cloud)
        for pages in sender.pack(
            merged(some), lambda a, n, m=memory: m[a : a + n], raw=False, to_device=to_device
        ):
            for address, data in receiver.unpack(pages, to_device=to_device):
                copy[address : address + len(data)] = data
        assert all(
            copy[address : address + size] == memory[address : address + size] for address, size in some
        )


def test_a_small_change_to_much_memory_is_a_small_delta():
    memory = bytearray(random.Random(0).randbytes(3 * SYNC_CHUNK))
    image = SentImage(0, len(memory))

    def sync():
        packed = image.pack(
            [(0, len(memory))], lambda a, n: bytes(memory[a : a + n]), raw=False, to_device=True
        )
        return [len(pages.data) for pages in packed]

    assert min(sync()) >= SYNC_CHUNK
    memory[12345] ^= 1
    assert sum(sync()) < 500
