/*
 * Reads a recording's body, and verifies it in the same pass. Reading goes on after a refusal, since a body that is
 * unreadable is reported as that, whatever else is wrong with it. The body stays in the arena, and is replayed there.
 */
#include "internal.h"

#define MAX_TENSORS 100000 /* of weights, of inputs and of outputs */
#define STATUS_SIZE 4
#define KEYS \
	"device sku driver stack_measurement skeleton_hash memory_needed signature weights inputs outputs " \
	"status_address setup layers teardown entries size_table settled"
#define DTYPES "bool int8 uint8 int16 uint16 float16 int32 uint32 float32 int64 uint64 float64 bfloat16"

enum key {
	DEVICE, SKU, DRIVER, STACK_MEASUREMENT, SKELETON_HASH, MEMORY_NEEDED, INPUT_SPEC, WEIGHTS, INPUTS, OUTPUTS,
	STATUS_ADDRESS, SETUP, LAYERS, TEARDOWN, /* The rest are optional. */ ENTRIES, SIZE_TABLE, SETTLED, KEY_COUNT
};

/* Keys may come in any order, so this first finds where each one's value starts. */
static void find_values(struct reader *in, const u8 *values[KEY_COUNT])
{
	for (u32 left = grt_read_map(in); left && !in->bad; left--) {
		enum key key = grt_read_name(in, KEYS);

		grt_require(in, !values[key]);
		values[key] = in->at;
		grt_skip(in, 1);
	}
	grt_require(in, !size_of(*in));
	for (enum key key = DEVICE; key < ENTRIES; key++)
		grt_require(in, values[key]);
}

static struct reader *seek(struct model *m, const u8 *value)
{
	if (!m->in.bad)
		m->in.at = value;
	return &m->in;
}

static void check_header(struct grt_replayer *r, const u8 *const *values, u32 version, const u8 measurement[32])
{
	const struct device *here = &r->device;
	struct model *m = &r->m;
	struct reader device = grt_read_text(seek(m, values[DEVICE])), sku = grt_read_text(seek(m, values[SKU]));
	u64 needed = grt_read_unsigned(seek(m, values[MEMORY_NEEDED]));
	bool has_table = values[SIZE_TABLE] && !grt_read_nil(seek(m, values[SIZE_TABLE]));
	char hex[GRT_HASH_DIGITS];

	grt_read_text(seek(m, values[DRIVER]));
	grt_read_bytes(seek(m, values[INPUT_SPEC]));
	m->skeleton_hash = grt_read_text(seek(m, values[SKELETON_HASH]));
	m->settled = values[SETTLED] && grt_read_bool(seek(m, values[SETTLED]));
	if (version < (has_table || m->settled ? 2 : 1))
		grt_fail(r, GRT_MALFORMED, "the recording is of version 1, but has keys of version 2; record it again");
	grt_hex(hex, measurement, 32);
	if (!grt_equals(grt_read_text(seek(m, values[STACK_MEASUREMENT])), hex, sizeof(hex)))
		grt_fail(r, GRT_REFUSED,
			 "the recording names another stack than its recorder attests; do not trust that recorder");
	if (!grt_equals(sku, here->sku.at, size_of(here->sku)))
		grt_fail(r, GRT_REFUSED, "the recording is for a %.*s GPU, not a %.*s; record it here",
			 (int)size_of(sku), sku.at, (int)size_of(here->sku), here->sku.at);
	if (!grt_equals(device, here->id.at, size_of(here->id)))
		grt_fail(r, GRT_REFUSED, "the recording is for device %.*s, not this one; record it here",
			 (int)size_of(device), device.at);
	if (needed > here->memory_size)
		grt_fail(r, GRT_MALFORMED, "the recording needs %llu MiB of secure memory, and this device has %llu; "
			 "set GRT_SECURE_MEMORY to that", ((needed - 1) >> 20) + 1, here->memory_size >> 20);
}

static void read_binding(struct grt_replayer *r, struct tensor *tensor)
{
	struct reader *in = &r->m.in;
	bool is_possible;

	grt_read_tuple(in, 3, 3);
	tensor->address = grt_read_word(in);
	tensor->dtype = (u8)grt_read_name(in, DTYPES);
	tensor->item_size = (u8)(tensor->dtype < 12 ? 1 << tensor->dtype / 3 : 2); /* three of each size, and the last */
	tensor->rank = grt_read_array(in);
	is_possible = tensor->rank <= MAX_RANK;
	for (u32 axis = 0; axis < tensor->rank; axis++) {
		tensor->axes[axis % MAX_RANK] = grt_read_signed(in);
		is_possible &= tensor->axes[axis % MAX_RANK] >= 0;
	}
	if (!is_possible) {
		grt_unsafe(r, "a tensor has an impossible shape");
		return;
	}
	grt_set_shape(tensor, tensor->axes);
	tensor->capacity = tensor->size;
	grt_require_secure(r, "a tensor", tensor->address, tensor->capacity);
}

/* The status and the size table follow the tensors in their array. One that is absent has no capacity. */
static bool read_tensors(struct grt_replayer *r, const u8 *const *values)
{
	struct model *m = &r->m;
	struct tensor *next;

	m->weight_count = grt_read_tuple(seek(m, values[WEIGHTS]), 0, MAX_TENSORS);
	m->input_count = grt_read_tuple(seek(m, values[INPUTS]), 0, MAX_TENSORS);
	m->output_count = grt_read_tuple(seek(m, values[OUTPUTS]), 0, MAX_TENSORS);
	next = grt_allocate(r, (m->weight_count + m->input_count + m->output_count + 2) * sizeof(*next));
	if (!next)
		return false;
	m->weights = next;
	m->inputs = m->weights + m->weight_count;
	m->outputs = m->inputs + m->input_count;
	m->status = m->outputs + m->output_count;
	m->table = m->status + 1;
	for (enum key key = WEIGHTS; key <= OUTPUTS; key++)
		for (u32 left = grt_read_array(seek(m, values[key])); left; left--)
			read_binding(r, next++);
	if (!grt_read_nil(seek(m, values[STATUS_ADDRESS]))) {
		m->status->address = grt_read_word(&m->in);
		m->status->capacity = STATUS_SIZE;
		grt_require_secure(r, "a tensor", m->status->address, STATUS_SIZE);
	}
	if (values[SIZE_TABLE] && !grt_read_nil(seek(m, values[SIZE_TABLE])))
		grt_read_size_table(r);
	return true;
}

/* Goes to a segment's first action, and returns their number. `items` is the length of the segment's own array. */
u32 grt_enter_segment(struct grt_replayer *r, u32 number, u32 *items)
{
	struct model *m = &r->m;

	*items = grt_read_tuple(seek(m, m->body + m->segments[number].offset), 3, 5);
	m->segment = number;
	m->label = grt_read_text(&m->in);
	grt_read_word(&m->in);
	return grt_read_array(&m->in);
}

static void check_segment(struct grt_replayer *r, u32 number, const u8 *start)
{
	struct reader *in = &r->m.in;
	u32 items;

	r->m.segments[number].offset = (u32)(start - r->m.body);
	grt_check_actions(r, grt_enter_segment(r, number, &items));
	for (u32 left = items > 3 ? grt_read_array(in) : 0; left; left--)
		grt_read_text(in);
	for (u32 left = items > 4 ? grt_read_array(in) : 0; left; left--)
		grt_read_word(in);
}

static bool check_segments(struct grt_replayer *r, const u8 *const *values)
{
	struct model *m = &r->m;
	u64 entry = 0;

	m->layer_count = grt_read_array(seek(m, values[LAYERS]));
	if (!grt_require(&m->in, m->layer_count <= size_of(m->in) / 4)) /* as no segment is smaller */
		return false;
	m->segments = grt_allocate(r, (m->layer_count + 2) * sizeof(*m->segments));
	if (!m->segments || !grt_prepare_tables(r))
		return false;
	check_segment(r, 0, values[SETUP]);
	grt_read_array(seek(m, values[LAYERS]));
	for (u32 layer = 0; layer < m->layer_count && !m->in.bad; layer++)
		check_segment(r, 1 + layer, m->in.at);
	check_segment(r, 1 + m->layer_count, values[TEARDOWN]);
	m->label.at = NULL;

	m->segments[1].begins_entry = m->segments[1 + m->layer_count].begins_entry = true;
	for (u32 left = values[ENTRIES] ? grt_read_array(seek(m, values[ENTRIES])) : 0; left; left--) {
		u64 previous = entry;

		entry = grt_read_unsigned(&m->in);
		if (!grt_require(&m->in, previous <= entry && entry <= m->layer_count))
			return false;
		m->segments[1 + entry].begins_entry = true;
		m->segments[1 + entry].begins_empty_entry |= entry == previous;
	}
	m->segments[1 + entry].begins_empty_entry |= entry == m->layer_count;
	return r->status == GRT_OK && !m->in.bad;
}

/* At one address, the order of the tensors' array puts an input before the outputs. */
static bool comes_after(const struct tensor *a, const struct tensor *b)
{
	return a->address == b->address ? a > b : a->address > b->address;
}

/* `shape` is still the binding's here. No axis of it is 0 and all after it are, so it also gives the rank. */
static bool updates_in_place(const struct model *m, const struct tensor *output, const struct tensor *input)
{
	return input >= m->inputs && input < m->outputs && output >= m->outputs && output < m->status &&
	       output->address == input->address && output->dtype == input->dtype &&
	       same_bytes(output->shape, input->shape, sizeof(input->shape));
}

/* Sorts the tensors by address with Shell's method, which needs no stack and is quick enough for the most of them. */
static void check_overlaps(struct grt_replayer *r)
{
	const struct tensor **sorted = grt_allocate(r, (size_t)(r->m.table + 1 - r->m.weights) * sizeof(*sorted));
	size_t count = 0, gap = 1;
	u64 end = 0;

	for (const struct tensor *tensor = r->m.weights; sorted && tensor <= r->m.table; tensor++)
		if (tensor->capacity)
			sorted[count++] = tensor;
	while (gap < count / 3)
		gap = 3 * gap + 1;
	for (; gap; gap /= 3) {
		for (size_t i = gap; i < count; i++) {
			const struct tensor *moved = sorted[i];
			size_t place = i;

			for (; place >= gap && comes_after(sorted[place - gap], moved); place -= gap)
				sorted[place] = sorted[place - gap];
			sorted[place] = moved;
		}
	}
	for (size_t i = 0, last = 0; i < count && r->status == GRT_OK; i++) {
		if (updates_in_place(&r->m, sorted[i], sorted[last]))
			continue;
		last = i;
		if (sorted[i]->address < end || grt_holds_table(r, sorted[i]->address, sorted[i]->capacity))
			grt_unsafe(r, "the tensor at 0x%llx overlaps another, or a page table", sorted[i]->address);
		end = sorted[i]->address + sorted[i]->capacity;
	}
}

/* It leaves the set-up's writes in the GPU's memory, which the caller must scrub. */
bool grt_verify_body(struct grt_replayer *r, u32 version, const u8 measurement[32])
{
	const u8 *values[KEY_COUNT] = { 0 };

	find_values(&r->m.in, values);
	check_header(r, values, version, measurement);
	if (read_tensors(r, values) && check_segments(r, values))
		check_overlaps(r);
	if (r->m.in.bad) {
		r->status = GRT_OK;
		return grt_fail(r, GRT_MALFORMED, "the recording is signed but unreadable; record it again");
	}
	grt_clear_slots(r);
	return r->status == GRT_OK;
}
