/* The Scatter main op, where it sets elements or adds to floats.
 *
 * If the result lies where the data does, as a cache of keys does, only the updates are written. They apply in
 * order, on one thread. An index that is out of range is clamped, and the job's flag is set to 1. */
#include "kernels.h"

/* The data and the result are dense, and have `length` positions along `axis`. `sizes` are those of the
 * indices and the updates. */
struct scatter {
	const char *data;
	const int64_t *indices;
	uint32_t *flag;
	const char *updates;
	char *result;
	int64_t adds, item_size, bytes, axes, axis, length;
	int64_t sizes[MAX_AXES], index_steps[MAX_AXES], update_steps[MAX_AXES], result_steps[MAX_AXES];
};

/* Applies `count` neighbouring updates that share an index. The offsets count elements. */
static void update(const struct scatter *s, int64_t index_at, int64_t update_at, int64_t result_at, int64_t count)
{
	int64_t index = s->indices[index_at];
	index += index < 0 ? s->length : 0;
	if (index < 0 || index >= s->length)
		*s->flag = 1, index = index < 0 ? 0 : s->length - 1;
	char *to = s->result + (result_at + index * s->result_steps[s->axis]) * s->item_size;
	const char *from = s->updates + update_at * s->item_size;
	if (!s->adds)
		memmove(to, from, count * s->item_size);
	for (int64_t i = 0; s->adds && i < count; i++)
		((float *)to)[i] += ((const float *)from)[i];
}

static void walk(const struct scatter *s, int64_t axis, int64_t index_at, int64_t update_at, int64_t result_at)
{
	if (axis == s->axes)
		return update(s, index_at, update_at, result_at, 1);
	if (axis == s->axes - 1 && axis != s->axis && !s->index_steps[axis] && s->update_steps[axis] == 1)
		return update(s, index_at, update_at, result_at, s->sizes[axis]);
	for (int64_t i = 0; i < s->sizes[axis]; i++)
		walk(s, axis + 1, index_at + i * s->index_steps[axis], update_at + i * s->update_steps[axis],
		     result_at + (axis == s->axis ? 0 : i * s->result_steps[axis]));
}

bool run_scatter(struct engine *engine, const struct job *job)
{
	(void)engine;
	const struct scatter *s = job->main_op;
	if (s->result != s->data)
		memmove(s->result, s->data, s->bytes);
	walk(s, 0, 0, 0, 0);
	return true;
}
