/* Pools and depthwise convolutions: a vector holds neighbouring channels of one position. */
#include "kernels.h"

enum { BLOCK_FLOATS = 4096, MOST_CHANNELS = 1024, WIDE = 8, TASK_CYCLES = 20000 };

struct plan {
	const struct window *head;
	const struct tail *tail;
	int64_t lines, lines_each;
};

/* Where a tap lies, from the window's start in the image and in the filters. */
struct tap {
	int64_t pixel, filter;
};

static int64_t list_taps(const struct images *images, struct line line, struct taps x, struct tap *taps)
{
	const struct axis *zs = &images->axes[0], *ys = zs + 1, *xs = zs + 2;
	struct tap *tap = taps;
	for (int64_t k = line.z.first; k < line.z.end; k++)
		for (int64_t i = line.y.first; i < line.y.end; i++)
			for (int64_t j = x.first; j < x.end; j++)
				*tap++ = (struct tap){
					tap_offset(zs, line.z, k) + tap_offset(ys, line.y, i) + (j - x.first) * xs->dilation * xs->step,
					((k * ys->size + i) * xs->size + j) * images->channels};
	return tap - taps;
}

struct sweep {
	const float *image, *filters;
	const struct tap *taps;
	int64_t count;
};

INLINE void combine_vectors(struct sweep s, int64_t channel, float *to, const int combine, const int vectors)
{
	vec results[WIDE];
	UNROLLED for (int i = 0; i < vectors; i++)
		results[i] = neutral(combine);
	for (const struct tap *tap = s.taps; tap < s.taps + s.count; tap++)
		UNROLLED for (int i = 0; i < vectors; i++) {
			vec pixel = load(s.image + tap->pixel + channel + i * LANES);
			if (combine == WEIGHTED_SUM)
				results[i] += pixel * load(s.filters + tap->filter + channel + i * LANES);
			else
				results[i] = combined(combine, pixel, results[i]);
		}
	UNROLLED for (int i = 0; i < vectors; i++)
		store(to + i * LANES, results[i]);
}

INLINE void combine_position(struct sweep s, int64_t channel, int64_t end, int64_t step, float *to, const int combine)
{
#define WHILE_THERE_ARE(vectors)                                                                              \
	for (; step == 1 && channel + vectors * LANES <= end; channel += vectors * LANES, to += vectors * LANES) \
	combine_vectors(s, channel, to, combine, vectors)
	WHILE_THERE_ARE(WIDE);
	WHILE_THERE_ARE(4);
	WHILE_THERE_ARE(2);
	WHILE_THERE_ARE(1);
	for (; channel < end; channel++) {
		vec result = neutral(combine);
		for (const struct tap *tap = s.taps; tap < s.taps + s.count; tap++) {
			vec pixel = splat(s.image[tap->pixel + channel * step]);
			result = combine == WEIGHTED_SUM ? result + pixel * s.filters[tap->filter + channel]
							 : combined(combine, pixel, result);
		}
		*to++ = result[0];
	}
}

INLINE void window_task(const struct plan *plan, int64_t task, struct worker *worker, const int combine)
{
	const struct images *images = &plan->head->images;
	const struct axis *xs = &images->axes[2];
	float *block = worker->scratch;
	struct tap *taps = (struct tap *)(block + BLOCK_FLOATS);
	for (int64_t number = task * plan->lines_each; number < least((task + 1) * plan->lines_each, plan->lines); number++) {
		struct line line = line_at(images, number);
		struct taps listed = {0, -1, -1};
		struct sweep sweep = {NULL, plan->head->filters, taps, 0};
		for (int64_t channel = 0; channel < images->channels; channel += MOST_CHANNELS) {
			int64_t channels = least(MOST_CHANNELS, images->channels - channel), width = round_up(channels, LANES);
			for (int64_t first = 0, rows; first < xs->positions; first += rows) {
				rows = least(BLOCK_FLOATS / width, xs->positions - first);
				for (int64_t row = 0; row < rows; row++) {
					struct taps x = taps_at(xs, first + row);
					if (x.first != listed.first || x.end != listed.end)
						sweep.count = list_taps(images, line, listed = x, taps);
					sweep.image = line.image + (sweep.count ? tap_offset(xs, x, x.first) : 0);
					combine_position(sweep, channel, channel + channels, images->channel_step,
							 block + row * width, combine);
				}
				finish(plan->tail, worker,
				       (struct block){block, width, number * xs->positions + first, rows, channel, channels});
			}
		}
	}
}

static void sums(const void *plan, int64_t task, struct worker *w) { window_task(plan, task, w, SUM); }
static void maxima(const void *plan, int64_t task, struct worker *w) { window_task(plan, task, w, LARGEST); }
static void weighted(const void *plan, int64_t task, struct worker *w) { window_task(plan, task, w, WEIGHTED_SUM); }

bool run_window(struct engine *engine, const struct job *job)
{
	const struct window *head = job->head;
	int64_t positions = head->images.axes[2].positions, size = window_size(&head->images);
	double line_cycles = (double)positions * pieces(job->tail.columns, LANES) * (size + 4);
	struct plan plan = {head, &job->tail, job->tail.rows / positions, most(1, TASK_CYCLES / line_cycles)};
	task_function *task = head->combine == SUM ? sums : head->combine == LARGEST ? maxima : weighted;
	return run_tasks(engine, workers_for(engine, line_cycles * plan.lines), task, &plan,
			 pieces(plan.lines, plan.lines_each), BLOCK_FLOATS + size * sizeof(struct tap) / sizeof(float));
}
