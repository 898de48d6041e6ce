/*
 * Checks that actions are well formed, and cannot take the GPU outside secure memory, whoever has signed them.
 *
 * Meanwhile a slot's value names the scope in which it was first filled: the recording itself at level 0, a poll's
 * steps at level 1, and an arm of a branch beneath that. It counts as filled while that scope is open.
 */
#include "internal.h"

#define WINDOW_SIZE 0x4000
#define MAX_WAIT_US 3600000000u
#define LEVEL_BITS 8
#define AS_UPDATE 1
#define LAST_AS_COMMAND 5
#define ACTIONS (1 << READ | 1 << WRITE | 1 << DELAY | 1 << WAIT | 1 << EXPECT | 1 << POLL | 1 << WRITE_MEMORY)
#define STEPS (1 << READ | 1 << DELAY | 1 << ASSIGN | 1 << LEAVE | 1 << BRANCH)

static void open_scope(struct model *m, u32 level)
{
	m->scopes[level] = ++m->scope_count << LEVEL_BITS | level;
}

static bool is_filled(const struct model *m, u64 scope, u32 level)
{
	u32 its_level = scope & ((1 << LEVEL_BITS) - 1);

	return its_level <= level && m->scopes[its_level] == scope;
}

static void fill_slot(struct grt_replayer *r, u32 level)
{
	u64 *scope = grt_read_slot(r);

	if (!is_filled(&r->m, *scope, level))
		*scope = r->m.scopes[level];
}

/* An operation comes before its operands, so counting those that are still due needs no recursion. */
static void check_expression(struct grt_replayer *r, u32 level)
{
	struct reader *in = &r->m.in;
	u32 operations = 0;

	for (u32 due = 1; due && !in->bad; due--) {
		u32 items;

		if (!grt_is_array(in)) {
			grt_read_word(in);
			continue;
		}
		items = grt_read_array(in);
		if (items == 2 && grt_require(in, grt_read_unsigned(in) == SLOT)) {
			if (!is_filled(&r->m, *grt_read_slot(r), level))
				grt_unsafe(r, "a slot is used before it is filled");
		} else if (grt_require(in, items == 4 && grt_read_unsigned(in) == OPERATION)) {
			grt_read_name(in, OPERATORS);
			due += 2;
			if (++operations > MAX_OPERATIONS)
				grt_unsafe(r, "an expression is too large");
		}
	}
}

/* Reads the length and the tag of an action or a step. Returns the tag, if `allowed` has its bit, and otherwise 0. */
static enum tag read_tag(struct reader *in, u32 allowed, u32 *items)
{
	static const u8 lengths[][2] = {
		[READ] = { 2, 4 }, [WRITE] = { 3, 3 }, [DELAY] = { 2, 2 }, [WAIT] = { 2, 4 }, [EXPECT] = { 3, 3 },
		[ASSIGN] = { 3, 3 }, [LEAVE] = { 1, 1 }, [BRANCH] = { 4, 4 }, [POLL] = { 3, 3 },
		[WRITE_MEMORY] = { 3, 3 },
	};
	u64 tag;

	*items = grt_read_array(in);
	tag = grt_read_unsigned(in);
	if (grt_require(in, tag <= WRITE_MEMORY && allowed >> tag & 1))
		grt_require(in, *items >= lengths[tag][0] && *items <= lengths[tag][1]);
	return in->bad ? 0 : tag;
}

static void check_read_or_wait(struct grt_replayer *r, enum tag tag, u32 items, u32 level)
{
	struct reader *in = &r->m.in;
	u64 operand = grt_read_word(in);

	if (tag == READ && (operand % 4 || operand >= WINDOW_SIZE))
		grt_unsafe(r, "there is no register at 0x%llx", operand);
	if (tag != READ && operand > MAX_WAIT_US)
		grt_unsafe(r, "a wait is negative, or longer than an hour");
	if (items > 2 && !grt_read_nil(in))
		fill_slot(r, level);
	if (items > 3 && !grt_read_nil(in))
		grt_read_word(in);
}

static void count_steps(struct grt_replayer *r, u32 count)
{
	r->m.steps_left -= count;
	if (r->m.steps_left < 0)
		grt_unsafe(r, "a polling loop is too large");
}

static void check_assignment(struct grt_replayer *r, u32 level)
{
	struct reader *in = &r->m.in;
	u32 slots = grt_read_array(in), values;
	const u8 *first_slot = in->at, *end;

	count_steps(r, slots);
	grt_skip(in, slots);
	values = grt_read_array(in);
	if (values != slots)
		grt_unsafe(r, "an assignment's slots and values differ in number");
	while (values--)
		check_expression(r, level);
	if (in->bad)
		return;
	end = in->at;
	for (in->at = first_slot; slots; slots--)
		fill_slot(r, level);
	if (!in->bad)
		in->at = end;
}

/* Checks a poll's steps, or an arm of a branch. Returns whether some path through them leaves the loop. */
static bool check_steps(struct grt_replayer *r, u32 level)
{
	struct reader *in = &r->m.in;
	u32 left = grt_read_array(in), items;
	bool leaves = false;

	if (!grt_require(in, level <= 1 + MAX_POLL_DEPTH))
		return false;
	count_steps(r, left);
	open_scope(&r->m, level);
	for (; left && !in->bad; left--) {
		enum tag tag = read_tag(in, STEPS, &items);

		if (tag == BRANCH) {
			check_expression(r, level);
			leaves |= check_steps(r, level + 1);
			leaves |= check_steps(r, level + 1);
		} else if (tag == ASSIGN) {
			check_assignment(r, level);
		} else if (tag == LEAVE) {
			leaves = true;
		} else {
			check_read_or_wait(r, tag, items, level);
		}
	}
	return leaves;
}

/* None of these registers lets the GPU reach memory other than through its page tables. */
static bool takes_any_value(u64 reg)
{
	u64 in_slot = (reg - JS_BASE) % JS_SIZE, in_space = (reg - AS_BASE) % AS_SIZE;

	if (reg % 4)
		return false;
	if (reg - JS_BASE < JOB_SLOTS * JS_SIZE) /* COMMAND, and the registers of the next chain */
		return in_slot == JS_COMMAND || in_slot == 0x40 || in_slot == 0x44 || in_slot == 0x70 ||
		       (in_slot >= 0x50 && in_slot <= JS_COMMAND_NEXT);
	if (reg - AS_BASE < SPACES * AS_SIZE) /* MEMATTR and LOCKADDR */
		return in_space >= 0x8 && in_space < AS_COMMAND;
	return reg == GPU_IRQ + IRQ_CLEAR || reg == JOB_IRQ + IRQ_CLEAR || reg == MMU_IRQ + IRQ_CLEAR ||
	       reg == GPU_IRQ + IRQ_MASK || reg == JOB_IRQ + IRQ_MASK || reg == MMU_IRQ + IRQ_MASK ||
	       is_power_switch(reg) || reg == 0x304 /* COHERENCY_ENABLE */ || reg - 0xf00 < 0x10 /* the errata's */;
}

/* Checks the settings that an update puts into effect. */
static void latch(struct grt_replayer *r, u64 space)
{
	enum { CFG_LEGACY = 0, CFG_UNMAPPED = 1, CFG_AARCH64 = 6, TAB_UNMAPPED = 0, TAB_TABLES = 3 };
	u64 transtab = (u64)r->m.transtab[space][1] << 32 | r->m.transtab[space][0];
	u32 mode = r->m.transcfg[space] & 0xf;

	if (mode == CFG_AARCH64 || (mode == CFG_LEGACY && (transtab & 3) == TAB_TABLES))
		grt_add_table(r, transtab - transtab % GPU_PAGE, mode == CFG_AARCH64, 0);
	else if (mode != CFG_UNMAPPED && !(mode == CFG_LEGACY && (transtab & 3) == TAB_UNMAPPED))
		grt_unsafe(r, "an address space would reach memory without page tables");
}

/* Layers run any number of times, so they may neither change the MMU's settings nor reset the GPU. */
static void check_restricted_write(struct grt_replayer *r, u64 reg, u32 value)
{
	struct model *m = &r->m;
	bool runs_once = m->segment == 0 || m->segment > m->layer_count;
	u64 space = (reg - AS_BASE) / AS_SIZE, offset = space < SPACES ? (reg - AS_BASE) % AS_SIZE : AS_SIZE;

	if (runs_once && (offset == 0 || offset == 4)) {
		m->transtab[space][offset / 4] = value;
	} else if (runs_once && r->device.has_aarch64_tables && (offset == AS_TRANSCFG || offset == AS_TRANSCFG + 4)) {
		if (offset == AS_TRANSCFG)
			m->transcfg[space] = value;
	} else if (offset == AS_COMMAND && value <= LAST_AS_COMMAND) {
		if (value == AS_UPDATE)
			latch(r, space);
	} else if (runs_once && reg == GPU_COMMAND && (value == SOFT_RESET || value == HARD_RESET)) {
		zero_bytes(m->transtab, sizeof(m->transtab));
		zero_bytes(m->transcfg, sizeof(m->transcfg));
	} else if (reg != GPU_COMMAND || (value != CLEAN_CACHES && value != CLEAN_AND_INVALIDATE)) {
		grt_unsafe(r, "register 0x%llx may not be written with 0x%x here", reg, value);
	}
}

static void check_write(struct grt_replayer *r)
{
	u64 reg = grt_read_word(&r->m.in);
	struct reader constant = r->m.in;
	u64 value = grt_read_word(&constant);

	check_expression(r, 0);
	if (takes_any_value(reg))
		return;
	if (constant.bad || value > UINT32_MAX)
		grt_unsafe(r, "register 0x%llx may not be written with a computed value", reg);
	else
		check_restricted_write(r, reg, (u32)value);
}

void grt_check_actions(struct grt_replayer *r, u32 count)
{
	struct model *m = &r->m;
	u32 items;

	if (m->segment == 0)
		open_scope(m, 0);
	for (m->action = 0; m->action < count && !m->in.bad; m->action++) {
		enum tag tag = read_tag(&m->in, ACTIONS, &items);

		if (tag == WRITE) {
			check_write(r);
		} else if (tag == EXPECT) {
			check_expression(r, 0);
			grt_read_word(&m->in);
		} else if (tag == POLL) {
			m->steps_left = MAX_POLL_STEPS - 1; /* Its first assignment is a step too. */
			read_tag(&m->in, 1 << ASSIGN, &items);
			check_assignment(r, 0);
			if (!check_steps(r, 1))
				grt_unsafe(r, "a polling loop has no exit");
		} else if (tag == WRITE_MEMORY) {
			u64 address = grt_read_word(&m->in);

			grt_check_memory_write(r, address, grt_read_bytes(&m->in));
		} else {
			check_read_or_wait(r, tag, items, 0);
		}
	}
}
