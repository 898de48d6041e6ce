/* The TransposedBlockProduct main op, which carries a gradient back through a quantised matrix.
 *
 * A task computes a block of rows by STRIP columns. It goes down the matrix a band of rows at a time, expands
 * the band's part of those columns into panels that stay in the cache, and hands them to multiply.c. */
#include "block_formats.h"

enum { BAND = 192, MAX_ROWS = 512, TASKS_EACH = 4 };

struct plan {
	const struct block_product *product;
	const struct epilogue *epilogue;
	int64_t rows, strips;
};

/* Stores group `number` of a panel's rows as a dense [GROUP][PANEL]. */
INLINE void expand_group(const struct blocks *matrix, int64_t panel, int64_t number, float *to,
			 const enum format format)
{
	const int64_t b = number / LAYOUTS[format].groups;
	const uint8_t *block = matrix->codes + (panel * matrix->blocks + b) * LAYOUTS[format].words * WORD_BYTES;
	UNROLLED for (int lane = 0; lane < PANEL; lane += LANES) {
		struct run shared = run_at(matrix, panel * matrix->runs + b / matrix->span, lane, format);
		const struct group group = group_at(block + 4 * lane, number % LAYOUTS[format].groups, shared, format);
		UNROLLED for (int i = 0; i < QUADS; i++)
			UNROLLED for (int k = 0; k < 4; k++)
				store(to + (4 * i + k) * PANEL + lane, weight_of(&group, 4 * i + k, format));
	}
}

#define KERNEL(format)                                                                                     \
	static void expand_##format(const struct blocks *matrix, int64_t panel, int64_t number, float *to) \
	{                                                                                                  \
		expand_group(matrix, panel, number, to, format);                                           \
	}
KERNEL(Q2) KERNEL(Q4) KERNEL(Q5) KERNEL(Q8) KERNEL(Q4K) KERNEL(Q5K) KERNEL(Q6K)
static __typeof__(expand_Q2) *const EXPAND[FORMATS] = BY_FORMAT(expand);

/* Stores `f.depth` rows from `first`, and `f.columns` columns from `column`, as panels of [BAND][PANEL]. */
static void expand_band(const struct blocks *matrix, struct factors f, int64_t first, int64_t column, float *panels)
{
	float group[GROUP * PANEL] __attribute__((aligned(LINE_BYTES)));
	for (int64_t row = 0; row < f.depth; row += PANEL)
		for (int64_t done = 0; done < f.columns; done += GROUP) {
			EXPAND[matrix->format](matrix, (first + row) / PANEL, (column + done) / GROUP, group);
			for (int i = 0; i < GROUP; i += PANEL)
				pack_panel(panels + (done + i) * BAND + row * PANEL, group + i * PANEL, PANEL, 1, PANEL,
					   PANEL);
		}
}

static void product_task(const void *argument, int64_t task, struct worker *worker)
{
	const struct plan *plan = argument;
	const struct block_product *p = plan->product;
	int64_t row = task / plan->strips * plan->rows, column = task % plan->strips * STRIP;
	float *panels = worker->scratch, *c = panels + BAND * STRIP;
	struct factors f = {.b = panels, .a_step = p->x_row_step, .panel_step = BAND * PANEL,
			    .rows = min_of(plan->rows, plan->epilogue->rows - row),
			    .columns = min_of(STRIP, p->matrix.depth - column)};
	for (int64_t first = 0; first < p->matrix.rows; first += BAND, f.accumulates = true) {
		f.a = p->x + row * p->x_row_step + first, f.depth = min_of(BAND, p->matrix.rows - first);
		expand_band(&p->matrix, f, first, column, panels);
		multiply(f, c, STRIP);
	}
	run_epilogue(plan->epilogue, worker, (struct block){c, STRIP, row, f.rows, column, f.columns});
}

bool run_transposed_block_product(struct engine *engine, const struct job *job)
{
	const struct block_product *p = job->main_op;
	int64_t rows = job->epilogue.rows, strips = ceil_div(p->matrix.depth, STRIP);
	int64_t workers = workers_for(engine, (double)(rows + LANES) * p->matrix.rows * p->matrix.depth / (2 * LANES));
	/* Each block of rows expands the matrix again, so they are cut only as far as it takes to share the work. */
	int64_t cuts = ceil_div(rows, MAX_ROWS);
	while (cuts < rows && cuts * strips % workers && cuts * strips < TASKS_EACH * workers)
		cuts++;
	struct plan plan = {p, &job->epilogue, ceil_div(rows, cuts), strips};
	return run_tasks(engine, workers, product_task, &plan, ceil_div(rows, plan.rows) * strips,
			 (BAND + plan.rows) * STRIP);
}
