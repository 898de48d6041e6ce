/* The matrix-multiplication core (GEMM) that product.c, convolution.c and winograd.c share: c = a b.
 *
 * `a` is [rows][depth] with dense rows, and is not packed. `b` is packed in panels of PANEL (16) columns,
 * each a dense [depth][PANEL], so a panel is read in one sweep. The micro-kernel, multiply_step, keeps the
 * sums of up to ROWS rows by PANELS panels in registers. For each k it loads one line of each panel,
 * broadcasts a[row][k], and accumulates. A copy of it is compiled for each number of rows and panels, so
 * edges need no masks. The depth is cut into chunks of at most DEPTH, and the next chunk is prefetched
 * meanwhile.
 *
 * Panels of 16-bit floats are widened in registers if few rows meet them, when reading them is what takes the
 * time. For more rows, each chunk is widened once, into the first-level cache. */
#include "kernels.h"

/* The sums of one step fill most of the vector registers: 12 of 16, or 24 of 32. */
#if LANES == 16
enum { ROWS = 6, PANELS = 4, DEPTH = 96 };
#elif LANES == 8 || defined(__aarch64__)
enum { ROWS = 6, PANELS = 1, DEPTH = 256 };
#else
enum { ROWS = 3, PANELS = 1, DEPTH = 256 };
#endif
enum { VECTORS = PANEL / LANES, MIN_TASKS_EACH = 4, FEW_GROUPS = 2 };
enum { ONE_ROW_PANELS = 4 }; /* A single row needs several panels to hide the latency of its sums, and of memory. */

/* The arguments of one call of the micro-kernel. With `accumulates`, it adds to c and does not overwrite it. */
struct step {
	const float *a;
	const void *b;
	float *c;
	int64_t a_step, panel_step, c_step, depth;
	bool accumulates;
	uintptr_t prefetch; /* the part of the next panels that this step fetches into the cache */
	int64_t prefetch_step; /* in bytes, between those panels */
};

INLINE void multiply_step(const struct step *step, const int rows, const int panels, const int type)
{
	vec sums[ROWS][ONE_ROW_PANELS * VECTORS];
	const float *a[ROWS];
	const void *b = step->b;
	const int64_t panel_step = step->panel_step, c_step = step->c_step, depth = step->depth;
	float *c = step->c;
	uintptr_t prefetch = step->prefetch;
	const int64_t prefetch_step = step->prefetch_step;
	UNROLLED for (int i = 0; i < rows; i++) {
		a[i] = step->a + i * step->a_step;
		UNROLLED for (int j = 0; j < panels * VECTORS; j++)
			sums[i][j] = splat(0);
	}
#define ACCUMULATE(k)                                                                                               \
	do {                                                                                                        \
		vec line[ONE_ROW_PANELS * VECTORS];                                                                 \
		UNROLLED for (int j = 0; j < panels * VECTORS; j++)                                                 \
			line[j] = load_as(float_at(b, type, j / VECTORS * panel_step + j % VECTORS * LANES), type); \
		UNROLLED for (int i = 0; i < rows; i++) {                                                           \
			vec factor = splat(a[i][k]);                                                                \
			UNROLLED for (int j = 0; j < panels * VECTORS; j++)                                         \
				sums[i][j] += factor * line[j];                                                     \
		}                                                                                                   \
		b = float_at(b, type, PANEL);                                                                       \
	} while (0)
	int64_t k = 0;
	for (; k + 2 <= depth; k += 2, prefetch += LINE_BYTES) {
		UNROLLED for (int j = 0; j < panels; j++)
			__builtin_prefetch((const void *)(prefetch + j * prefetch_step), 0, 2);
		ACCUMULATE(k);
		ACCUMULATE(k + 1);
	}
	if (k < depth)
		ACCUMULATE(k);
	const bool accumulates = step->accumulates;
	UNROLLED for (int i = 0; i < rows; i++)
		UNROLLED for (int j = 0; j < panels * VECTORS; j++) {
			float *to = c + i * c_step + j * LANES;
			store(to, accumulates ? load(to) + sums[i][j] : sums[i][j]);
		}
}

typedef void step_function(const struct step *);
#define STEP(name, rows, panels, type) \
	static void name(const struct step *step) { multiply_step(step, min_of(rows, ROWS), panels, type); }
#define STEPS(name, panels, type)                                                                           \
	STEP(name##_1, 1, panels, type) STEP(name##_2, 2, panels, type) STEP(name##_3, 3, panels, type)     \
	STEP(name##_4, 4, panels, type) STEP(name##_5, 5, panels, type) STEP(name##_6, 6, panels, type)     \
	static step_function *const name[] = {name##_1, name##_2, name##_3, name##_4, name##_5, name##_6};
STEPS(floats, PANELS, WORD) STEPS(halves, PANELS, HALF) STEPS(bfloats, PANELS, BFLOAT)
#if LANES == 16
STEPS(one_panel, 1, WORD) STEPS(two_panels, 2, WORD) STEPS(three_panels, 3, WORD)
static step_function *const *const BY_PANELS[PANELS] = {one_panel, two_panels, three_panels, floats};
#define ONE_ROW(name) name##_1
#else
static step_function *const *const BY_PANELS[PANELS] = {floats};
STEP(floats_row, 1, ONE_ROW_PANELS, WORD) STEP(halves_row, 1, ONE_ROW_PANELS, HALF)
STEP(bfloats_row, 1, ONE_ROW_PANELS, BFLOAT)
#define ONE_ROW(name) name##_row
#endif
static step_function *const ROW_BY_TYPE[] = {
	[WORD] = ONE_ROW(floats), [HALF] = ONE_ROW(halves), [BFLOAT] = ONE_ROW(bfloats),
};

/* Returns the micro-kernels for this many panels, by their number of rows. */
INLINE step_function *const *steps_for(int64_t type, int64_t panels)
{
	if (panels > PANELS)
		return &ROW_BY_TYPE[type];
	return type == WORD ? BY_PANELS[panels - 1] : type == HALF ? halves : bfloats;
}

int64_t depth_chunk(int64_t depth) { return depth <= DEPTH ? depth : ceil_div(depth, ceil_div(depth, DEPTH)); }

/* A chunk of panels stays in the first-level cache while all the rows pass over it, in nearly equal groups. */
void multiply(struct factors f, float *c, int64_t c_step)
{
	int32_t groups = ceil_div(f.rows, ROWS), base_rows = (int32_t)f.rows / groups,
		remainder = (int32_t)f.rows % groups;
	int64_t chunk = depth_chunk(f.depth);
	int64_t all_panels = ceil_div(f.columns, PANEL), size = float_size(f.b_type);
	float widened[PANELS][DEPTH * PANEL] __attribute__((aligned(LINE_BYTES)));
	struct step step = {.a_step = f.a_step, .c_step = c_step, .prefetch_step = f.panel_step * size};
	for (int64_t panel = 0, panels; panel < all_panels; panel += panels) {
		int64_t left = all_panels - panel;
		panels = f.rows == 1 && left >= ONE_ROW_PANELS ? ONE_ROW_PANELS : min_of(PANELS, left);
		bool widens = f.b_type != WORD && (groups > FEW_GROUPS || panels < PANELS);
		step_function *const *by_rows = steps_for(widens ? WORD : f.b_type, panels);
		step.panel_step = widens ? DEPTH * PANEL : f.panel_step;
		for (int64_t k = 0; k < f.depth; k += chunk) {
			const void *b = float_at(panels_of(&f), f.b_type, panel * f.panel_step + k * PANEL);
			step.a = f.a + k, step.b = widens ? widened : b, step.c = c + panel * PANEL;
			step.depth = min_of(chunk, f.depth - k), step.accumulates = k || f.accumulates;
			for (int64_t i = 0; widens && i < panels; i++)
				widen_halves(widened[i], float_at(b, f.b_type, i * f.panel_step), f.b_type, 1,
					     step.depth * PANEL);
			int64_t next_offset = k + chunk < f.depth ? chunk * PANEL : panels * f.panel_step - k * PANEL;
			uintptr_t next = (uintptr_t)b + next_offset * size;
			for (int32_t group = 0; group < groups; group++) {
				int64_t rows = base_rows + (group < remainder), fetched = group * chunk * LINE_BYTES / 2;
				step.prefetch = fetched < chunk * PANEL * size ? next + fetched : (uintptr_t)b;
				by_rows[rows - 1](&step);
				step.a += rows * f.a_step, step.c += rows * c_step;
			}
		}
	}
}

/* Multiplies STRIP columns at a time into `strip`, and runs the epilogue on each. The product's first result
 * is at (`row`, `column`) of the job's results. */
void multiply_with_epilogue(struct factors f, const struct epilogue *epilogue, struct worker *worker, float *strip,
			    int64_t row, int64_t column)
{
	for (int64_t end = column + f.columns; column < end; column += STRIP) {
		f.columns = min_of(STRIP, end - column);
		int64_t width = round_up(f.columns, PANEL);
		multiply(f, strip, width);
		run_epilogue(epilogue, worker, (struct block){strip, width, row, f.rows, column, f.columns});
		set_panels(&f, float_at(panels_of(&f), f.b_type, STRIP / PANEL * f.panel_step), f.b_type);
	}
}

/* Cuts `products` products of one shape into tasks. Each block of rows reads all its panels, and each block
 * of columns prepares its rows again. So the columns are cut only as far as it takes to keep the workers
 * equally busy. */
struct tiling tile_product(const struct engine *engine, int64_t products, int64_t rows, int64_t depth,
			   int64_t columns, int64_t max_rows)
{
	/* However few the rows, the panels have to be read. */
	double cycles = (double)products * max_of(rows, LANES / 2) * depth * columns / (2 * LANES);
	struct tiling t = {.workers = workers_for(engine, cycles)};
	t.rows = min_of(rows, round_up(ceil_div(rows, ceil_div(rows, max_rows)), ROWS));
	t.row_blocks = ceil_div(rows, t.rows);
	int64_t tasks = products * t.row_blocks, cuts = 1;
	while (tasks * cuts % t.workers && tasks * cuts < MIN_TASKS_EACH * t.workers)
		cuts++;
	t.columns = round_up(ceil_div(columns, cuts), PANEL);
	t.column_blocks = ceil_div(columns, t.columns);
	return t;
}
