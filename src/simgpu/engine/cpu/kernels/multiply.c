/* The matrix-multiplication core (GEMM) that product.c, convolution.c and winograd.c share: c = a b.
 *
 * `a` is [rows][depth] with dense rows, and is not packed. `b` is packed in panels of PANEL (16) columns,
 * each a dense [depth][PANEL], so a panel is read in one sweep. The micro-kernel, multiply_step, keeps the
 * sums of up to ROWS rows by PANELS panels in registers. For each k it loads one line of each panel,
 * broadcasts a[row][k], and accumulates. A copy of it is compiled for each number of rows and panels, so
 * edges need no masks. The depth is cut into chunks of at most DEPTH, and the next chunk is prefetched
 * meanwhile. */
#include "kernels.h"

/* The sums of one step fill most of the vector registers: 12 of 16, or 24 of 32. */
#if LANES == 16
enum { ROWS = 6, PANELS = 4, DEPTH = 96 };
#elif LANES == 8 || defined(__aarch64__)
enum { ROWS = 6, PANELS = 1, DEPTH = 256 };
#else
enum { ROWS = 3, PANELS = 1, DEPTH = 256 };
#endif
enum { VECTORS = PANEL / LANES, MIN_TASKS_EACH = 4 };

/* The arguments of one call of the micro-kernel. With `accumulates`, it adds to c and does not overwrite it. */
struct step {
	const float *a, *b;
	float *c;
	int64_t a_step, panel_step, c_step, depth;
	bool accumulates;
	uintptr_t prefetch; /* the part of the next panels that this step fetches into the cache */
};

INLINE void multiply_step(const struct step *step, const int rows, const int panels)
{
	vec sums[ROWS][PANELS * VECTORS];
	const float *a[ROWS], *b = step->b;
	const int64_t panel_step = step->panel_step, c_step = step->c_step, depth = step->depth;
	float *c = step->c;
	uintptr_t prefetch = step->prefetch;
	UNROLLED for (int i = 0; i < rows; i++) {
		a[i] = step->a + i * step->a_step;
		UNROLLED for (int j = 0; j < panels * VECTORS; j++)
			sums[i][j] = splat(0);
	}
#define ACCUMULATE(k)                                                                       \
	do {                                                                                \
		vec line[PANELS * VECTORS];                                                 \
		UNROLLED for (int j = 0; j < panels * VECTORS; j++)                         \
			line[j] = load(b + j / VECTORS * panel_step + j % VECTORS * LANES); \
		UNROLLED for (int i = 0; i < rows; i++) {                                   \
			vec factor = splat(a[i][k]);                                        \
			UNROLLED for (int j = 0; j < panels * VECTORS; j++)                 \
				sums[i][j] += factor * line[j];                             \
		}                                                                           \
		b += PANEL;                                                                 \
	} while (0)
	int64_t k = 0;
	for (; k + 2 <= depth; k += 2, prefetch += sizeof(float[PANEL])) {
		UNROLLED for (int j = 0; j < panels; j++)
			__builtin_prefetch((const void *)(prefetch + j * panel_step * sizeof(float)), 0, 2);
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
#define STEP(rows, panels) \
	static void step_##rows##_##panels(const struct step *step) { multiply_step(step, min_of(rows, ROWS), panels); }
#define STEPS(panels) STEP(1, panels) STEP(2, panels) STEP(3, panels) STEP(4, panels) STEP(5, panels) STEP(6, panels)
#define BY_ROWS(n) {step_1_##n, step_2_##n, step_3_##n, step_4_##n, step_5_##n, step_6_##n}
STEPS(1)
#if LANES == 16
STEPS(2) STEPS(3) STEPS(4)
static step_function *const steps[PANELS][6] = {BY_ROWS(1), BY_ROWS(2), BY_ROWS(3), BY_ROWS(4)};
#else
static step_function *const steps[PANELS][6] = {BY_ROWS(1)};
#endif

/* A chunk of panels stays in the first-level cache while all the rows pass over it, in nearly equal groups. */
void multiply(struct factors f, float *c, int64_t c_step)
{
	int32_t groups = ceil_div(f.rows, ROWS), base_rows = (int32_t)f.rows / groups,
		remainder = (int32_t)f.rows % groups;
	int64_t chunk = f.depth <= DEPTH ? f.depth : ceil_div(f.depth, ceil_div(f.depth, DEPTH));
	int64_t all_panels = ceil_div(f.columns, PANEL);
	struct step step = {.a_step = f.a_step, .panel_step = f.panel_step, .c_step = c_step};
	for (int64_t panel = 0; panel < all_panels; panel += PANELS)
		for (int64_t k = 0; k < f.depth; k += chunk) {
			step_function *const *by_rows = steps[min_of(PANELS, all_panels - panel) - 1];
			step.a = f.a + k, step.b = f.b + panel * f.panel_step + k * PANEL, step.c = c + panel * PANEL;
			step.depth = min_of(chunk, f.depth - k), step.accumulates = k;
			int64_t next_offset = k + chunk < f.depth ? chunk * PANEL : PANELS * f.panel_step - k * PANEL;
			uintptr_t next = (uintptr_t)step.b + next_offset * sizeof(float);
			for (int32_t group = 0; group < groups; group++) {
				int64_t rows = base_rows + (group < remainder);
				step.prefetch =
					group < 2 ? next + group * chunk * sizeof(float[PANEL]) / 2 : (uintptr_t)step.b;
				by_rows[rows - 1](&step);
				step.a += rows * f.a_step, step.c += rows * c_step;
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
		f.b += STRIP / PANEL * f.panel_step;
	}
}

/* Cuts `products` products of one shape into tasks. Each block of rows reads all its panels, and each block
 * of columns prepares its rows again. So the columns are cut only as far as it takes to keep the workers
 * equally busy. */
struct tiling tile_product(const struct engine *engine, int64_t products, int64_t rows, int64_t depth,
			   int64_t columns, int64_t max_rows)
{
	struct tiling t = {.workers = workers_for(engine, (double)products * rows * depth * columns / (2 * LANES))};
	t.rows = min_of(rows, round_up(ceil_div(rows, ceil_div(rows, max_rows)), ROWS));
	t.row_blocks = ceil_div(rows, t.rows);
	int64_t tasks = products * t.row_blocks, cuts = 1;
	while (tasks * cuts % t.workers && tasks * cuts < MIN_TASKS_EACH * t.workers)
		cuts++;
	t.columns = round_up(ceil_div(columns, cuts), PANEL);
	t.column_blocks = ceil_div(columns, t.columns);
	return t;
}
