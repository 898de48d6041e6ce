/* Sums, maxima and minima over some axes. Long sums go in stretches, whose totals are kept in double. */
#include "kernels.h"

enum { STRETCH = 128, CHAINS = 4, TASK_SIZE = 8192, MOST_COLUMNS = 256 };

typedef double wide_vec __attribute__((vector_size(8 * LANES)));

struct plan {
	const struct reduction *head;
	const struct tail *tail;
	int64_t rows, columns, column_blocks;
};

/* One result, from runs that are dense. */
INLINE float along(const struct reduction *r, const float *data, const int combine)
{
	double sum = 0;
	vec best = neutral(combine);
	for (int64_t run = 0; run < r->runs; run++)
		for (int64_t start = 0; start < r->length; start += STRETCH * LANES) {
			const float *from = data + run * r->run_step + start;
			int64_t left = least(r->length - start, STRETCH * LANES);
			vec parts[CHAINS];
			UNROLLED for (int i = 0; i < CHAINS; i++)
				parts[i] = neutral(combine);
			for (; left >= CHAINS * LANES; left -= CHAINS * LANES, from += CHAINS * LANES)
				UNROLLED for (int i = 0; i < CHAINS; i++)
					parts[i] = combined(combine, load(from + i * LANES), parts[i]);
			for (; left >= LANES; left -= LANES, from += LANES)
				parts[0] = combined(combine, load(from), parts[0]);
			if (left) { /* the run has at least a vector, so its last one can be read again */
				ivec lane;
				UNROLLED for (int i = 0; i < LANES; i++)
					lane[i] = LANES - i;
				vec rest = choose(lane <= (int32_t)left, load(from + left - LANES), neutral(combine));
				parts[1] = combined(combine, rest, parts[1]);
			}
			vec part = combined(combine, combined(combine, parts[0], parts[1]), combined(combine, parts[2], parts[3]));
			if (combine == SUM)
				sum += total(part);
			else
				best = combined(combine, part, best);
		}
	if (combine == SUM)
		return sum;
	vec result = best;
	UNROLLED for (int lane = 1; lane < LANES; lane++)
		result = combined(combine, splat(best[lane]), result);
	return result[0];
}

/* A vector of neighbouring results. */
INLINE vec across(const struct reduction *r, const float *data, int64_t count, const int combine)
{
	wide_vec sums = {0};
	vec part = neutral(combine);
	for (int64_t run = 0, taken = 0; run < r->runs; run++)
		for (int64_t i = 0; i < r->length; i++) {
			part = combined(combine, gather(data + run * r->run_step + i * r->step, r->data.column_step, count), part);
			if (combine == SUM && ++taken % STRETCH == 0)
				sums += __builtin_convertvector(part, wide_vec), part = splat(0);
		}
	return combine == SUM ? __builtin_convertvector(sums + __builtin_convertvector(part, wide_vec), vec) : part;
}

INLINE void reduction_task(const struct plan *plan, int64_t task, struct worker *worker, const int combine)
{
	const struct reduction *r = plan->head;
	const struct tail *tail = plan->tail;
	int64_t first = task / plan->column_blocks * plan->rows, column = task % plan->column_blocks * plan->columns;
	int64_t rows = least(plan->rows, tail->rows - first), columns = least(plan->columns, tail->columns - column);
	int64_t width = round_up(columns, LANES), step = r->data.column_step;
	for (int64_t row = 0; row < rows; row++) {
		const float *data = (const float *)r->data.data + row_offset(tail, &r->data, first + row) + column * step;
		float *to = worker->scratch + row * width;
		if (r->step == 1 && r->length >= LANES)
			for (int64_t i = 0; i < columns; i++)
				to[i] = along(r, data + i * step, combine);
		else
			for (int64_t i = 0; i < columns; i += LANES)
				store(to + i, across(r, data + i * step, columns - i, combine));
	}
	finish(tail, worker, (struct block){worker->scratch, width, first, rows, column, columns});
}

static void sums(const void *plan, int64_t task, struct worker *w) { reduction_task(plan, task, w, SUM); }
static void maxima(const void *plan, int64_t task, struct worker *w) { reduction_task(plan, task, w, LARGEST); }
static void minima(const void *plan, int64_t task, struct worker *w) { reduction_task(plan, task, w, SMALLEST); }

bool run_reduction(struct engine *engine, const struct job *job)
{
	const struct reduction *r = job->head;
	const struct tail *tail = &job->tail;
	int64_t each = r->runs * r->length, results = most(1, TASK_SIZE / each);
	int64_t columns = least(tail->columns, least(round_up(results, r->step == 1 ? 1 : PANEL), MOST_COLUMNS));
	struct plan plan = {r, tail, most(1, results / columns), columns, pieces(tail->columns, columns)};
	task_function *task = r->combine == SUM ? sums : r->combine == LARGEST ? maxima : minima;
	return run_tasks(engine, workers_for(engine, (double)tail->rows * tail->columns * each * 2 / LANES), task, &plan,
			 pieces(tail->rows, plan.rows) * plan.column_blocks, plan.rows * round_up(columns, LANES));
}
