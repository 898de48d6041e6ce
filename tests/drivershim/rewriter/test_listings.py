"""The listings of "Safe and Practical GPU Computation in TrustZone", and where they commit."""

import pytest

from replayer.actions import Poll, Read, Write
from replayer.expressions import Op, Slot, slots_in
from support.ports import Bench

SHADER_CONFIG, MMU_CONFIG, IRQ_STATUS, IRQ_CLEAR, TILER, SHADER, PWR_ON, MMU_STATUS, MMU_CMD = range(4, 40, 4)

LISTINGS = """
enum { SHADER_CONFIG = 4, MMU_CONFIG = 8, JOB_IRQ_STATUS = 12, JOB_IRQ_CLEAR = 16, TILER_PRESENT = 20,
       SHADER_PRESENT = 24, PWR_ON = 28, MMU_STATUS = 32, MMU_CMD = 36 };
static struct { int coherency; u32 tiler, shader; } device = { .coherency = 1 }, *dev = &device;
static DEFINE_SPINLOCK(lock);

u64 listing_1a(void)
{
	u32 qrk_shader = rd(SHADER_CONFIG);
	u32 qrk_mmu = rd(MMU_CONFIG);

	if (dev->coherency == 1)
		qrk_mmu |= 0x10;
	wr(MMU_CONFIG, qrk_mmu);
	spin_lock(&lock);
	spin_unlock(&lock);
	return 0;
}

u64 listing_1b(void)
{
	int done = rd(JOB_IRQ_STATUS);

	if (!done)
		return 0;
	wr(JOB_IRQ_CLEAR, done);
	dev->tiler = rd(TILER_PRESENT);
	dev->shader = rd(SHADER_PRESENT);
	if (dev->tiler)
		wr(PWR_ON, dev->tiler);
	if (dev->shader)
		wr(PWR_ON, dev->shader);
	return 1;
}

u64 listing_2(void)
{
	u32 cmd = 7;
	int max = 20;
	u32 val = rd(MMU_STATUS);

	while (--max && (val & 1))
		val = rd(MMU_STATUS);
	if (max == 0)
		return -1;
	wr(MMU_CMD, cmd);
	return 0;
}
"""


@pytest.fixture(scope="module")
def bench():
    return Bench(listings=LISTINGS)


def test_a_data_dependency_travels_in_the_write(bench):
    port = bench.check("listing_1a").port
    actions = [Read(SHADER_CONFIG, 0), Read(MMU_CONFIG, 1), Write(MMU_CONFIG, Op("or", Slot(1), 0x10))]
    *queued, (kind, site) = port.events  # the unlock has nothing to commit
    assert queued == actions
    assert (kind, site.file, site.function, site.line) == ("barrier", "listings.c", "listing_1a", 15)


def test_control_dependencies_commit_twice(bench):
    port = bench.check("listing_1b").port
    assert port.commits[:2] == [
        [Read(IRQ_STATUS, 0)],
        [Write(IRQ_CLEAR, Slot(0)), Read(TILER, 1), Read(SHADER, 2)],
    ]
    assert [event[1].line for event in port.events if isinstance(event, tuple)] == [24, 29, 31]
    assert port.forced[1:] == [Op("ne", Slot(1), 0), Op("ne", Slot(2), 0)]


def test_an_untaken_branch_queues_nothing(bench):
    assert bench.check("listing_1b", {IRQ_STATUS: [0]}).trace == [("R", IRQ_STATUS, 0)]


@pytest.mark.parametrize("busy", [0, 1, 7, 18, 19, 20, 50])
def test_a_poll_is_one_commit_and_only_its_predicate_is_forced(bench, busy):
    outcome = bench.check("listing_2", {MMU_STATUS: [1] * busy + [0]})
    priming, poll = outcome.port.commits[0]
    assert priming == Read(MMU_STATUS, 0)
    assert isinstance(poll, Poll)
    assert set(poll.start.values) == {20, Slot(0)}
    (predicate,) = outcome.port.forced
    count = poll.start.slots[poll.start.values.index(20)]
    assert (predicate.operator, list(slots_in(predicate))) == ("eq", [count])
    assert (outcome.trace[-1] == ("W", MMU_CMD, 7)) == (busy < 19)
