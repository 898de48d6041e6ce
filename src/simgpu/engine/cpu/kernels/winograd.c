/* 3 x 3 convolution by Winograd's F(2 x 2) or F(4 x 4), which take 2.25 or 4 times fewer multiplications.
 *
 * The results are cut into tiles of `tile` x `tile` (2 or 4), each of which depends on (tile + 2)^2 pixels.
 * The filters were transformed by packing.c. The images' channels are dense, and a group has at least PANEL
 * of them, so vectors run along the channels, and later along the filters. A task takes some tiles through
 * three stages:
 *
 *   1. Transform each tile's pixels into its spectrum. Scratch holds these as [position][tile][channel].
 *   2. At each of the (tile + 2)^2 positions, multiply the spectra by a strip of filters (multiply.c), which
 *      gives [position][tile][filter].
 *   3. Transform the products back into results, and run the epilogue on them.
 *
 * The transforms add and subtract pixels from all over a tile, so each result is rounded as coarsely as the
 * largest of them. A tile or a filter that holds an outlier is therefore convolved directly. */
#include "kernels.h"

/* The interpolation points, which must be those of `gpuspec.filter_packing`. */
#define NEAR 0.625f
#define FAR 1.5f

/* A tile's energy is the sum of its squares. It may be this many times that of its quietest block of 2 x 2
 * pixels, where uniform data gives 4 or 9. The limit is a ratio, so it holds for data of any scale. A block of
 * zeros is no exception, since nothing in the tile says how small an error its results can bear. */
#define ENERGY_RATIO 2048.f

enum { MAX_TILE = MAX_SIDE - 2, MAX_BLOCKS = MAX_SIDE / 2, ALL_PANELS = (1 << STRIP / PANEL) - 1 };
enum { LINE = 2 * MAX_TILE * STRIP + PANEL }; /* floats in a line of results */
enum { MIN_TILES = 24, MAX_TILES = 64, CACHED_FLOATS = 64 << 10 };

struct plan {
	const struct convolution *main_op;
	const struct epilogue *epilogue;
	struct tiling tiling;
	int64_t channels, across, down, tiles;
	int64_t spectrum_step, product_step; /* between positions; never a multiple of the cache's size */
};

/* Applies the input transform along one axis: tile + 2 pixels d give as many positions t. */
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

/* Applies the output transform along one axis: tile + 2 products m give `tile` results y. */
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

/* The coordinates of a tile's first result. */
struct place {
	int64_t image, y, x;
};

INLINE struct place place_of(const struct plan *plan, int64_t number, const int tile)
{
	int64_t line = number / plan->across;
	return (struct place){line / plan->down, line % plan->down * tile, number % plan->across * tile};
}

INLINE struct place next_place(const struct plan *plan, struct place at, const int tile)
{
	if (at.x + tile < plan->across * tile)
		return (struct place){at.image, at.y, at.x + tile};
	if (at.y + tile < plan->down * tile)
		return (struct place){at.image, at.y + tile, 0};
	return (struct place){at.image + 1, 0, 0};
}

/* What the tiles of one task share while they meet one strip of at most STRIP filters. */
struct strip {
	const float *images, *filters; /* the group's channels, and the first panel of the strip */
	const float *zeros;            /* a pixel of padding */
	float *spare;                  /* room for the pixels of a tile, and for one tap of a panel */
	int64_t column, columns;
};

/* Points at the first `side` x `side` pixels of a tile, or at zeros for those in the padding. */
INLINE void find_pixels(const struct plan *plan, const struct strip *strip, struct place at,
			const float *pixels[MAX_SIDE][MAX_SIDE], const int side)
{
	const struct images *images = &plan->main_op->images;
	const struct axis *ys = &images->axes[1], *xs = &images->axes[2];
	const float *image = strip->images + at.image * images->image_step;
	const int64_t top = at.y - ys->before, left = at.x - xs->before;
	if (top >= 0 && top + side <= ys->length && left >= 0 && left + side <= xs->length) {
		UNROLLED for (int i = 0; i < side; i++)
			UNROLLED for (int j = 0; j < side; j++)
				pixels[i][j] = image + (top + i) * ys->step + (left + j) * xs->step;
		return;
	}
	UNROLLED for (int i = 0; i < side; i++)
		UNROLLED for (int j = 0; j < side; j++) {
			int64_t y = top + i, x = left + j;
			bool inside = y >= 0 && y < ys->length && x >= 0 && x < xs->length;
			pixels[i][j] = inside ? image + y * ys->step + x * xs->step : strip->zeros;
		}
}

/* Returns whether each pixel of a tile's first block that lies in the image has more than this energy. */
static bool first_pixels_exceed(const struct plan *plan, const struct strip *strip, struct place at, float energy)
{
	const float *pixels[MAX_SIDE][MAX_SIDE];
	find_pixels(plan, strip, at, pixels, 2);
	for (int i = 0; i < 4; i++) {
		const float *pixel = pixels[i / 2][i % 2];
		vec squares = {0};
		for (int64_t channel = 0; channel < plan->channels; channel += LANES) {
			vec values = gather(pixel + channel, 1, plan->channels - channel);
			squares += values * values;
		}
		if (pixel != strip->zeros && !(energy < sum_lanes(squares)))
			return false;
	}
	return true;
}

/* Returns whether no block that a result depends on is far quieter than its tile. The window of result number
 * n covers the whole of block (n + 1) / 2, along each axis. So if no such block is swamped by rounding, no
 * result is. An infinity, a NaN or a square that overflows fails the comparisons. */
INLINE bool is_free_of_outliers(const struct plan *plan, const struct strip *strip, struct place at,
				vec energies[MAX_BLOCKS][MAX_BLOCKS], const int tile)
{
	vec all = {0}, lowest = energies[0][0];
	UNROLLED for (int i = 0; i <= tile / 2; i++)
		UNROLLED for (int j = 0; j <= tile / 2; j++)
			all += energies[i][j], lowest = raw_min(lowest, energies[i][j]);
	const float needed = sum_lanes(all) / ENERGY_RATIO;
	if (needed == 0 || needed < sum_lanes(lowest)) /* this settles nearly every tile */
		return true;
	const struct axis *axes = plan->main_op->images.axes;
	const int64_t rows = min_of(tile, axes[1].positions - at.y), columns = min_of(tile, axes[2].positions - at.x);
	if (rows == 1 && columns == 1) /* a corner's one block has no other to be compared with */
		return first_pixels_exceed(plan, strip, at, needed);
	for (int64_t i = 0; i <= rows / 2; i++)
		for (int64_t j = 0; j <= columns / 2; j++)
			if (!(needed < sum_lanes(energies[i][j])))
				return false;
	return true;
}

/* Stores a tile's spectrum. Returns whether the tile is free of outliers, so that the spectrum can be used. */
INLINE bool transform_input_tile(const struct plan *plan, const struct strip *strip, struct place at, float *spectrum,
				 const int tile)
{
	const int side = tile + 2;
	const int64_t channels = plan->channels, step = plan->spectrum_step;
	const float *pixels[MAX_SIDE][MAX_SIDE];
	find_pixels(plan, strip, at, pixels, side);
	vec energies[MAX_BLOCKS][MAX_BLOCKS];
	UNROLLED for (int i = 0; i < side / 2; i++)
		UNROLLED for (int j = 0; j < side / 2; j++)
			energies[i][j] = splat(0);
	for (int64_t next = 0; next < channels; next += LANES) {
		int64_t channel = min_of(next, channels - LANES);
		vec half[MAX_SIDE][MAX_SIDE], in[MAX_SIDE], out[MAX_SIDE];
		for (int i = 0; i < side; i++) {
			UNROLLED for (int j = 0; j < side; j++)
				in[j] = load(pixels[i][j] + channel);
			UNROLLED for (int j = 0; j < side; j += 2)
				energies[i / 2][j / 2] = energies[i / 2][j / 2] + in[j] * in[j] + in[j + 1] * in[j + 1];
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
	return is_free_of_outliers(plan, strip, at, energies, tile);
}

/* Along one axis, a tap is the sum of two positions of its filter's transform, times these factors. */
struct recovery {
	int positions[2];
	float factors[2];
};

static struct recovery recovery_of(int tap, int tile)
{
	const float first = tile == 2 ? 1 : NEAR * NEAR * FAR * FAR;
	const float middle = tile == 2 ? 1 : NEAR * (NEAR * NEAR - FAR * FAR);
	if (tap == 1)
		return (struct recovery){{1, 2}, {middle, -middle}};
	return tap ? (struct recovery){{tile + 1, tile + 1}, {1, 0}} : (struct recovery){{0, 0}, {first, 0}};
}

/* Returns one tap of a panel, by channel. If the packing has not kept it, it is recovered into `buffer`. */
static const float *panel_tap(const struct plan *plan, const float *panel, int tap, float *buffer)
{
	const struct panels *panels = &plan->main_op->panels;
	const int64_t side = panels->tile + 2, count = plan->channels * PANEL;
	if (panels->keeps_taps)
		return panel + (side * side + tap) * panels->position_step;
	struct recovery y = recovery_of(tap / 3, panels->tile), x = recovery_of(tap % 3, panels->tile);
	memset(buffer, 0, count * sizeof *buffer);
	for (int i = 0; i < 2; i++)
		for (int j = 0; j < 2; j++) {
			const float *from = panel + (y.positions[i] * side + x.positions[j]) * panels->position_step;
			for (int64_t k = 0; k < count; k += LANES)
				store(buffer + k, load(buffer + k) + y.factors[i] * x.factors[j] * load(from + k));
		}
	return buffer;
}

/* Replaces the results of the panels whose bits are set in `chosen`. With the tile's pixels copied end to end,
 * each tap is one product over a run of them, of which the rows that wrap round the edge are dropped. */
static void convolve_directly(const struct plan *plan, const struct strip *strip, struct place at, unsigned chosen,
			      float *results, int64_t width)
{
	const int64_t tile = plan->main_op->panels.tile, side = tile + 2, channels = plan->channels;
	const float *pixels[MAX_SIDE][MAX_SIDE];
	find_pixels(plan, strip, at, pixels, side);
	for (int64_t i = 0; i < side * side; i++)
		copy_floats(strip->spare + i * channels, pixels[i / side][i % side], 1, channels);
	for (int64_t panel = 0; panel * PANEL < strip->columns; panel++) {
		if (!(chosen >> panel & 1))
			continue;
		const float *filters = strip->filters + panel * plan->main_op->panels.panel_step;
		for (int tap = 0; tap < 9; tap++) {
			float products[MAX_TILE * MAX_SIDE][PANEL];
			struct factors f = {
				.a = strip->spare + (tap / 3 * side + tap % 3) * channels,
				.b = panel_tap(plan, filters, tap, strip->spare + side * side * channels),
				.a_step = channels, .rows = (tile - 1) * side + tile, .depth = channels, .columns = PANEL};
			multiply(f, products[0], PANEL);
			for (int64_t i = 0; i < tile; i++)
				for (int64_t j = 0; j < tile; j++)
					for (int lane = 0; lane < PANEL; lane += LANES) {
						float *to = results + i * LINE + j * width + panel * PANEL + lane;
						store(to, (tap ? load(to) : splat(0)) +
								  load(products[i * side + j] + lane));
					}
		}
	}
}

/* Returns a bit for each panel of the strip in which packing.c has marked a filter with a NaN. */
static unsigned marked_panels(const struct panels *panels, const struct strip *strip)
{
	unsigned marked = 0;
	for (int64_t panel = 0; panel * PANEL < strip->columns; panel++) {
		vec sum = {0};
		for (int lane = 0; lane < PANEL; lane += LANES)
			sum += load(strip->filters + panel * panels->panel_step + lane);
		marked |= (unsigned)!!__builtin_isnan(sum_lanes(sum)) << panel;
	}
	return marked;
}

/* Turns one tile's products into results. `results` is the tile's corner in lines of LINE floats, whose
 * pixels are `width` apart. */
INLINE void transform_output_tile(const struct plan *plan, const float *products, float *results, int64_t width,
				  const int tile)
{
	const int side = tile + 2;
	const int64_t step = plan->product_step;
	for (int64_t filter = 0; filter < width; filter += LANES) {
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
				store(results + i * LINE + j * width + filter, out[i]);
		}
	}
}

/* Does stage 3. Tiles that lie side by side share the calls of `run_epilogue`, since each has a fixed cost. */
INLINE void output_tiles(const struct plan *plan, const struct strip *strip, struct worker *worker,
			 const float *products, struct place at, const bool *clean, int64_t tiles, const int tile)
{
	const struct axis *ys = &plan->main_op->images.axes[1], *xs = ys + 1;
	const int64_t width = round_up(strip->columns, PANEL);
	const unsigned marked = marked_panels(&plan->main_op->panels, strip);
	_Alignas(vec) float lines[MAX_TILE * LINE];
	for (int64_t i = 0; i < tiles;) {
		const struct place first = at;
		int64_t pixels = 0;
		do {
			transform_output_tile(plan, products + i * STRIP, lines + pixels * width, width, tile);
			if (marked || !clean[i])
				convolve_directly(plan, strip, at, clean[i] ? marked : ALL_PANELS,
						  lines + pixels * width, width);
			pixels += tile, at = next_place(plan, at, tile);
		} while (++i < tiles && at.x && (pixels + tile) * width <= LINE);
		for (int64_t y = first.y; y < min_of(first.y + tile, ys->positions); y++)
			run_epilogue(plan->epilogue, worker,
				     (struct block){lines + (y - first.y) * LINE, width,
						    (first.image * ys->positions + y) * xs->positions + first.x,
						    min_of(pixels, xs->positions - first.x), strip->column,
						    strip->columns});
	}
}

INLINE void winograd_task(const struct plan *plan, int64_t task, struct worker *worker, const int tile)
{
	const int positions = (tile + 2) * (tile + 2);
	const struct panels *panels = &plan->main_op->panels;
	const struct tiling *t = &plan->tiling;
	int64_t first = task % t->row_blocks * t->rows, rest = task / t->row_blocks;
	int64_t column = rest % t->column_blocks * t->columns, group = rest / t->column_blocks;
	int64_t tiles = min_of(t->rows, plan->tiles - first), end = min_of(column + t->columns, panels->filters);
	float *spectra = worker->scratch, *products = spectra + positions * plan->spectrum_step;
	float *zeros = memset(products + positions * plan->product_step, 0, plan->channels * sizeof(float));

	struct strip strip = {.images = (const float *)plan->main_op->images.data + group * plan->channels,
			      .zeros = zeros,
			      .spare = zeros + plan->channels};
	bool *clean = (bool *)(strip.spare + (positions + PANEL) * plan->channels);
	const struct place start = place_of(plan, first, tile);
	struct place at = start;
	for (int64_t i = 0; i < tiles; i++, at = next_place(plan, at, tile))
		clean[i] = transform_input_tile(plan, &strip, at, spectra + i * plan->channels, tile);
	for (; column < end; column += STRIP) {
		strip.filters = (const float *)panels->data + group * panels->group_step +
				column / PANEL * panels->panel_step;
		strip.column = group * panels->filters + column, strip.columns = min_of(STRIP, end - column);
		struct factors f = {.a = spectra, .b = strip.filters, .a_step = plan->channels,
				    .panel_step = panels->panel_step, .rows = tiles, .depth = plan->channels,
				    .columns = strip.columns};
		for (int position = 0; position < positions; position++) {
			multiply(f, products + position * plan->product_step, STRIP);
			f.a += plan->spectrum_step, f.b += panels->position_step;
		}
		output_tiles(plan, &strip, worker, products, start, clean, tiles, tile);
	}
}

static void task_by_2(const void *plan, int64_t task, struct worker *worker) { winograd_task(plan, task, worker, 2); }
static void task_by_4(const void *plan, int64_t task, struct worker *worker) { winograd_task(plan, task, worker, 4); }

bool run_winograd(struct engine *engine, const struct job *job)
{
	const struct convolution *main_op = job->main_op;
	const struct panels *panels = &main_op->panels;
	int64_t tile = panels->tile, positions = (tile + 2) * (tile + 2);
	struct plan plan = {
		.main_op = main_op, .epilogue = &job->epilogue, .channels = main_op->images.channels / panels->groups};
	plan.down = ceil_div(main_op->images.axes[1].positions, tile);
	plan.across = ceil_div(main_op->images.axes[2].positions, tile);
	plan.tiles = main_op->images.count * plan.down * plan.across;
	/* Filters that do not stay in the cache are shared by more tiles, even if those then do not either. */
	int64_t max_tiles = plan.channels * panels->filters > CACHED_FLOATS / 2 ? MAX_TILES : MIN_TILES;
	struct tiling t = plan.tiling =
		tile_product(engine, panels->groups, plan.tiles, positions * plan.channels, panels->filters, max_tiles);
	plan.spectrum_step = round_up(t.rows * plan.channels, 2 * PANEL) + PANEL;
	plan.product_step = t.rows * STRIP + PANEL;
	int64_t spare = (positions + PANEL) * plan.channels, flags = ceil_div(t.rows * sizeof(bool), sizeof(float));
	return run_tasks(engine, t.workers, tile == 2 ? task_by_2 : task_by_4, &plan,
			 panels->groups * t.row_blocks * t.column_blocks,
			 positions * (plan.spectrum_step + plan.product_step) + plan.channels + spare + flags);
}
