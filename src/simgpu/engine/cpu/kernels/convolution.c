/* Convolution with packed filters, computed as a matrix product (im2col). Filters that were packed for
 * Winograd's method go to winograd.c.
 *
 * Each result position is a row, and each filter a column. A task copies the windows of a few positions into
 * scratch, each as one row [taps][channels of the group] with zeros for the padding. That is the order of the
 * weights in a panel, so multiply.c does the rest. Only a cache's worth of rows is unfolded at a time. A 1 x
 * 1 convolution of float32 images whose channels are last needs no copy, since its pixels already are such
 * rows. */
#include "kernels.h"

enum { MAX_ROWS = 96, MIN_ROWS = 12, CACHED_FLOATS = 64 << 10 };

struct plan {
	const struct convolution *main_op;
	const struct epilogue *epilogue;
	struct tiling tiling;
	int64_t channels, depth, row_step; /* the step is 0 unless the images already are the rows */
};

/* Returns the step between pixels if they are evenly spaced and each is its own window, and otherwise 0. */
static int64_t pointwise_step(const struct images *images)
{
	int64_t step = 0, span = 0;
	for (int i = SPATIAL - 1; i >= 0; i--) {
		const struct axis *axis = &images->axes[i];
		if (axis->size > 1 || axis->stride > 1 || axis->before || axis->positions != axis->length)
			return 0;
		if (axis->length == 1)
			continue;
		if (!axis->step || (step && axis->step != span))
			return 0;
		step = step ? step : axis->step, span = axis->step * axis->length;
	}
	if (images->type != WORD || images->channel_step != 1 ||
	    (images->count > 1 && step && images->image_step != span))
		return 0;
	return step ? step : images->image_step;
}

/* Copies the windows of `rows` positions, starting with number `row`, into dense rows at `to`. */
static void unfold(const struct plan *plan, int64_t group, int64_t row, int64_t rows, float *to)
{
	const struct images *images = &plan->main_op->images;
	const struct axis *zs = &images->axes[0], *ys = zs + 1, *xs = zs + 2;
	const int64_t channels = plan->channels, step = images->channel_step, size = window_size(images);
	const bool taps_adjoin = xs->step * xs->dilation == channels * step;
	int64_t number = row / xs->positions, position = row % xs->positions;
	for (; rows; number++, position = 0) {
		struct line line = line_at(images, number);
		const void *image = float_at(line.image, images->type, group * channels * step);
		int64_t lines_inside = (line.z.end - line.z.first) * (line.y.end - line.y.first);
		for (; rows && position < xs->positions; rows--, position++, to += plan->depth) {
			struct taps x = taps_at(xs, position);
			if (lines_inside * (x.end - x.first) < size)
				memset(to, 0, plan->depth * sizeof *to);
			if (x.first == x.end)
				continue;
			for (int64_t z = line.z.first; z < line.z.end; z++)
				for (int64_t y = line.y.first; y < line.y.end; y++) {
					int64_t from = tap_offset(zs, line.z, z) + tap_offset(ys, line.y, y);
					float *taps = to + (z * ys->size + y) * xs->size * channels;
					int64_t run = taps_adjoin ? x.end - x.first : 1;
					for (int64_t tap = x.first; tap < x.end; tap += run)
						read_floats(taps + tap * channels,
							    float_at(image, images->type, from + tap_offset(xs, x, tap)),
							    images->type, step, run * channels);
				}
		}
	}
}

static void convolution_task(const void *argument, int64_t task, struct worker *worker)
{
	const struct plan *plan = argument;
	const struct panels *panels = &plan->main_op->panels;
	const struct tiling *t = &plan->tiling;
	int64_t row = task % t->row_blocks * t->rows, rest = task / t->row_blocks;
	int64_t column = rest % t->column_blocks * t->columns, group = rest / t->column_blocks;
	float *strip = worker->scratch, *unfolded = strip + t->rows * STRIP;
	struct factors f = {.a = unfolded, .a_step = plan->depth, .panel_step = panels->panel_step,
			    .rows = min_of(t->rows, plan->epilogue->rows - row), .depth = plan->depth,
			    .columns = min_of(t->columns, panels->filters - column)};
	int64_t first_panel = group * panels->group_step + column / PANEL * panels->panel_step;
	set_panels(&f, float_at(panels->data, panels->type, first_panel), panels->type);
	if (plan->row_step) {
		f.a = (const float *)plan->main_op->images.data + row * plan->row_step + group * plan->channels;
		f.a_step = plan->row_step;
	} else {
		unfold(plan, group, row, f.rows, unfolded);
	}
	multiply_with_epilogue(f, plan->epilogue, worker, strip, row, group * panels->filters + column);
}

bool run_convolution(struct engine *engine, const struct job *job)
{
	const struct convolution *main_op = job->main_op;
	if (main_op->panels.tile)
		return run_winograd(engine, job);
	int64_t groups = main_op->panels.groups, channels = main_op->images.channels / groups;
	int64_t depth = channels * window_size(&main_op->images);
	int64_t max_rows = max_of(MIN_ROWS, min_of(CACHED_FLOATS / depth, MAX_ROWS));
	struct tiling t = tile_product(engine, groups, job->epilogue.rows, depth, main_op->panels.filters, max_rows);
	struct plan plan = {main_op, &job->epilogue, t, channels, depth, pointwise_step(&main_op->images)};
	return run_tasks(engine, t.workers, convolution_task, &plan, groups * t.row_blocks * t.column_blocks,
			 t.rows * (STRIP + (plan.row_step ? 0 : depth)));
}
