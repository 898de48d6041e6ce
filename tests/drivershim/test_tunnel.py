"""Small drivers over the tunnel."""

import pytest

from drivershim.memory_sync import StrayAccess
from gpushim.messages import Commit, Fetch, Pages
from gpushim.modes import MODES
from gpuspec.registers import Reg
from replayer.actions import Expect, Poll, Read, Write, WriteMemory
from replayer.expressions import Op, Slot
from support.loopback import Snippet, TracedGpu
from support.ports import PRELUDE

SOURCE = """
#include <linux/jiffies.h>

#define GPU_ID 0x0
#define GPU_STATUS 0x34
#define LATEST_FLUSH 0x38
#define JM_CONFIG 0xf00
#define SHADER_CONFIG 0xf04

static DEFINE_SPINLOCK(lock);
static struct { u32 quirks, flush_id; } dev;

long data_dependency(void)
{
	dev.quirks = rd(GPU_ID) | 0x10;
	wr(JM_CONFIG, dev.quirks);
	wr(SHADER_CONFIG, rd(JM_CONFIG) >> 4);
	return 0;
}

long control_dependency(void)
{
	u32 id = rd(GPU_ID);

	if (id == 0x60a00002)
		wr(JM_CONFIG, 1);
	else
		wr(JM_CONFIG, 2);
	printk("id %x\\n", id);
	return 0;
}

long pass_on(void)
{
	for (int i = 0; i < 10; i++) {
		dev.flush_id = rd(LATEST_FLUSH);
		spin_lock(&lock);
		wr(JM_CONFIG, dev.flush_id);
		spin_unlock(&lock);
	}
	return 0;
}

long wait_for_status(void)
{
	int max = 1000;

	wr(SHADER_CONFIG, 1);
	while (!rd(GPU_STATUS) && --max)
		;
	wr(JM_CONFIG, max);
	if (!max)
		return 0;
	return 1;
}

static long wait_by_the_clock(unsigned int offset)
{
	unsigned long end = jiffies + msecs_to_jiffies(3);

	while (!rd(offset) && time_before(jiffies, end))
		udelay(100);
	return time_before(jiffies, end);
}

long in_time(void) { return wait_by_the_clock(GPU_ID); }
long too_late(void) { return wait_by_the_clock(GPU_STATUS); }

long unpredictable(void)
{
	long set = 0;

	for (int i = 0; i < 300; i++)
		if (rd(GPU_STATUS))
			wr(JM_CONFIG, ++set);
	return set;
}

static long touch(bool while_lent, bool writing)
{
	dma_addr_t handle;
	volatile u64 *page = dma_alloc_attrs(NULL, 4096, &handle, GFP_KERNEL, 0);
	long seen = 0;

	page[3] = 42;
	dma_sync_single_for_device(NULL, handle, 4096, DMA_BIDIRECTIONAL);
	wr(JM_CONFIG, 1);
	if (!while_lent)
		dma_sync_single_for_cpu(NULL, handle, 4096, DMA_BIDIRECTIONAL);
	if (writing)
		page[4] = 43;
	else
		seen = page[3];
	return seen;
}

long own_read(void) { return touch(false, false); }
long own_write(void) { return touch(false, true); }
long stray_read(void) { return touch(true, false); }
long stray_write(void) { return touch(true, true); }

long read_write_back(void)
{
	dma_addr_t table_at, ring_at;
	u64 *table = dma_alloc_attrs(NULL, 4096, &table_at, GFP_KERNEL, 0);
	volatile u64 *ring = dma_alloc_attrs(NULL, 4096, &ring_at, GFP_KERNEL, DMA_ATTR_WRITE_COMBINE);

	table[0] = ring_at | 0x443 | 1ULL << 54;
	ring[1] = 5;
	dma_sync_single_for_device(NULL, ring_at, 4096, DMA_BIDIRECTIONAL);
	wr(SHADER_CONFIG, ring_at);
	dma_sync_single_for_cpu(NULL, ring_at, 4096, DMA_BIDIRECTIONAL);
	return ring[0] + ring[1];
}
"""


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    return Snippet(tmp_path_factory.mktemp("driver"), PRELUDE + SOURCE)


def sent(outcome, kind):
    return [item for batch in outcome.wire.sent for item in batch.items if isinstance(item, kind)]


def test_listing_1a_is_one_commit_with_symbolic_writes(driver):
    outcome = driver.run("data_dependency", "md")
    assert len(sent(outcome, Commit)) == 1
    assert sent(outcome, Write)[0] == Write(Reg.JM_CONFIG, Op("or", Slot(0), 0x10))
    assert outcome.wire.gpu.trace[-1] == ("write", Reg.SHADER_CONFIG, 0x60A0001)
    assert driver.run("data_dependency", "m").stats.reports == 4


def test_listing_1b_commits_at_its_branch_until_it_can_be_predicted(driver):
    history, waits = b"", []
    for _ in range(4):
        outcome = driver.run("control_dependency", "mds", history=history)
        history = outcome.history
        waits.append(outcome.stats.reports)
        assert outcome.result[1] == (Read(Reg.GPU_ID, expect=0x60A00002), Write(Reg.JM_CONFIG, 1))
    assert waits == [2, 2, 2, 1], "three equal outcomes make a prediction"


def test_after_a_wrong_prediction_only_the_right_branch_shows(driver):
    history = driver.run("control_dependency", "pipelined").history
    outcome = driver.run("control_dependency", "pipelined", gpu=TracedGpu("g52-mp2"), history=history)
    assert [write.value for write in sent(outcome, Write)] == [1, 2], "the cloud did run ahead wrongly"
    assert outcome.wire.gpu.trace == [("read", Reg.GPU_ID, 0x72120000), ("write", Reg.JM_CONFIG, 2)]
    assert outcome.result[2] == ["id 72120000"]


def test_a_value_that_is_only_passed_on_never_comes_back_in_pipelined(driver):
    assert driver.run("pass_on", "pipelined").stats.reports == 1
    assert driver.run("pass_on", "md").stats.reports == 20


class _LateGpu(TracedGpu):
    """Its status changes after some reads, in a way that the device does not know to wait for."""

    def __init__(self, reads):
        super().__init__()
        self._reads = reads

    def read(self, register):
        super().read(register)
        return int(len(self.trace) > self._reads)


def test_listing_2_is_offloaded_and_its_predicate_predicted(driver):
    history = driver.run("wait_for_status", "pipelined", gpu=_LateGpu(50)).history
    offloaded = driver.run("wait_for_status", "pipelined", gpu=_LateGpu(90), history=history)
    blocking = driver.run("wait_for_status", "md", gpu=_LateGpu(90))
    assert (offloaded.stats.reports, offloaded.stats.mispredictions) == (1, 0)
    assert blocking.stats.reports > 80
    assert offloaded.wire.gpu.trace == blocking.wire.gpu.trace
    assert offloaded.result == blocking.result
    assert [type(action) for action in offloaded.result[1]] == [Write, Poll, Write, Expect]


@pytest.mark.parametrize("mode", ["m", "pipelined"])
@pytest.mark.parametrize("function, result", [("in_time", 1), ("too_late", 0)])
def test_the_clock_shows_afterwards_that_a_poll_has_timed_out(driver, mode, function, result):
    value, actions, _ = driver.run(function, mode).result
    assert (value, type(actions[0])) == (result, Poll)


@pytest.mark.parametrize("chance", [0.1, 0.5])
def test_a_site_that_keeps_mispredicting_stops_being_predicted(driver, chance):
    class Coin(TracedGpu):
        def read(self, register):
            return int(self.clock.random.random() < chance)

    first = driver.run("unpredictable", "pipelined", gpu=Coin(seed=1))
    second = driver.run("unpredictable", "pipelined", gpu=Coin(seed=2), history=first.history)
    assert 1 <= first.stats.mispredictions <= 7
    assert second.stats.mispredictions == 0
    assert 0 < first.result[0] == driver.run("unpredictable", "m", gpu=Coin(seed=1)).result[0] < 300


@pytest.mark.parametrize("mode", MODES)
def test_a_stray_access_to_memory_that_the_gpu_owns_is_reported(driver, mode):
    assert driver.run("own_read", mode).result[0] == 42
    writes = [action for action in driver.run("own_write", mode).result[1] if isinstance(action, WriteMemory)]
    assert writes == [
        WriteMemory(0x8000_0018, bytes([42]) + bytes(7)),
        WriteMemory(0x8000_0020, b"+" + bytes(7)),
    ]
    for function, address in (("stray_read", "0x80000018"), ("stray_write", "0x80000020")):
        with pytest.raises(StrayAccess, match=f"CPU accessed {address} while the GPU owned"):
            driver.run(function, mode)


class _WritingGpu(TracedGpu):
    """Writes a word at the address that it is given."""

    def write(self, register, value):
        self.memory.gpu_view(value, 8, writing=True)[:] = (1000).to_bytes(8, "little")


@pytest.mark.parametrize("mode", MODES)
def test_a_write_back_is_fetched_when_the_driver_reads_it(driver, mode):
    outcome = driver.run("read_write_back", mode, gpu=_WritingGpu())
    assert outcome.result[0] == 1005
    assert len(sent(outcome, Fetch)) == 1
    assert all(pages.raw == (mode == "naive") for pages in sent(outcome, Pages))
