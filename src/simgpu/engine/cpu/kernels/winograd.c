/* 3 x 3 convolution by Winograd's F(2 x 2) or F(4 x 4), which take 2.25 or 4 times fewer products.
 * Tiles of the images are transformed, multiplied by the filters at each position of the transform, and
 * transformed back. The channels are dense, and there are at least PANEL of them in a group. */
#include "kernels.h"

/* The points of `gpuspec.packing`. */
#define NEAR 0.625f
#define FAR 1.5f

enum { FEWEST_TILES = 24, MOST_TILES = 64, CACHED_FLOATS = 64 << 10 };

struct plan {
	const struct convolution *head;
	const struct tail *tail;
	struct tiling tiling;
	int64_t channels, across, down, tiles;
	int64_t spectrum_step, product_step; /* between positions; never a multiple of the cache's size */
};

INLINE void transform(const vec *d, vec *t, const int tile)
{
	if (tile == 2) {
		t[0] = d[0] - d[2], t[1] = d[1] + d[2], t[2] = d[2] - d[1], t[3] = d[1] - d[3];
		return;
	}
	const float both = NEAR * NEAR * FAR * FAR, either = NEAR * NEAR + FAR * FAR;
	vec near_even = d[4] - FAR * FAR * d[2], near_odd = d[3] - FAR * FAR * d[1];
	vec far_even = d[4] - NEAR * NEAR * d[2], far_odd = d[3] - NEAR * NEAR * d[1];
	t[0] = d[4] + both * d[0] - either * d[2];
	t[1] = near_even + NEAR * near_odd, t[2] = near_even - NEAR * near_odd;
	t[3] = far_even + FAR * far_odd, t[4] = far_even - FAR * far_odd;
	t[5] = d[5] + both * d[1] - either * d[3];
}

INLINE void transform_back(const vec *m, vec *y, const int tile)
{
	if (tile == 2) {
		y[0] = m[0] + m[1] + m[2], y[1] = m[1] - m[2] - m[3];
		return;
	}
	vec near_even = m[1] + m[2], near_odd = m[1] - m[2], far_even = m[3] + m[4], far_odd = m[3] - m[4];
	y[0] = m[0] + near_even + far_even;
	y[1] = NEAR * near_odd + FAR * far_odd;
	y[2] = NEAR * NEAR * near_even + FAR * FAR * far_even;
	y[3] = m[5] + NEAR * NEAR * NEAR * near_odd + FAR * FAR * FAR * far_odd;
}

struct place {
	int64_t image, y, x;
};

INLINE struct place place_of(const struct plan *plan, int64_t number, const int tile)
{
	int64_t line = number / plan->across;
	return (struct place){line / plan->down, line % plan->down * tile, number % plan->across * tile};
}

INLINE void take_tile(const struct plan *plan, const float *data, struct place at, const float *zeros,
		      float *spectrum, const int tile)
{
	const int side = tile + 2;
	const struct images *images = &plan->head->images;
	const struct axis *ys = &images->axes[1], *xs = &images->axes[2];
	const int64_t channels = plan->channels, step = plan->spectrum_step;
	const float *pixels[MAX_SIDE][MAX_SIDE];
	for (int i = 0; i < side; i++)
		for (int j = 0; j < side; j++) {
			int64_t y = at.y + i - ys->before, x = at.x + j - xs->before;
			bool inside = y >= 0 && y < ys->length && x >= 0 && x < xs->length;
			pixels[i][j] = inside ? data + at.image * images->image_step + y * ys->step + x * xs->step : zeros;
		}
	for (int64_t next = 0; next < channels; next += LANES) {
		int64_t channel = least(next, channels - LANES);
		vec half[MAX_SIDE][MAX_SIDE], in[MAX_SIDE], out[MAX_SIDE];
		for (int i = 0; i < side; i++) {
			UNROLLED for (int j = 0; j < side; j++)
				in[j] = load(pixels[i][j] + channel);
			transform(in, out, tile);
			UNROLLED for (int j = 0; j < side; j++)
				half[j][i] = out[j];
		}
		for (int j = 0; j < side; j++) {
			transform(half[j], out, tile);
			UNROLLED for (int i = 0; i < side; i++)
				store(spectrum + (i * side + j) * step + channel, out[i]);
		}
	}
}

INLINE void give_tile(const struct plan *plan, struct worker *worker, const float *products, struct place at,
		      int64_t column, int64_t columns, const int tile)
{
	const int side = tile + 2;
	const int64_t step = plan->product_step;
	_Alignas(vec) float results[MAX_SIDE - 2][MAX_SIDE - 2][STRIP];
	for (int64_t filter = 0; filter < columns; filter += LANES) {
		vec half[MAX_SIDE][MAX_SIDE], in[MAX_SIDE], out[MAX_SIDE];
		for (int i = 0; i < side; i++) {
			UNROLLED for (int j = 0; j < side; j++)
				in[j] = load(products + (i * side + j) * step + filter);
			transform_back(in, out, tile);
			UNROLLED for (int j = 0; j < tile; j++)
				half[j][i] = out[j];
		}
		for (int j = 0; j < tile; j++) {
			transform_back(half[j], out, tile);
			UNROLLED for (int i = 0; i < tile; i++)
				store(&results[i][j][filter], out[i]);
		}
	}
	int64_t height = plan->head->images.axes[1].positions, width = plan->head->images.axes[2].positions;
	for (int64_t i = 0; i < least(tile, height - at.y); i++)
		finish(plan->tail, worker,
		       (struct block){results[i][0], STRIP, (at.image * height + at.y + i) * width + at.x,
				      least(tile, width - at.x), column, columns});
}

INLINE void winograd_task(const struct plan *plan, int64_t task, struct worker *worker, const int tile)
{
	const int positions = (tile + 2) * (tile + 2);
	const struct panels *panels = &plan->head->panels;
	const struct tiling *t = &plan->tiling;
	int64_t first = task % t->row_blocks * t->rows, rest = task / t->row_blocks;
	int64_t column = rest % t->column_blocks * t->columns, group = rest / t->column_blocks;
	int64_t tiles = least(t->rows, plan->tiles - first), end = least(column + t->columns, panels->filters);
	float *spectra = worker->scratch, *products = spectra + positions * plan->spectrum_step;
	float *zeros = memset(products + positions * plan->product_step, 0, plan->channels * sizeof(float));

	const float *data = plan->head->images.data + group * plan->channels;
	for (int64_t i = 0; i < tiles; i++)
		take_tile(plan, data, place_of(plan, first + i, tile), zeros, spectra + i * plan->channels, tile);
	for (; column < end; column += STRIP) {
		struct factors f = {spectra, panels->data + group * panels->group_step + column / PANEL * panels->panel_step,
				    plan->channels, panels->panel_step, tiles, plan->channels, least(STRIP, end - column)};
		for (int position = 0; position < positions; position++) {
			multiply(f, products + position * plan->product_step, STRIP);
			f.a += plan->spectrum_step, f.b += panels->position_step;
		}
		for (int64_t i = 0; i < tiles; i++)
			give_tile(plan, worker, products + i * STRIP, place_of(plan, first + i, tile),
				  group * panels->filters + column, f.columns, tile);
	}
}

static void task_by_2(const void *plan, int64_t task, struct worker *worker) { winograd_task(plan, task, worker, 2); }
static void task_by_4(const void *plan, int64_t task, struct worker *worker) { winograd_task(plan, task, worker, 4); }

bool run_winograd(struct engine *engine, const struct job *job)
{
	const struct convolution *head = job->head;
	const struct panels *panels = &head->panels;
	int64_t tile = panels->tile, positions = (tile + 2) * (tile + 2);
	struct plan plan = {.head = head, .tail = &job->tail, .channels = head->images.channels / panels->groups};
	plan.down = pieces(head->images.axes[1].positions, tile);
	plan.across = pieces(head->images.axes[2].positions, tile);
	plan.tiles = head->images.count * plan.down * plan.across;
	/* Filters that do not stay in the cache are shared by more tiles, even if those then do not either. */
	int64_t most_tiles = plan.channels * panels->filters > CACHED_FLOATS / 2 ? MOST_TILES : FEWEST_TILES;
	struct tiling t = plan.tiling =
		tile_product(engine, panels->groups, plan.tiles, positions * plan.channels, panels->filters, most_tiles);
	plan.spectrum_step = round_up(t.rows * plan.channels, 2 * PANEL) + PANEL;
	plan.product_step = t.rows * STRIP + PANEL;
	return run_tasks(engine, t.workers, tile == 2 ? task_by_2 : task_by_4, &plan,
			 panels->groups * t.row_blocks * t.column_blocks,
			 positions * (plan.spectrum_step + plan.product_step) + plan.channels);
}
