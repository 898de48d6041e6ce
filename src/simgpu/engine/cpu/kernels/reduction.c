/* The Reduction main op: sums, maxima and minima over some axes. The planner has merged the reduced axes into
 * at most two, so each result combines `runs` runs of `length` elements.
 *
 * If the runs are dense and at least a vector long, vectors run along them, and one result is computed at a
 * time. Otherwise each lane computes a result of its own, from neighbouring columns. To limit rounding, a
 * lane adds at most CHUNK elements in single precision, and those partial sums are added in double precision. */
#include "kernels.h"

enum { CHUNK = 128, ACCUMULATORS = 4, TASK_SIZE = 8192, MAX_COLUMNS = 256 };

typedef double wide_vec __attribute__((vector_size(8 * LANES)));

struct plan {
	const struct reduction *main_op;
	const struct epilogue *epilogue;
	int64_t rows, columns, column_blocks;
};

/* Returns one result, from runs that are dense. Several accumulators hide the latency of the additions. */
INLINE float reduce_along(const struct reduction *r, const void *data, const int combine)
{
	float widened[CHUNK * LANES + LANES];
	double sum = 0;
	vec best = neutral(combine);
	for (int64_t run = 0; run < r->runs; run++)
		for (int64_t start = 0; start < r->length; start += CHUNK * LANES) {
			const void *chunk = float_at(data, r->data.type, run * r->run_step + start);
			int64_t left = min_of(r->length - start, CHUNK * LANES);
			if (r->data.type != WORD) {
				store(widened, splat(0));
				widen_halves(widened + LANES, chunk, r->data.type, 1, left);
				chunk = widened + LANES;
			}
			const float *from = chunk;
			vec parts[ACCUMULATORS];
			UNROLLED for (int i = 0; i < ACCUMULATORS; i++)
				parts[i] = neutral(combine);
			for (; left >= ACCUMULATORS * LANES; left -= ACCUMULATORS * LANES, from += ACCUMULATORS * LANES)
				UNROLLED for (int i = 0; i < ACCUMULATORS; i++)
					parts[i] = combined(combine, load(from + i * LANES), parts[i]);
			for (; left >= LANES; left -= LANES, from += LANES)
				parts[0] = combined(combine, load(from), parts[0]);
			if (left) { /* the run has at least a vector, so its last one can be read again */
				ivec lane;
				UNROLLED for (int i = 0; i < LANES; i++)
					lane[i] = LANES - i;
				vec rest = blend(lane <= (int32_t)left, load(from + left - LANES), neutral(combine));
				parts[1] = combined(combine, rest, parts[1]);
			}
			vec part = combined(combine, combined(combine, parts[0], parts[1]),
					    combined(combine, parts[2], parts[3]));
			if (combine == SUM)
				sum += sum_lanes(part);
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

/* Returns the results of up to `count` neighbouring columns, one in each lane. */
INLINE vec reduce_across(const struct reduction *r, const void *data, int64_t type, int64_t count, const int combine)
{
	wide_vec totals = {0};
	vec part = neutral(combine);
	for (int64_t run = 0, taken = 0; run < r->runs; run++)
		for (int64_t i = 0; i < r->length; i++) {
			const void *from = float_at(data, type, run * r->run_step + i * r->step);
			part = combined(combine, gather_as(from, type, r->data.column_step, count), part);
			if (combine == SUM && ++taken % CHUNK == 0)
				totals += __builtin_convertvector(part, wide_vec), part = splat(0);
		}
	return combine == SUM ? __builtin_convertvector(totals + __builtin_convertvector(part, wide_vec), vec) : part;
}

INLINE void reduction_task(const struct plan *plan, int64_t task, struct worker *worker, const int combine)
{
	const struct reduction *r = plan->main_op;
	const struct epilogue *epilogue = plan->epilogue;
	int64_t first = task / plan->column_blocks * plan->rows, column = task % plan->column_blocks * plan->columns;
	int64_t rows = min_of(plan->rows, epilogue->rows - first),
		columns = min_of(plan->columns, epilogue->columns - column);
	int64_t width = round_up(columns, LANES), step = r->data.column_step, type = r->data.type;
	for (int64_t row = 0; row < rows; row++) {
		const void *data =
			float_at(r->data.data, type, row_offset(epilogue, &r->data, first + row) + column * step);
		float *to = worker->scratch + row * width;
		if (r->step == 1 && r->length >= LANES)
			for (int64_t i = 0; i < columns; i++)
				to[i] = reduce_along(r, float_at(data, type, i * step), combine);
		else
			for (int64_t i = 0; i < columns; i += LANES) {
				const void *from = float_at(data, type, i * step);
				store(to + i, type == WORD ? reduce_across(r, from, WORD, columns - i, combine)
							   : reduce_across(r, from, type, columns - i, combine));
			}
	}
	run_epilogue(epilogue, worker, (struct block){worker->scratch, width, first, rows, column, columns});
}

static void sum_task(const void *plan, int64_t task, struct worker *w) { reduction_task(plan, task, w, SUM); }
static void max_task(const void *plan, int64_t task, struct worker *w) { reduction_task(plan, task, w, LARGEST); }
static void min_task(const void *plan, int64_t task, struct worker *w) { reduction_task(plan, task, w, SMALLEST); }

bool run_reduction(struct engine *engine, const struct job *job)
{
	const struct reduction *r = job->main_op;
	const struct epilogue *epilogue = &job->epilogue;
	int64_t per_result = r->runs * r->length, results = max_of(1, TASK_SIZE / per_result);
	int64_t columns = min_of(epilogue->columns, min_of(round_up(results, r->step == 1 ? 1 : PANEL), MAX_COLUMNS));
	struct plan plan = {r, epilogue, max_of(1, results / columns), columns, ceil_div(epilogue->columns, columns)};
	task_function *task = r->combine == SUM ? sum_task : r->combine == LARGEST ? max_task : min_task;
	return run_tasks(
		engine, workers_for(engine, (double)epilogue->rows * epilogue->columns * per_result * 2 / LANES), task,
		&plan, ceil_div(epilogue->rows, plan.rows) * plan.column_blocks, plan.rows * round_up(columns, LANES));
}
