/*
 * Fills the size table before each run, and reads the outputs' shapes from it afterwards. Whatever the host asks for
 * and whatever the GPU writes, no shape that this accepts is larger than its tensor's place in memory.
 */
#include "internal.h"

#define MAX_CELLS 8192
#define MAX_SPREAD (1ull << 56) /* The other axes of an empty tensor still make strides, so they are bounded too. */

enum { FAILED_CHECK = 0, SEED = 4, RUN = 5 };

/* Multiplies by sizes that are not negative. A product that would overflow is the greatest number instead. */
static u64 multiply(u64 product, const s64 *sizes, u32 count)
{
	for (u32 i = 0; i < count; i++)
		if (__builtin_mul_overflow(product, (u64)sizes[i], &product))
			product = UINT64_MAX;
	return product;
}

void grt_set_shape(struct tensor *tensor, const s64 *shape)
{
	copy_bytes(tensor->shape, shape, tensor->rank * sizeof(*shape));
	tensor->size = multiply(tensor->item_size, shape, tensor->rank);
	tensor->has_shape = true;
}

/* Reads the table's shapes of some tensors, which may name the cells before `cell_count`. */
static void read_shapes(struct reader *in, struct tensor *tensor, u32 count, s64 cell_count)
{
	for (u32 left = grt_read_tuple(in, count, count); left; left--, tensor++) {
		u32 rank = grt_read_tuple(in, 0, MAX_RANK);
		bool varies = false, is_same = rank == tensor->rank;

		for (u32 i = 0; i < rank; i++) {
			s64 axis = grt_read_signed(in);

			grt_require(in, axis >= 0 || (axis <= -FIRST_SIZE && axis > -cell_count));
			varies |= axis < 0;
			is_same &= axis == tensor->axes[i];
			tensor->axes[i] = axis;
		}
		grt_require(in, varies || is_same);
		tensor->rank = rank;
		if (varies) {
			tensor->has_shape = false;
			tensor->size = 0;
		}
	}
}

void grt_read_size_table(struct grt_replayer *r)
{
	struct model *m = &r->m;
	struct reader *in = &m->in;
	u64 cells;
	u32 ranges;

	grt_read_tuple(in, 2, 2);
	m->table->address = grt_read_word(in);
	grt_read_tuple(in, 4, 4);
	cells = grt_read_unsigned(in);
	ranges = grt_read_array(in);
	if (!grt_require(in, FIRST_SIZE + ranges <= cells && cells <= MAX_CELLS))
		return;
	m->table->capacity = cells * CELL_SIZE;
	m->cells = grt_allocate(r, m->table->capacity);
	m->ranges = grt_allocate(r, (FIRST_SIZE + ranges) * sizeof(*m->ranges));
	for (u32 cell = FIRST_SIZE; m->ranges && cell < FIRST_SIZE + ranges; cell++) {
		grt_read_tuple(in, 2, 2);
		m->ranges[cell][0] = grt_read_signed(in);
		m->ranges[cell][1] = grt_read_signed(in);
		grt_require(in, m->ranges[cell][0] >= 0 && m->ranges[cell][0] <= m->ranges[cell][1]);
	}
	if (!m->ranges)
		return;
	read_shapes(in, m->inputs, m->input_count, FIRST_SIZE + ranges);
	read_shapes(in, m->outputs, m->output_count, (s64)cells);
	if (m->table->address % CELL_SIZE)
		grt_unsafe(r, "the size table is not aligned");
	grt_require_secure(r, "a tensor", m->table->address, m->table->capacity);
}

/* Gives the least (0) or the greatest (1) size of an input's axis. */
static s64 limit_of(const struct model *m, s64 axis, u32 end)
{
	return axis < 0 ? m->ranges[-axis][end] : axis;
}

bool grt_check_shape(struct grt_replayer *r, u32 input, const s64 *shape, u64 rank, bool is_state)
{
	const struct tensor *tensor = &r->m.inputs[input];
	bool fits = rank == tensor->rank;
	char allowed[200] = "";
	size_t used = 0;

	for (u32 i = 0; fits && i < rank; i++)
		fits = shape[i] >= limit_of(&r->m, tensor->axes[i], 0) &&
		       shape[i] <= limit_of(&r->m, tensor->axes[i], 1);
	if (fits && multiply(tensor->item_size, shape, tensor->rank) <= tensor->capacity)
		return true;
	for (u32 i = 0; i < tensor->rank; i++) {
		u64 low = (u64)limit_of(&r->m, tensor->axes[i], 0), high = (u64)limit_of(&r->m, tensor->axes[i], 1);

		used += grt_format(allowed + used, sizeof(allowed) - used, "%s%llu", i ? "x" : "", low);
		if (low != high)
			used += grt_format(allowed + used, sizeof(allowed) - used, "..%llu", high);
	}
	return grt_fail(r, GRT_BAD_SHAPE, "%sthe shape of input %u is outside its range, %s%s",
			is_state ? "the state has outgrown the recording: " : "", input, allowed,
			is_state ? "; record with wider ranges" : "");
}

bool grt_fill_size_table(struct grt_replayer *r)
{
	struct model *m = &r->m;

	/* Until the end a cell holds its size's complement, so that 0 means that no input has named it. */
	zero_bytes(m->cells, m->table->capacity);
	for (u32 input = 0; input < m->input_count; input++) {
		const struct tensor *tensor = &m->inputs[input];

		if (!tensor->has_shape)
			return grt_fail(r, GRT_BAD_SHAPE, "input %u has not been given", input);
		for (u32 i = 0; i < tensor->rank; i++) {
			if (tensor->axes[i] >= 0)
				continue;
			if (m->cells[-tensor->axes[i]] && m->cells[-tensor->axes[i]] != ~tensor->shape[i])
				return grt_fail(r, GRT_BAD_SHAPE, "input %u differs from an earlier one in a dimension "
						"that they share", input);
			m->cells[-tensor->axes[i]] = ~tensor->shape[i];
		}
	}
	for (u64 cell = FIRST_SIZE; cell < m->table->capacity / CELL_SIZE; cell++)
		m->cells[cell] = m->cells[cell] ? ~m->cells[cell] : 0;
	m->cells[SEED] = (s64)m->seed;
	m->cells[RUN] = (s64)m->run++;
	grt_write_memory(m->table->address, m->cells, m->table->capacity);
	return true;
}

bool grt_read_output_shapes(struct grt_replayer *r)
{
	struct model *m = &r->m;

	copy_bytes(m->cells, grt_board_map(m->table->address, m->table->capacity), m->table->capacity);
	if (m->cells[FAILED_CHECK]) {
		copy_bytes(m->failed_check, m->cells, sizeof(m->failed_check));
		return grt_fail(r, GRT_CHECK_FAILED, "a size is out of range");
	}
	for (struct tensor *tensor = m->outputs; tensor < m->outputs + m->output_count; tensor++) {
		s64 shape[MAX_RANK];
		u64 spread = 1; /* A negative size counts as a huge one. */

		for (u32 i = 0; i < tensor->rank; i++) {
			shape[i] = tensor->axes[i] < 0 ? m->cells[-tensor->axes[i]] : tensor->axes[i];
			if (shape[i])
				spread = multiply(spread, &shape[i], 1);
		}
		grt_set_shape(tensor, shape);
		if (spread > MAX_SPREAD || tensor->size > tensor->capacity)
			return grt_fail(r, GRT_DIVERGED, "the GPU gave an output a shape that does not fit its place");
	}
	return true;
}
