/* The calls of grt_replay.h: whose turn it is, who holds the GPU, and the copying of tensors. */
#include "internal.h"

#define PROVISIONING_VERSION 2
#define LAST_GENERATION 4095
#define TOO_MANY_OR_FEW "the sealed weights are not of this model's size; seal them again"

static struct reader read_list(struct reader *in, size_t item_size)
{
	struct reader list = grt_read_bytes(in);

	grt_require(in, size_of(list) % item_size == 0);
	return list;
}

static void read_root(struct reader *in, u64 version, struct root *root)
{
	grt_require(in, grt_read_array(in) == (version == 1 ? 4 : 5));
	root->key = grt_read_bytes(in);
	root->subject = grt_read_bytes(in);
	grt_require(in, size_of(root->key) == 32);
	if (version == 1) {
		grt_skip(in, 2); /* its dates */
		return;
	}
	root->list_issued = grt_read_signed(in);
	root->revoked_ids = read_list(in, ID_SIZE);
	root->revoked_measurements = read_list(in, 32);
}

static bool read_provisioning(struct grt_replayer *r, struct reader in)
{
	struct device *device = &r->device;
	u32 items = grt_read_array(&in);
	u64 version = grt_read_unsigned(&in);

	grt_require(&in, version == 1 ? items == 12 : version == PROVISIONING_VERSION && items == 15);
	device->id = grt_read_text(&in);
	device->sku = grt_read_text(&in);
	device->has_aarch64_tables = grt_read_bool(&in);
	device->time = grt_read_signed(&in);
	device->secret = grt_read_bytes(&in);
	device->root_count = grt_read_array(&in);
	device->roots = grt_allocate(r, device->root_count * sizeof(*device->roots));
	for (u32 i = 0; grt_require(&in, device->roots) && i < device->root_count; i++)
		read_root(&in, version, &device->roots[i]);
	device->denied_ids = read_list(&in, ID_SIZE);
	device->denied_measurements = read_list(&in, 32);
	device->measurements = read_list(&in, 32);
	device->accepts_endorsed = grt_read_bool(&in);
	grt_read_tuple(&in, 4, 4);
	for (u32 part = 0; part < 4; part++)
		device->minimum_version[part] = grt_read_unsigned(&in);
	device->max_list_age = version > 1 ? grt_read_signed(&in) : -1;
	if (version > 1) {
		device->generation = grt_read_unsigned(&in);
		device->generation_key = grt_read_bytes(&in);
	}
	grt_require(&in, size_of(device->secret) == 32 || (version > 1 && !size_of(device->secret)));
	grt_require(&in, size_of(device->generation_key) == (device->generation ? 32 : 0));
	return !in.bad && !size_of(in) && device->generation <= LAST_GENERATION;
}

struct grt_replayer *grt_start(void *arena, size_t arena_size, const uint8_t *provisioning, size_t provisioning_size,
			       uint64_t memory_base, uint64_t memory_size)
{
	struct grt_replayer *r = arena;
	u8 *copy;

	if ((uintptr_t)arena % 16 || arena_size < sizeof(*r) || !provisioning_size || provisioning_size > arena_size ||
	    (memory_base | memory_size) % GPU_PAGE || !memory_size || (memory_base | memory_size) >> 48)
		return NULL;
	zero_bytes(r, sizeof(*r));
	r->low = (u8 *)(r + 1);
	r->high = r->ceiling = (u8 *)arena + arena_size;
	copy = grt_allocate(r, provisioning_size);
	if (!copy)
		return NULL;
	r->device.memory_base = memory_base;
	r->device.memory_size = memory_size;
	copy_bytes(copy, provisioning, provisioning_size);
	if (!read_provisioning(r, (struct reader){ copy, copy + provisioning_size, false })) {
		zero_bytes(copy, provisioning_size);
		return NULL;
	}
	r->floor = r->low;
	return r;
}

const char *grt_reason(const struct grt_replayer *r)
{
	return r->reason;
}

bool grt_is_idle(const struct grt_replayer *r)
{
	return r->stage == IDLE;
}

static void become_idle(struct grt_replayer *r)
{
	if (r->stage >= RECEIVING) {
		grt_board_reset();
		grt_board_scrub();
		grt_board_lock(false);
	}
	zero_bytes(r->floor, (size_t)(r->low - r->floor));
	zero_bytes(r->high, (size_t)(r->ceiling - r->high));
	zero_bytes(&r->m, sizeof(r->m));
	r->low = r->floor;
	r->high = r->ceiling;
	r->stage = IDLE;
}

void grt_unload(struct grt_replayer *r)
{
	r->status = GRT_OK;
	if (r->stage == READY) /* If the teardown diverges, the reset ends whatever is left. */
		grt_play(r, 1 + r->m.layer_count);
	become_idle(r);
	r->status = GRT_OK;
}

static bool begin_call(struct grt_replayer *r, enum stage stage, const char *name)
{
	r->status = GRT_OK;
	return r->stage == stage || grt_fail(r, GRT_MISUSE, "%s is out of turn", name);
}

static enum grt_status end_call(struct grt_replayer *r)
{
	if (r->status >= GRT_MALFORMED)
		become_idle(r);
	return r->status;
}

static bool require_argument(struct grt_replayer *r, bool condition, const char *complaint)
{
	return condition || grt_fail(r, GRT_MISUSE, "%s", complaint);
}

static bool draw_random(struct grt_replayer *r, void *buffer, size_t size)
{
	return grt_board_random(buffer, size) || grt_fail(r, GRT_REFUSED, "the TEE has no random numbers; restart it");
}

enum grt_status grt_receive(struct grt_replayer *r, uint64_t offset, const void *shared, size_t size)
{
	struct model *m = &r->m;
	size_t kept;

	if (offset == 0) {
		grt_unload(r);
		grt_board_lock(true);
		grt_board_reset();
		grt_board_scrub();
		r->stage = RECEIVING;
		m->file = r->low;
	}
	/* One byte more than the largest file is enough for grt_open to refuse it, so the rest is dropped. */
	kept = lesser(size, MAX_FILE + 1 - m->file_size);
	if (begin_call(r, RECEIVING, __func__) &&
	    require_argument(r, lesser(offset, MAX_FILE + 1) == m->file_size, "a file's pieces must come in order") &&
	    grt_has_room(r, m->file_size + kept) && kept) {
		copy_bytes(m->file + m->file_size, shared, kept);
		m->file_size += kept;
	}
	return end_call(r);
}

enum grt_status grt_open(struct grt_replayer *r)
{
	u8 measurement[32];
	u32 version;

	if (begin_call(r, RECEIVING, __func__) && grt_has_room(r, r->m.file_size + 15)) {
		r->low += (r->m.file_size + 15) / 16 * 16;
		if (grt_open_file(r, &version, measurement) && grt_verify_body(r, version, measurement)) {
			grt_board_scrub();
			r->m.steps_left = POLL_BUDGET;
			r->stage = OPENED;
		}
	}
	return end_call(r);
}

/* Prepares to seal or to open the chunks of a skeleton's weights. */
static bool begin_chunks(struct grt_replayer *r, const char *skeleton_hash, const u8 *seal_id)
{
	grt_hex(r->m.seal_id, seal_id, GRT_SEAL_ID_SIZE);
	copy_bytes(r->m.seal_hash, skeleton_hash, GRT_HASH_DIGITS);
	for (u32 i = 0; i < GRT_HASH_DIGITS; i++)
		require_argument(r, is_hex_digit(skeleton_hash[i]), "a skeleton's hash must be in lower-case hex");
	if (!size_of(r->device.secret))
		grt_fail(r, GRT_REFUSED, "this device's code is revoked, so it seals and opens no data; upgrade grt");
	r->m.chunk = grt_allocate(r, GRT_MAX_CHUNK + GRT_SEAL_OVERHEAD);
	return r->status == GRT_OK;
}

enum grt_status grt_load(struct grt_replayer *r, const char skeleton_hash[GRT_HASH_DIGITS], const uint8_t *seal_id)
{
	struct model *m = &r->m;

	if (!begin_call(r, OPENED, __func__))
		return end_call(r);
	if (!grt_equals(m->skeleton_hash, skeleton_hash, GRT_HASH_DIGITS))
		grt_fail(r, GRT_MALFORMED, "the recording was made for another model; record this one");
	if (m->cells)
		draw_random(r, &m->seed, sizeof(m->seed));
	m->sealed = seal_id && begin_chunks(r, skeleton_hash, seal_id);
	r->stage = LOADING;
	return end_call(r);
}

/* Tensors that are copied as if they lay end to end. Without `indices` they are all of them, in order. */
struct group {
	const struct tensor *tensors;
	const u32 *indices;
	size_t count;
};

static const struct tensor *member(const struct group *group, size_t i)
{
	return &group->tensors[group->indices ? group->indices[i] : i];
}

static u64 size_of_group(const struct group *group)
{
	u64 total = 0;

	for (size_t i = 0; i < group->count; i++)
		if (__builtin_add_overflow(total, member(group, i)->size, &total))
			return UINT64_MAX;
	return total;
}

/* Copies from `source` to the group, or else from the group to `target`. Fails unless all of it is inside. */
static bool copy_group(const struct group *group, u64 offset, const u8 *source, u8 *target, size_t size)
{
	u64 total = size_of_group(group);

	if (offset > total || size > total - offset)
		return false;
	for (size_t i = 0, done = 0; done < size; i++) {
		const struct tensor *tensor = member(group, i);
		u64 skipped = lesser(offset, tensor->size), taken = lesser(size - done, tensor->size - skipped);

		if (source)
			grt_write_memory(tensor->address + skipped, source + done, taken);
		else if (taken)
			copy_bytes(target + done, grt_board_map(tensor->address + skipped, taken), taken);
		offset -= skipped;
		done += taken;
	}
	return true;
}

enum grt_status grt_unseal(struct grt_replayer *r, const void *shared, size_t size)
{
	const struct group weights = { r->m.weights, NULL, r->m.weight_count };
	struct reader plain;

	if (begin_call(r, LOADING, __func__) && require_argument(r, r->m.sealed, "these weights are not sealed") &&
	    grt_open_chunk(r, shared, size, &plain)) {
		if (!copy_group(&weights, r->m.sealed_bytes, plain.at, NULL, size_of(plain)))
			grt_fail(r, GRT_REFUSED, TOO_MANY_OR_FEW);
		r->m.sealed_bytes += size_of(plain);
	}
	return end_call(r);
}

enum grt_status grt_set_up(struct grt_replayer *r)
{
	const struct group weights = { r->m.weights, NULL, r->m.weight_count };

	if (begin_call(r, LOADING, __func__)) {
		if (r->m.sealed && r->m.sealed_bytes != size_of_group(&weights))
			grt_fail(r, GRT_REFUSED, TOO_MANY_OR_FEW);
		else if (grt_play(r, 0))
			r->stage = READY;
	}
	return end_call(r);
}

enum grt_status grt_copy(struct grt_replayer *r, enum grt_transfer transfer, const uint32_t *tensors, size_t count,
			 uint64_t offset, void *shared, size_t size)
{
	const struct model *m = &r->m;
	struct group group = { m->inputs, tensors, count };
	bool is_put = transfer == GRT_PUT_WEIGHTS || transfer == GRT_PUT_INPUTS;
	u32 available = m->input_count;

	begin_call(r, transfer == GRT_PUT_WEIGHTS ? LOADING : READY, __func__);
	if (transfer == GRT_PUT_WEIGHTS) {
		if (m->sealed)
			grt_fail(r, GRT_REFUSED, "plain weights cannot join sealed ones; load the model again");
		group = (struct group){ m->weights, NULL, m->weight_count };
		available = 0;
	} else if (transfer == GRT_GET_OUTPUTS) {
		require_argument(r, m->has_outputs, "there are no outputs before the last layer has run");
		group.tensors = m->outputs;
		available = m->output_count;
	} else {
		require_argument(r, is_put || transfer == GRT_GET_INPUTS, "there is no such transfer");
	}
	for (size_t i = 0; i < count; i++)
		require_argument(r, tensors[i] < available, "there is no tensor with that index");
	if (r->status == GRT_OK && !copy_group(&group, offset, is_put ? shared : NULL, shared, size))
		grt_fail(r, GRT_MISUSE, "the bytes to copy lie outside the tensors");
	return end_call(r);
}

enum grt_status grt_set_shapes(struct grt_replayer *r, const int64_t *words, size_t count)
{
	begin_call(r, READY, __func__);
	for (u32 checked = 0; checked < 2; checked++) { /* The first pass checks all, and the second sets them. */
		for (size_t at = 0; at < count && r->status == GRT_OK; at += 2 + (size_t)words[at + 1]) {
			s64 shape[MAX_RANK];

			if (count - at < 2 || (u64)words[at] >= r->m.input_count ||
			    (u64)words[at + 1] > count - at - 2) {
				grt_fail(r, GRT_MISUSE, "a shape is cut short, or is for an input that does not exist");
				break;
			}
			copy_bytes(shape, words + at + 2, lesser((size_t)words[at + 1], MAX_RANK) * sizeof(*shape));
			if (checked)
				grt_set_shape(&r->m.inputs[words[at]], shape);
			else
				grt_check_shape(r, (u32)words[at], shape, (u64)words[at + 1], false);
		}
	}
	return end_call(r);
}

enum grt_status grt_seed(struct grt_replayer *r, const uint64_t *seed, uint64_t run)
{
	if (begin_call(r, READY, __func__)) {
		r->m.seed = seed ? *seed : r->m.seed;
		r->m.run = run;
	}
	return end_call(r);
}

static bool check_feedback(struct grt_replayer *r, const struct grt_feedback *feedback, size_t count)
{
	struct model *m = &r->m;

	for (size_t i = 0; i < count; i++) {
		struct tensor *input, *output;

		if (feedback[i].output >= m->output_count || feedback[i].input >= m->input_count)
			return grt_fail(r, GRT_MISUSE, "there is no tensor with that index");
		input = &m->inputs[feedback[i].input];
		output = &m->outputs[feedback[i].output];
		require_argument(r, m->cells ? output->dtype == input->dtype : output->size == input->size,
				 "an output cannot become an input of another size or type");
		require_argument(r, !m->cells || !input->is_fed, "two outputs cannot become the same input");
		input->is_fed = true;
	}
	for (size_t i = 0; i < count; i++)
		m->inputs[feedback[i].input].is_fed = false;
	return r->status == GRT_OK;
}

static bool feed_back(struct grt_replayer *r, const struct grt_feedback *feedback, size_t count)
{
	struct model *m = &r->m;

	for (size_t i = 0; m->cells && i < count; i++)
		if (!grt_check_shape(r, feedback[i].input, m->outputs[feedback[i].output].shape,
				     m->outputs[feedback[i].output].rank, true))
			return false;
	for (size_t i = 0; i < count; i++) {
		struct tensor *input = &m->inputs[feedback[i].input], *output = &m->outputs[feedback[i].output];

		if (m->cells)
			grt_set_shape(input, output->shape);
		if (output->size && output->address != input->address) /* Otherwise it was updated in place. */
			grt_write_memory(input->address, grt_board_map(output->address, output->size), output->size);
	}
	return true;
}

static bool run_layers(struct grt_replayer *r, u32 start, u32 stop)
{
	struct model *m = &r->m;
	const struct tensor *status = m->status;
	const u32 zero = 0;

	if (m->segments[1 + start].begins_entry) {
		grt_write_memory(status->address, &zero, status->capacity);
		if (m->cells && !grt_fill_size_table(r))
			return false;
	}
	m->layers_done = 0;
	for (u32 layer = start; layer < stop; layer++)
		if (!grt_play(r, 1 + layer))
			return false;
	if (m->segments[1 + stop].begins_entry) {
		/* The table comes first, since jobs that run after a failed check may find bad indices. */
		if (m->cells && !grt_read_output_shapes(r))
			return false;
		if (status->capacity && !same_bytes(grt_board_map(status->address, sizeof(zero)), &zero, sizeof(zero)))
			return grt_fail(r, GRT_BAD_INDEX, "an index is out of range; check the inputs that the model "
					"looks up, such as token ids");
	}
	m->layers_done = stop;
	return true;
}

enum grt_status grt_run(struct grt_replayer *r, uint32_t start, uint32_t stop, const struct grt_feedback *feedback,
			size_t count)
{
	struct model *m = &r->m;

	if (!begin_call(r, READY, __func__))
		return end_call(r);
	/* An empty run would count as a success, and release the outputs of a failed one. */
	if (start > stop || stop > m->layer_count || !(m->segments[1 + start].begins_entry || start == m->layers_done) ||
	    (start == stop && !m->segments[1 + start].begins_empty_entry))
		grt_fail(r, GRT_MISUSE, "layers %u to %u cannot follow layer %u", start, stop, m->layers_done);
	m->has_outputs = check_feedback(r, feedback, count) && run_layers(r, start, stop) &&
			 m->segments[1 + stop].begins_entry && feed_back(r, feedback, count);
	return end_call(r);
}

enum grt_status grt_output_shapes(struct grt_replayer *r, int64_t *words, size_t *count)
{
	size_t used = 0;

	if (begin_call(r, READY, __func__))
		require_argument(r, r->m.has_outputs, "there are no outputs before the last layer has run");
	for (u32 i = 0; i < r->m.output_count && r->status == GRT_OK; i++) {
		const struct tensor *output = &r->m.outputs[i];

		if (require_argument(r, output->rank < *count - used, "there is no room for the outputs' shapes")) {
			words[used++] = output->rank;
			copy_bytes(words + used, output->shape, output->rank * sizeof(*words));
			used += output->rank;
		}
	}
	*count = used;
	return end_call(r);
}

void grt_failed_check(const struct grt_replayer *r, int64_t cells[4])
{
	copy_bytes(cells, r->m.failed_check, sizeof(r->m.failed_check));
}

enum grt_status grt_begin_sealing(struct grt_replayer *r, const char skeleton_hash[GRT_HASH_DIGITS],
				  uint8_t seal_id[GRT_SEAL_ID_SIZE])
{
	grt_unload(r);
	if (draw_random(r, seal_id, GRT_SEAL_ID_SIZE) && begin_chunks(r, skeleton_hash, seal_id))
		r->stage = SEALING;
	return end_call(r);
}

enum grt_status grt_seal(struct grt_replayer *r, void *shared, size_t size)
{
	if (begin_call(r, SEALING, __func__))
		grt_seal_chunk(r, shared, size);
	return end_call(r);
}
