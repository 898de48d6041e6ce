/* The inner product of every convolution and matrix product. */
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

struct step {
	const float *a, *b;
	float *c;
	int64_t a_step, panel_step, c_step, depth;
	bool continues;
	uintptr_t ahead; /* the part of the next panels that this step fetches into the cache */
};

INLINE void multiply_step(const struct step *step, const int rows, const int panels)
{
	vec sums[ROWS][PANELS * VECTORS];
	const float *a[ROWS], *b = step->b;
	const int64_t panel_step = step->panel_step, c_step = step->c_step, depth = step->depth;
	float *c = step->c;
	uintptr_t ahead = step->ahead;
	UNROLLED for (int i = 0; i < rows; i++) {
		a[i] = step->a + i * step->a_step;
		UNROLLED for (int j = 0; j < panels * VECTORS; j++)
			sums[i][j] = splat(0);
	}
#define ACCUMULATE(k)                                                                                  \
	do {                                                                                           \
		vec line[PANELS * VECTORS];                                                            \
		UNROLLED for (int j = 0; j < panels * VECTORS; j++)                                    \
			line[j] = load(b + j / VECTORS * panel_step + j % VECTORS * LANES);            \
		UNROLLED for (int i = 0; i < rows; i++) {                                              \
			vec factor = splat(a[i][k]);                                                   \
			UNROLLED for (int j = 0; j < panels * VECTORS; j++)                            \
				sums[i][j] += factor * line[j];                                        \
		}                                                                                      \
		b += PANEL;                                                                            \
	} while (0)
	int64_t k = 0;
	for (; k + 2 <= depth; k += 2, ahead += sizeof(float[PANEL])) {
		UNROLLED for (int j = 0; j < panels; j++)
			__builtin_prefetch((const void *)(ahead + j * panel_step * sizeof(float)), 0, 2);
		ACCUMULATE(k);
		ACCUMULATE(k + 1);
	}
	if (k < depth)
		ACCUMULATE(k);
	const bool continues = step->continues;
	UNROLLED for (int i = 0; i < rows; i++)
		UNROLLED for (int j = 0; j < panels * VECTORS; j++) {
			float *to = c + i * c_step + j * LANES;
			store(to, continues ? load(to) + sums[i][j] : sums[i][j]);
		}
}

typedef void step_function(const struct step *);
#define STEP(rows, panels) \
	static void step_##rows##_##panels(const struct step *step) { multiply_step(step, least(rows, ROWS), panels); }
#define STEPS(panels) STEP(1, panels) STEP(2, panels) STEP(3, panels) STEP(4, panels) STEP(5, panels) STEP(6, panels)
#define BY_ROWS(n) {step_1_##n, step_2_##n, step_3_##n, step_4_##n, step_5_##n, step_6_##n}
STEPS(1)
#if LANES == 16
STEPS(2) STEPS(3) STEPS(4)
static step_function *const steps[PANELS][6] = {BY_ROWS(1), BY_ROWS(2), BY_ROWS(3), BY_ROWS(4)};
#else
static step_function *const steps[PANELS][6] = {BY_ROWS(1)};
#endif

/* A stretch of panels stays in the first-level cache while all the rows pass over it. */
void multiply(struct factors f, float *c, int64_t c_step)
{
	int32_t groups = pieces(f.rows, ROWS), fewest = (int32_t)f.rows / groups, fuller = (int32_t)f.rows % groups;
	int64_t stretch = f.depth <= DEPTH ? f.depth : pieces(f.depth, pieces(f.depth, DEPTH));
	int64_t all_panels = pieces(f.columns, PANEL);
	struct step step = {.a_step = f.a_step, .panel_step = f.panel_step, .c_step = c_step};
	for (int64_t panel = 0; panel < all_panels; panel += PANELS)
		for (int64_t k = 0; k < f.depth; k += stretch) {
			step_function *const *by_rows = steps[least(PANELS, all_panels - panel) - 1];
			step.a = f.a + k, step.b = f.b + panel * f.panel_step + k * PANEL, step.c = c + panel * PANEL;
			step.depth = least(stretch, f.depth - k), step.continues = k;
			int64_t onward = k + stretch < f.depth ? stretch * PANEL : PANELS * f.panel_step - k * PANEL;
			uintptr_t next = (uintptr_t)step.b + onward * sizeof(float);
			for (int32_t group = 0; group < groups; group++) {
				int64_t rows = fewest + (group < fuller);
				step.ahead = group < 2 ? next + group * stretch * sizeof(float[PANEL]) / 2 : (uintptr_t)step.b;
				by_rows[rows - 1](&step);
				step.a += rows * f.a_step, step.c += rows * c_step;
			}
		}
}

void multiply_and_finish(struct factors f, const struct tail *tail, struct worker *worker, float *strip,
			 int64_t row, int64_t column)
{
	for (int64_t end = column + f.columns; column < end; column += STRIP) {
		f.columns = least(STRIP, end - column);
		int64_t width = round_up(f.columns, PANEL);
		multiply(f, strip, width);
		finish(tail, worker, (struct block){strip, width, row, f.rows, column, f.columns});
		f.b += STRIP / PANEL * f.panel_step;
	}
}

/* Each block of rows reads all its panels, and each block of columns prepares its rows again. So the columns
 * are cut only as far as it takes to keep the workers equally busy. */
struct tiling tile_product(const struct engine *engine, int64_t products, int64_t rows, int64_t depth,
			   int64_t columns, int64_t most_rows)
{
	struct tiling t = {.workers = workers_for(engine, (double)products * rows * depth * columns / (2 * LANES))};
	t.rows = least(rows, round_up(pieces(rows, pieces(rows, most_rows)), ROWS));
	t.row_blocks = pieces(rows, t.rows);
	int64_t tasks = products * t.row_blocks, cuts = 1;
	while (tasks * cuts % t.workers && tasks * cuts < MIN_TASKS_EACH * t.workers)
		cuts++;
	t.columns = round_up(pieces(columns, cuts), PANEL);
	t.column_blocks = pieces(columns, t.columns);
	return t;
}
