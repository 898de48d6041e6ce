/* Convolution with unpacked filters, a wide window and few positions. Training needs it: the gradient of a
 * layer's filters is such a convolution, whose window is as large as an image.
 *
 * Unfolding such windows would cost as much as multiplying them. So a task keeps all its sums in scratch, as
 * [images][positions][filters], and both operands stream past them once. For each channel and each chunk of
 * at most CHUNK taps, it packs PANEL (16) filters into a small panel [taps][PANEL], and adds their products
 * to the sums of every position. Vectors run along the filters. Pixels are broadcast from where they lie, for
 * up to ROWS images at once. */
#include "kernels.h"

enum { VECTORS = PANEL / LANES, ROWS = VECTORS > 2 ? 3 : 6, CHUNK = 128, MAX_SUMS = 32 << 10 };

struct plan {
	const struct correlation *main_op;
	const struct epilogue *epilogue;
	int64_t positions, images, columns, image_blocks, column_blocks;
};

/* The arguments of the micro-kernel: some lines of taps, for several images at one position. `a` points at
 * the pixels, `b` into the panel, and `c` at the sums. */
struct patch {
	const float *a, *b;
	float *c;
	int64_t image_step, c_step, lines, a_line_step, b_line_step, taps, a_step;
};

INLINE void add_patch(const struct patch *p, const int rows)
{
	vec sums[ROWS][VECTORS] = {0};
	const int64_t image_step = p->image_step, a_step = p->a_step, taps = p->taps;
	for (int64_t line = 0; line < p->lines; line++) {
		const float *a = p->a + line * p->a_line_step, *b = p->b + line * p->b_line_step;
		for (int64_t tap = 0; tap < taps; tap++)
			UNROLLED for (int i = 0; i < rows; i++) {
				vec factor = splat(a[tap * a_step + i * image_step]);
				UNROLLED for (int j = 0; j < VECTORS; j++)
					sums[i][j] += factor * load(b + tap * PANEL + j * LANES);
			}
	}
	UNROLLED for (int i = 0; i < rows; i++)
		UNROLLED for (int j = 0; j < VECTORS; j++) {
			float *to = p->c + i * p->c_step + j * LANES;
			store(to, load(to) + sums[i][j]);
		}
}

#define ADD_ROWS(rows) static void add_##rows(const struct patch *p) { add_patch(p, min_of(rows, ROWS)); }
ADD_ROWS(1) ADD_ROWS(2) ADD_ROWS(3) ADD_ROWS(4) ADD_ROWS(5) ADD_ROWS(6)
static void (*const add_rows[])(const struct patch *) = {add_1, add_2, add_3, add_4, add_5, add_6};

/* A panel of filters over a rectangle of taps in one plane of one channel, and `count` images to apply it to. */
struct chunk {
	const float *images, *panel;
	int64_t count, z, y, lines, x, taps;
};

/* Returns those of the taps that are among the `count` that start at `first`. */
INLINE struct taps within(struct taps taps, int64_t first, int64_t count)
{
	return (struct taps){taps.start, max_of(taps.first, first), min_of(taps.end, first + count)};
}

/* Adds a chunk's products to the sums of every position, leaving out the taps that fall in the padding. */
static void add_chunk(const struct plan *plan, const struct chunk *s, float *sums, int64_t width)
{
	const struct images *images = &plan->main_op->images;
	const struct axis *zs = &images->axes[0], *ys = zs + 1, *xs = zs + 2;
	const int64_t groups = ceil_div(s->count, ROWS), base_rows = s->count / groups, remainder = s->count % groups;
	struct patch p = {.image_step = images->image_step, .c_step = plan->positions * width,
			  .a_line_step = ys->dilation * ys->step, .b_line_step = s->taps * PANEL,
			  .a_step = xs->dilation * xs->step};
	for (int64_t i = 0; i < zs->positions; i++)
		for (int64_t j = 0; j < ys->positions; j++)
			for (int64_t k = 0; k < xs->positions; k++, sums += width) {
				struct taps z = within(taps_at(zs, i), s->z, 1),
					    y = within(taps_at(ys, j), s->y, s->lines);
				struct taps x = within(taps_at(xs, k), s->x, s->taps);
				p.lines = y.end - y.first, p.taps = x.end - x.first;
				if (z.first >= z.end || p.lines <= 0 || p.taps <= 0)
					continue;
				const float *a = s->images + tap_offset(zs, z, s->z) + tap_offset(ys, y, y.first) +
						 tap_offset(xs, x, x.first);
				p.b = s->panel + ((y.first - s->y) * s->taps + x.first - s->x) * PANEL;
				for (int64_t group = 0, done = 0; group < groups; group++) {
					int64_t rows = base_rows + (group < remainder);
					p.a = a + done * p.image_step, p.c = sums + done * p.c_step;
					add_rows[rows - 1](&p);
					done += rows;
				}
			}
}

static void correlation_task(const void *argument, int64_t task, struct worker *worker)
{
	const struct plan *plan = argument;
	const struct correlation *op = plan->main_op;
	const struct axis *zs = &op->images.axes[0], *ys = zs + 1, *xs = zs + 2;
	int64_t image = task % plan->image_blocks * plan->images, rest = task / plan->image_blocks;
	int64_t column = rest % plan->column_blocks * plan->columns, group = rest / plan->column_blocks;
	int64_t columns = min_of(plan->columns, op->filters - column), width = round_up(columns, PANEL);
	int64_t channels = op->images.channels / op->groups, max_lines = max_of(1, CHUNK / xs->size);
	float *panel = worker->scratch, *sums = panel + CHUNK * PANEL;
	struct chunk s = {.panel = panel, .count = min_of(plan->images, op->images.count - image)};
	memset(sums, 0, s.count * plan->positions * width * sizeof *sums);
	column += group * op->filters;

	for (int64_t channel = 0; channel < channels; channel++) {
		s.images = (const float *)op->images.data + image * op->images.image_step +
			   (group * channels + channel) * op->images.channel_step;
		for (s.z = 0; s.z < zs->size; s.z++)
			for (s.y = 0; s.y < ys->size; s.y += max_lines)
				for (s.x = 0; s.x < xs->size; s.x += CHUNK) {
					s.lines = min_of(max_lines, ys->size - s.y);
					s.taps = min_of(CHUNK, xs->size - s.x);
					const float *corner = op->data + channel * op->channel_step +
							      s.z * op->tap_steps[0] + s.y * op->tap_steps[1] +
							      s.x * op->tap_steps[2];
					for (int64_t done = 0; done < columns; done += PANEL) {
						for (int64_t line = 0; line < s.lines; line++)
							pack_panel(panel + line * s.taps * PANEL,
								   corner + line * op->tap_steps[1] +
									   (column + done) * op->filter_step,
								   s.taps, op->tap_steps[2],
								   min_of(PANEL, columns - done), op->filter_step);
						add_chunk(plan, &s, sums + done, width);
					}
				}
	}
	run_epilogue(plan->epilogue, worker,
		     (struct block){sums, width, image * plan->positions, s.count * plan->positions, column, columns});
}

/* Every task reads much of both operands, so there are no more than it takes to keep the workers busy. */
bool run_correlation(struct engine *engine, const struct job *job)
{
	const struct correlation *op = job->main_op;
	const int64_t count = op->images.count, panels = ceil_div(op->filters, PANEL);
	double products = (double)job->epilogue.rows * op->images.channels * window_size(&op->images) * panels;
	int64_t workers = workers_for(engine, products), wanted = ceil_div(workers, op->groups);
	struct plan plan = {.main_op = op, .epilogue = &job->epilogue, .positions = job->epilogue.rows / count};
	plan.columns = min_of(ceil_div(panels, wanted) * PANEL, STRIP);
	plan.column_blocks = ceil_div(op->filters, plan.columns);
	int64_t images_that_fit = max_of(ROWS, MAX_SUMS / (plan.positions * plan.columns));
	plan.images = ceil_div(count, max_of(ceil_div(count, images_that_fit), ceil_div(wanted, plan.column_blocks)));
	plan.image_blocks = ceil_div(count, plan.images);
	return run_tasks(engine, workers, correlation_task, &plan, op->groups * plan.column_blocks * plan.image_blocks,
			 CHUNK * PANEL + plan.images * plan.positions * plan.columns);
}
