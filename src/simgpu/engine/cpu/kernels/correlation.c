/* Convolution with a wide window and few positions, as the gradient of a layer's filters is. The results
 * stay in scratch, and both operands stream past them once, a stretch of taps at a time. */
#include "kernels.h"

enum { VECTORS = PANEL / LANES, ROWS = VECTORS > 2 ? 3 : 6, STRETCH = 128, MOST_SUMS = 32 << 10 };

struct plan {
	const struct correlation *head;
	const struct tail *tail;
	int64_t positions, images, columns, image_blocks, column_blocks;
};

/* Some lines of taps, for several images at one position. */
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

#define ADD_ROWS(rows) static void add_##rows(const struct patch *p) { add_patch(p, least(rows, ROWS)); }
ADD_ROWS(1) ADD_ROWS(2) ADD_ROWS(3) ADD_ROWS(4) ADD_ROWS(5) ADD_ROWS(6)
static void (*const add_rows[])(const struct patch *) = {add_1, add_2, add_3, add_4, add_5, add_6};

/* A panel of filters over a rectangle of taps in one plane of one channel. */
struct stretch {
	const float *images, *panel;
	int64_t count, z, y, lines, x, taps;
};

INLINE struct taps within(struct taps taps, int64_t first, int64_t count)
{
	return (struct taps){taps.start, most(taps.first, first), least(taps.end, first + count)};
}

static void add_stretch(const struct plan *plan, const struct stretch *s, float *sums, int64_t width)
{
	const struct images *images = &plan->head->images;
	const struct axis *zs = &images->axes[0], *ys = zs + 1, *xs = zs + 2;
	const int64_t groups = pieces(s->count, ROWS), fewest = s->count / groups, fuller = s->count % groups;
	struct patch p = {.image_step = images->image_step, .c_step = plan->positions * width,
			  .a_line_step = ys->dilation * ys->step, .b_line_step = s->taps * PANEL,
			  .a_step = xs->dilation * xs->step};
	for (int64_t i = 0; i < zs->positions; i++)
		for (int64_t j = 0; j < ys->positions; j++)
			for (int64_t k = 0; k < xs->positions; k++, sums += width) {
				struct taps z = within(taps_at(zs, i), s->z, 1), y = within(taps_at(ys, j), s->y, s->lines);
				struct taps x = within(taps_at(xs, k), s->x, s->taps);
				p.lines = y.end - y.first, p.taps = x.end - x.first;
				if (z.first >= z.end || p.lines <= 0 || p.taps <= 0)
					continue;
				const float *a = s->images + tap_offset(zs, z, s->z) + tap_offset(ys, y, y.first) +
						 tap_offset(xs, x, x.first);
				p.b = s->panel + ((y.first - s->y) * s->taps + x.first - s->x) * PANEL;
				for (int64_t group = 0, done = 0; group < groups; group++) {
					int64_t rows = fewest + (group < fuller);
					p.a = a + done * p.image_step, p.c = sums + done * p.c_step;
					add_rows[rows - 1](&p);
					done += rows;
				}
			}
}

static void correlation_task(const void *argument, int64_t task, struct worker *worker)
{
	const struct plan *plan = argument;
	const struct correlation *h = plan->head;
	const struct axis *zs = &h->images.axes[0], *ys = zs + 1, *xs = zs + 2;
	int64_t image = task % plan->image_blocks * plan->images, rest = task / plan->image_blocks;
	int64_t column = rest % plan->column_blocks * plan->columns, group = rest / plan->column_blocks;
	int64_t columns = least(plan->columns, h->filters - column), width = round_up(columns, PANEL);
	int64_t channels = h->images.channels / h->groups, most_lines = most(1, STRETCH / xs->size);
	float *panel = worker->scratch, *sums = panel + STRETCH * PANEL;
	struct stretch s = {.panel = panel, .count = least(plan->images, h->images.count - image)};
	memset(sums, 0, s.count * plan->positions * width * sizeof *sums);
	column += group * h->filters;

	for (int64_t channel = 0; channel < channels; channel++) {
		s.images = h->images.data + image * h->images.image_step + (group * channels + channel) * h->images.channel_step;
		for (s.z = 0; s.z < zs->size; s.z++)
			for (s.y = 0; s.y < ys->size; s.y += most_lines)
				for (s.x = 0; s.x < xs->size; s.x += STRETCH) {
					s.lines = least(most_lines, ys->size - s.y), s.taps = least(STRETCH, xs->size - s.x);
					const float *corner = h->data + channel * h->channel_step + s.z * h->tap_steps[0] +
							      s.y * h->tap_steps[1] + s.x * h->tap_steps[2];
					for (int64_t done = 0; done < columns; done += PANEL) {
						for (int64_t line = 0; line < s.lines; line++)
							pack_panel(panel + line * s.taps * PANEL,
								   corner + line * h->tap_steps[1] + (column + done) * h->filter_step,
								   s.taps, h->tap_steps[2], least(PANEL, columns - done), h->filter_step);
						add_stretch(plan, &s, sums + done, width);
					}
				}
	}
	finish(plan->tail, worker,
	       (struct block){sums, width, image * plan->positions, s.count * plan->positions, column, columns});
}

/* Every task reads much of both operands, so there are no more than it takes to keep the workers busy. */
bool run_correlation(struct engine *engine, const struct job *job)
{
	const struct correlation *h = job->head;
	const int64_t count = h->images.count, panels = pieces(h->filters, PANEL);
	double products = (double)job->tail.rows * h->images.channels * window_size(&h->images) * panels;
	int64_t workers = workers_for(engine, products), wanted = pieces(workers, h->groups);
	struct plan plan = {.head = h, .tail = &job->tail, .positions = job->tail.rows / count};
	plan.columns = least(pieces(panels, wanted) * PANEL, STRIP);
	plan.column_blocks = pieces(h->filters, plan.columns);
	int64_t fitting = most(ROWS, MOST_SUMS / (plan.positions * plan.columns));
	plan.images = pieces(count, most(pieces(count, fitting), pieces(wanted, plan.column_blocks)));
	plan.image_blocks = pieces(count, plan.images);
	return run_tasks(engine, workers, correlation_task, &plan, h->groups * plan.column_blocks * plan.image_blocks,
			 STRETCH * PANEL + plan.images * plan.positions * plan.columns);
}
