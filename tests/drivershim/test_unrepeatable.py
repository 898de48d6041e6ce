"""Drivers that read counters, whose values no replay would see again."""

import pytest

from drivershim.unrepeatable import UnrepeatableValue
from gpushim.modes import MODES
from replayer.actions import Read
from replayer.interpreter import Interpreter
from replayer.settling import SettledRegisters
from support.loopback import Snippet, TracedGpu
from support.ports import PRELUDE

SOURCE = """
#define GPU_ID 0x0
#define LATEST_FLUSH 0x38
#define CYCLE_COUNT 0x90
#define TIMESTAMP_HI 0x9c
#define JM_CONFIG 0xf00

static struct { u32 started, ended; } profile;

static void sample(u32 *count)
{
	*count = rd(CYCLE_COUNT); /* into_the_stack */
}

long into_the_stack(void)
{
	u32 count;

	sample(&count);
	return 0;
}

long into_a_global(void)
{
	sample(&profile.started);
	wr(JM_CONFIG, rd(GPU_ID) ? 1 : 2);
	sample(&profile.ended);
	wr(JM_CONFIG, profile.ended - profile.started);
	return 0;
}

long tested_later(void)
{
	profile.started = rd(LATEST_FLUSH) + 1;
	if (profile.started & 1) /* tested_later */
		wr(JM_CONFIG, 1);
	return 0;
}

long printed(void)
{
	printk("%u\\n", rd(TIMESTAMP_HI)); /* printed */
	return 0;
}

long spin(void)
{
	u32 start = rd(CYCLE_COUNT), id;

	do
		id = rd(GPU_ID);
	while (rd(CYCLE_COUNT) - start < 20000);
	if (id)
		wr(JM_CONFIG, 1);
	return 0;
}

long last_count_of_a_poll(void)
{
	u32 now, copy = 0;

	do {
		now = rd(CYCLE_COUNT);
		copy = now;
	} while (now < 20000);
	return copy; /* last_count_of_a_poll */
}

long flag_of_a_poll(void)
{
	u32 start = rd(CYCLE_COUNT), slow = 0, id;

	do {
		id = rd(GPU_ID);
		if (rd(CYCLE_COUNT) - start > 100000)
			slow = 1;
	} while (!id);
	return slow; /* flag_of_a_poll */
}

long exit_of_a_poll(void)
{
	u32 start = rd(CYCLE_COUNT);

	while (!rd(GPU_ID)) /* exit_of_a_poll */
		if (rd(CYCLE_COUNT) - start > 100000)
			return -1;
	return 0;
}

long read_back(void)
{
	wr(JM_CONFIG, rd(LATEST_FLUSH));
	wr(JM_CONFIG, 0);
	if (rd(JM_CONFIG))
		return 0;
	wr(JM_CONFIG, rd(LATEST_FLUSH));
	return rd(JM_CONFIG); /* read_back */
}

long rounds_of_a_poll(void)
{
	u32 rounds = 0;

	while (rd(CYCLE_COUNT) < 20000)
		rounds++;
	return rounds; /* rounds_of_a_poll */
}
"""


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    return Snippet(tmp_path_factory.mktemp("driver"), PRELUDE + SOURCE)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    "function, register",
    [
        ("into_the_stack", "CYCLE_COUNT_LO"),
        ("tested_later", "LATEST_FLUSH"),
        ("printed", "TIMESTAMP_HI"),
        ("last_count_of_a_poll", "CYCLE_COUNT_LO"),
        ("flag_of_a_poll", "CYCLE_COUNT_LO"),
        ("exit_of_a_poll", "CYCLE_COUNT_LO"),
        ("read_back", "LATEST_FLUSH"),
        ("rounds_of_a_poll", "CYCLE_COUNT_LO"),
    ],
)
def test_acting_on_a_counter_fails_and_names_the_line(driver, mode, function, register):
    line = SOURCE[: SOURCE.index(f"/* {function} */")].count("\n") + 1
    with pytest.raises(UnrepeatableValue, match=f"at snippet.c:{line} .* comes from {register}"):
        driver.run(function, mode)


@pytest.mark.parametrize("function", ["into_a_global", "spin"])
def test_a_count_that_stays_a_symbol_replays(driver, function):
    first, *others = (driver.run(function, mode, gpu=TracedGpu(timing="free")).result[1] for mode in MODES)
    assert others == [first] * len(others)
    counts = [action for action in first if isinstance(action, Read) and action.register == 0x90]
    assert counts and all(read.expect is None for read in counts)
    gpu = TracedGpu(seed=1, timing="erratic")
    interpreter = Interpreter(SettledRegisters(gpu))
    for action in first:
        interpreter.run(action)
    assert gpu.trace[-1][:2] == ("write", 0xF00)
