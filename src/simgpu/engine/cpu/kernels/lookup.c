/* Gathers rows of a table, as an embedding does. A bad index is clamped and flagged, and never followed. */
#include <stdatomic.h>

#include "kernels.h"

enum { BLOCK_FLOATS = 4096 };

struct plan {
	const struct lookup *head;
	const struct tail *tail;
	int64_t rows, columns, column_blocks;
};

static const float *row_at(const struct lookup *l, int64_t row)
{
	int64_t at = row % l->count * l->index_step;
	/* Read once, since a hostile shader can have another worker change it. */
	int64_t index = l->wide ? ((const volatile int64_t *)l->indices)[at] : ((const volatile int32_t *)l->indices)[at];
	index += index < 0 ? l->length : 0;
	if (index < 0 || index >= l->length) {
		atomic_store((_Atomic uint32_t *)l->flag, 1);
		index = index < 0 ? 0 : l->length - 1;
	}
	return l->data + row / l->count * l->table_step + index * l->row_step;
}

static void lookup_task(const void *argument, int64_t task, struct worker *worker)
{
	const struct plan *plan = argument;
	const struct tail *tail = plan->tail;
	int64_t first = task / plan->column_blocks * plan->rows, column = task % plan->column_blocks * plan->columns;
	int64_t rows = least(plan->rows, tail->rows - first), columns = least(plan->columns, tail->columns - column);
	int64_t width = round_up(columns, LANES), step = plan->head->column_step;
	for (int64_t row = 0; row < rows; row++)
		copy_floats(worker->scratch + row * width, row_at(plan->head, first + row) + column * step, step, columns);
	finish(tail, worker, (struct block){worker->scratch, width, first, rows, column, columns});
}

bool run_lookup(struct engine *engine, const struct job *job)
{
	const struct tail *tail = &job->tail;
	int64_t columns = least(tail->columns, BLOCK_FLOATS);
	struct plan plan = {job->head, tail, BLOCK_FLOATS / round_up(columns, LANES), columns,
			    pieces(tail->columns, columns)};
	return run_tasks(engine, workers_for(engine, (double)tail->rows * tail->columns), lookup_task, &plan,
			 pieces(tail->rows, plan.rows) * plan.column_blocks, BLOCK_FLOATS);
}
