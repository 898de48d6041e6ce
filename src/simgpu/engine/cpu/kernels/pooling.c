/* Sum pools, max pools and depthwise convolutions: the main ops in which each channel has its own sliding
 * window.
 *
 * A vector holds neighbouring channels of one position, so the fast loops need images with their channels
 * last. Other layouts, and the channels after the last whole vector, go one at a time. A depthwise
 * convolution's filters are a dense [taps][channels].
 *
 * A task takes some lines of positions along the last axis. It lists the offsets of the taps that fall inside
 * the image, so the inner loop never tests for padding, and lists them again only where an edge changes them.
 * The results collect in scratch as [positions][channels], and the epilogue runs on each block of them. */
#include "kernels.h"

enum { BLOCK_FLOATS = 4096, MAX_CHANNELS = 1024, WIDE = 8, TASK_CYCLES = 20000 };

struct plan {
	const struct window *main_op;
	const struct epilogue *epilogue;
	int64_t lines, lines_per_task;
};

/* The offsets of one tap: in the image, from `sweep.image`, and in the filters. */
struct tap {
	int64_t pixel, filter;
};

/* Fills `taps` with those of a window that fall inside the image, and returns their number. */
static int64_t list_taps(const struct images *images, struct line line, struct taps x, struct tap *taps)
{
	const struct axis *zs = &images->axes[0], *ys = zs + 1, *xs = zs + 2;
	struct tap *tap = taps;
	for (int64_t k = line.z.first; k < line.z.end; k++)
		for (int64_t i = line.y.first; i < line.y.end; i++)
			for (int64_t j = x.first; j < x.end; j++)
				*tap++ = (struct tap){tap_offset(zs, line.z, k) + tap_offset(ys, line.y, i) +
							      (j - x.first) * xs->dilation * xs->step,
						      ((k * ys->size + i) * xs->size + j) * images->channels};
	return tap - taps;
}

/* The window at one position, as `count` listed taps. */
struct sweep {
	const void *image, *filters;
	int64_t type, filter_type;
	const struct tap *taps;
	int64_t count;
};

INLINE vec load_at(const void *data, int64_t type, int64_t at) { return load_as(float_at(data, type, at), type); }

/* Returns one element, in every lane. */
INLINE vec splat_at(const void *data, int64_t type, int64_t at)
{
	return splat(type == WORD ? ((const float *)data)[at] : gather_as(float_at(data, type, at), type, 0, 1)[0]);
}

INLINE void combine_vectors(struct sweep s, int64_t channel, float *to, const int combine, const int vectors)
{
	vec results[WIDE];
	UNROLLED for (int i = 0; i < vectors; i++)
		results[i] = neutral(combine);
	for (const struct tap *tap = s.taps; tap < s.taps + s.count; tap++)
		UNROLLED for (int i = 0; i < vectors; i++) {
			vec pixel = load_at(s.image, s.type, tap->pixel + channel + i * LANES);
			if (combine == WEIGHTED_SUM)
				results[i] += pixel * load_at(s.filters, s.filter_type, tap->filter + channel + i * LANES);
			else
				results[i] = combined(combine, pixel, results[i]);
		}
	UNROLLED for (int i = 0; i < vectors; i++)
		store(to + i * LANES, results[i]);
}

/* Computes one position's results from `channel` to before `end`, with as many vectors at once as fit. */
INLINE void combine_position(struct sweep s, int64_t channel, int64_t end, int64_t step, float *to, const int combine,
			     const bool narrow)
{
#define COMBINE_IN_GROUPS_OF(vectors)                                                                            \
	for (; step == 1 && channel + vectors * LANES <= end; channel += vectors * LANES, to += vectors * LANES) \
	combine_vectors(s, channel, to, combine, vectors)
	if (!narrow)
		COMBINE_IN_GROUPS_OF(WIDE);
	COMBINE_IN_GROUPS_OF(4);
	if (!narrow)
		COMBINE_IN_GROUPS_OF(2);
	COMBINE_IN_GROUPS_OF(1);
	for (; channel < end; channel++) {
		vec result = neutral(combine);
		for (const struct tap *tap = s.taps; tap < s.taps + s.count; tap++) {
			vec pixel = splat_at(s.image, s.type, tap->pixel + channel * step);
			if (combine == WEIGHTED_SUM)
				result += pixel * splat_at(s.filters, s.filter_type, tap->filter + channel);
			else
				result = combined(combine, pixel, result);
		}
		*to++ = result[0];
	}
}

/* Unless it is `narrow`, both operands are of single precision, and the loops test no type. */
INLINE void window_task(const struct plan *plan, int64_t task, struct worker *worker, const int combine,
			const bool narrow)
{
	const struct images *images = &plan->main_op->images;
	const struct axis *xs = &images->axes[2];
	float *block = worker->scratch;
	struct tap *taps = (struct tap *)(block + BLOCK_FLOATS);
	for (int64_t number = task * plan->lines_per_task;
	     number < min_of((task + 1) * plan->lines_per_task, plan->lines); number++) {
		struct line line = line_at(images, number);
		struct taps listed = {0, -1, -1};
		struct sweep sweep = {NULL, plan->main_op->filters, narrow ? images->type : WORD,
				      narrow ? plan->main_op->filter_type : WORD, taps, 0};
		for (int64_t channel = 0; channel < images->channels; channel += MAX_CHANNELS) {
			int64_t channels = min_of(MAX_CHANNELS, images->channels - channel),
				width = round_up(channels, LANES);
			for (int64_t first = 0, rows; first < xs->positions; first += rows) {
				rows = min_of(BLOCK_FLOATS / width, xs->positions - first);
				for (int64_t row = 0; row < rows; row++) {
					struct taps x = taps_at(xs, first + row);
					if (x.first != listed.first || x.end != listed.end)
						sweep.count = list_taps(images, line, listed = x, taps);
					sweep.image = float_at(line.image, sweep.type,
							       sweep.count ? tap_offset(xs, x, x.first) : 0);
					combine_position(sweep, channel, channel + channels, images->channel_step,
							 block + row * width, combine, narrow);
				}
				run_epilogue(plan->epilogue, worker,
					     (struct block){block, width, number * xs->positions + first, rows, channel,
							    channels});
			}
		}
	}
}

#define TASK(name, combine, narrow) \
	static void name(const void *plan, int64_t task, struct worker *w) { window_task(plan, task, w, combine, narrow); }
TASK(sum, SUM, false) TASK(largest, LARGEST, false) TASK(weighted_sum, WEIGHTED_SUM, false)
TASK(narrow_sum, SUM, true) TASK(narrow_largest, LARGEST, true) TASK(narrow_weighted_sum, WEIGHTED_SUM, true)
static task_function *const TASKS[][2] = {
	[SUM] = {sum, narrow_sum}, [LARGEST] = {largest, narrow_largest},
	[WEIGHTED_SUM] = {weighted_sum, narrow_weighted_sum},
};

bool run_window(struct engine *engine, const struct job *job)
{
	const struct window *main_op = job->main_op;
	int64_t positions = main_op->images.axes[2].positions, size = window_size(&main_op->images);
	double line_cycles = (double)positions * ceil_div(job->epilogue.columns, LANES) * (size + 4);
	struct plan plan = {main_op, &job->epilogue, job->epilogue.rows / positions,
			    max_of(1, TASK_CYCLES / line_cycles)};
	task_function *task = TASKS[main_op->combine][main_op->images.type != WORD || main_op->filter_type != WORD];
	return run_tasks(engine, workers_for(engine, line_cycles * plan.lines), task, &plan,
			 ceil_div(plan.lines, plan.lines_per_task),
			 BLOCK_FLOATS + size * sizeof(struct tap) / sizeof(float));
}
