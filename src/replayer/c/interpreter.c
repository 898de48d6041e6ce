/* Carries out actions on the GPU, straight from the body. They have passed the safety rules, and are well formed. */
#include "internal.h"

#define STEPS_PER_POLL 256 /* which each poll adds back to the budget that all share */

static u64 operate(enum operation operation, u64 a, u64 b)
{
	switch (operation) {
	case ADD: return a + b;
	case SUB: return a - b;
	case MUL: return a * b;
	case AND: return a & b;
	case OR: return a | b;
	case XOR: return a ^ b;
	case SHL: return a << (b & 63);
	case SHR: return a >> (b & 63);
	case SAR: return extend_sign(a >> (b & 63), 64 - (b & 63));
	case EQ: return a == b;
	case NE: return a != b;
	case LTU: return a < b;
	case LTS: return (s64)a < (s64)b;
	default: return extend_sign(a, ((b - 1) & 63) + 1);
	}
}

/* Operations that await an operand are kept in the arena, since the CPU's stack is small. */
static u64 evaluate(struct grt_replayer *r)
{
	struct model *m = &r->m;
	u32 depth = 0;

	for (;;) {
		u64 value;

		if (!grt_is_array(&m->in)) {
			value = grt_read_word(&m->in);
		} else {
			grt_read_array(&m->in);
			if (grt_read_word(&m->in) == OPERATION) {
				m->pending[depth].operation = (u8)grt_read_name(&m->in, OPERATORS);
				m->pending[depth++].has_left = false;
				continue;
			}
			value = *grt_read_slot(r);
		}
		for (; depth && m->pending[depth - 1].has_left; depth--)
			value = operate(m->pending[depth - 1].operation, m->pending[depth - 1].left, value);
		if (!depth)
			return value;
		m->pending[depth - 1].left = value;
		m->pending[depth - 1].has_left = true;
	}
}

static void read_or_wait(struct grt_replayer *r, enum tag tag, u32 items)
{
	struct reader *in = &r->m.in;
	u32 operand = (u32)grt_read_word(in), value;
	u64 *slot = items > 2 && !grt_read_nil(in) ? grt_read_slot(r) : &r->m.spare_slot, recorded;

	if (tag == DELAY) {
		grt_board_delay(operand);
		return;
	}
	if (tag == READ)
		value = grt_board_read(operand);
	else
		value = r->m.settled ? grt_settled_wait(r, operand) : grt_board_wait_for_interrupt(operand);
	*slot = value;
	recorded = items > 3 && !grt_read_nil(in) ? grt_read_word(in) : value;
	if (value == recorded)
		return;
	if (tag == READ)
		grt_diverged(r, "register 0x%x read 0x%x, but 0x%llx was recorded", operand, value, recorded);
	else if (value)
		grt_diverged(r, "interrupt lines 0x%x rose, but lines 0x%llx were recorded", value, recorded);
	else
		grt_diverged(r, "no interrupt came, but lines 0x%llx were recorded", recorded);
}

static void assign(struct grt_replayer *r)
{
	struct reader *in = &r->m.in;
	u32 count = grt_read_array(in);
	const u8 *first_slot = in->at, *end;

	grt_skip(in, count);
	grt_read_array(in);
	for (u32 i = 0; i < count; i++)
		r->m.assigned[i] = evaluate(r);
	end = in->at;
	in->at = first_slot;
	for (u32 i = 0; i < count; i++)
		*grt_read_slot(r) = r->m.assigned[i];
	in->at = end;
}

/* Runs a list of a poll's steps. Returns whether the loop has ended, in which case the rest are left unread. */
static bool run_steps(struct grt_replayer *r)
{
	struct reader *in = &r->m.in;
	u32 left = grt_read_array(in);

	r->m.steps_left -= left + 1;
	for (; left; left--) {
		u32 items = grt_read_array(in);
		enum tag tag = grt_read_word(in);

		if (tag == BRANCH) {
			bool is_taken = evaluate(r) != 0;

			grt_skip(in, is_taken ? 0 : 1);
			if (run_steps(r))
				return true;
			grt_skip(in, is_taken ? 1 : 0);
		} else if (tag == ASSIGN) {
			assign(r);
		} else if (tag != LEAVE) {
			read_or_wait(r, tag, items);
		}
		if (tag == LEAVE || r->status != GRT_OK)
			return true;
	}
	return false;
}

static void run_poll(struct grt_replayer *r)
{
	struct model *m = &r->m;
	const u8 *steps;

	grt_read_array(&m->in);
	grt_read_word(&m->in);
	assign(r);
	m->steps_left = lesser(m->steps_left + STEPS_PER_POLL, POLL_BUDGET);
	for (steps = m->in.at; !run_steps(r); m->in.at = steps) {
		if (m->steps_left <= 0) {
			grt_diverged(r, "a polling loop has not ended in time");
			return;
		}
	}
	m->in.at = steps;
	grt_skip(&m->in, 1);
}

bool grt_play(struct grt_replayer *r, u32 segment)
{
	struct model *m = &r->m;
	u32 items, count = grt_enter_segment(r, segment, &items);

	for (m->action = 0; m->action < count && r->status == GRT_OK; m->action++) {
		enum tag tag;

		items = grt_read_array(&m->in);
		tag = grt_read_word(&m->in);
		if (tag == WRITE) {
			u32 reg = (u32)grt_read_word(&m->in), value = (u32)evaluate(r);

			if (m->settled)
				grt_settled_write(r, reg, value);
			else
				grt_board_write(reg, value);
		} else if (tag == EXPECT) {
			u64 found = evaluate(r), recorded = grt_read_word(&m->in);

			if (found != recorded)
				grt_diverged(r, "a guard gave 0x%llx, but 0x%llx was recorded", found, recorded);
		} else if (tag == WRITE_MEMORY) {
			u64 address = grt_read_word(&m->in);
			struct reader data = grt_read_bytes(&m->in);

			grt_write_memory(address, data.at, size_of(data));
		} else if (tag == POLL) {
			run_poll(r);
		} else {
			read_or_wait(r, tag, items);
		}
	}
	return r->status == GRT_OK;
}
