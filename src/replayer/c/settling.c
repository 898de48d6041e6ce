/*
 * Makes a GPU of any speed look like one whose operations take no time, by waiting for the end of each. One that
 * outlasts its limit is left running, for the recorded driver's own time-out to find.
 */
#include "internal.h"

#define FIRST_OPERATION_WAIT_US 8
#define OPERATION_LIMIT_US (1u << 20)
#define FIRST_JOB_WAIT_US 1024
#define JOB_LIMIT_US (1u << 24)

enum { RESET_DONE = 1 << 8, POWER_CHANGED_ALL = 1 << 10, CLEAN_DONE = 1 << 17 };
enum { PWRTRANS = 0x200, POWER_DOMAINS = 3, DOMAIN_SIZE = 0x10, JS_START = 1, JS_RUNNING = 8 };

/* How to tell that an operation has ended. Its busy registers, which then read 0, lie DOMAIN_SIZE apart. */
struct ending {
	u32 first_busy, busy_count;
	u32 event; /* a bit that the end sets in the RAWSTAT of the GPU's interrupt line */
};

static bool has_ended(const struct ending *ending)
{
	for (u32 i = 0; i < ending->busy_count; i++)
		if (grt_board_read(ending->first_busy + i * DOMAIN_SIZE))
			return false;
	return !ending->event || grt_board_read(GPU_IRQ) & ending->event;
}

/* Forgets the job slots that are idle, and returns whether the others wait for the driver. */
static bool chains_are_still(struct model *m)
{
	bool still = true;

	for (u32 slot = 0; slot < JOB_SLOTS; slot++) {
		bool is_queued;

		if (!(m->unfinished_slots & 1u << slot))
			continue;
		is_queued = grt_board_read(JS_BASE + slot * JS_SIZE + JS_COMMAND_NEXT) == JS_START;
		if (grt_board_read(JS_BASE + slot * JS_SIZE + JS_STATUS) == JS_RUNNING)
			still &= grt_board_read(MMU_IRQ) != 0; /* A page fault stalls the chain. */
		else if (is_queued)
			still &= grt_board_read(JOB_IRQ) >> (16 + slot) & 1; /* A failure holds the next chain back. */
		else
			m->unfinished_slots &= ~(1u << slot);
	}
	return still;
}

/* Waits for an operation, or else for the chains. An interrupt, which usually marks the end, cuts a wait short. */
static void wait_for(struct model *m, const struct ending *ending, u64 wait_us, u32 limit_us)
{
	for (; wait_us < limit_us; wait_us *= 2) {
		u32 interrupted = grt_board_wait_for_interrupt(wait_us);

		if (ending ? has_ended(ending) : chains_are_still(m))
			return;
		if (interrupted)
			grt_board_delay(wait_us);
	}
}

void grt_settled_write(struct grt_replayer *r, u32 reg, u32 value)
{
	u32 slot = (reg - JS_BASE) / JS_SIZE, in_slot = (reg - JS_BASE) % JS_SIZE;
	struct ending ending = { 0 };

	if (reg == GPU_COMMAND) {
		ending.event = value <= HARD_RESET ? RESET_DONE : CLEAN_DONE;
	} else if (is_power_switch(reg) && reg % 8 == 0) { /* No SKU has cores in the high word. */
		ending = (struct ending){ PWRTRANS, POWER_DOMAINS, POWER_CHANGED_ALL };
	} else if (reg >= AS_BASE && (reg - AS_BASE) % AS_SIZE == AS_COMMAND) {
		ending = (struct ending){ reg - AS_COMMAND + AS_STATUS, 1, 0 };
	} else if (slot < JOB_SLOTS && (in_slot == JS_COMMAND || in_slot == JS_COMMAND_NEXT)) {
		r->m.unfinished_slots |= 1u << slot;
	} else if (reg != JOB_IRQ + IRQ_CLEAR && reg != MMU_IRQ + IRQ_CLEAR) { /* These may free a chain. */
		grt_board_write(reg, value);
		return;
	}
	if (ending.event) /* The bit may still be set from an earlier operation. */
		grt_board_write(GPU_IRQ + IRQ_CLEAR, ending.event);
	grt_board_write(reg, value);
	if (!has_ended(&ending))
		wait_for(&r->m, &ending, FIRST_OPERATION_WAIT_US, OPERATION_LIMIT_US);
	if (r->m.unfinished_slots)
		wait_for(&r->m, NULL, FIRST_JOB_WAIT_US, JOB_LIMIT_US);
}

/* Lines reach the CPU one by one, so only the registers show the whole set. */
static u32 high_lines(void)
{
	u32 lines = grt_board_read(JOB_IRQ + IRQ_STATUS) ? 1 : 0;

	lines |= grt_board_read(MMU_IRQ + IRQ_STATUS) ? 2 : 0;
	lines |= grt_board_read(GPU_IRQ + IRQ_STATUS) ? 4 : 0;
	return lines;
}

u32 grt_settled_wait(struct grt_replayer *r, u32 timeout_us)
{
	u32 lines;

	if (r->m.unfinished_slots) /* The driver's patience may be longer than our own. */
		wait_for(&r->m, NULL, FIRST_JOB_WAIT_US, timeout_us);
	lines = high_lines();
	return lines || !grt_board_wait_for_interrupt(timeout_us) ? lines : high_lines();
}
