/* The Gather main op, for the case that picks whole rows of a table, as an embedding does.
 *
 * The data is [tables, length, columns], and the results are [tables, indices, columns]. A task copies some
 * of the chosen rows into scratch, each padded to whole vectors, and runs the epilogue on them. A negative
 * index counts from the end. An index that is out of range is never followed: it is clamped, and the job's
 * flag is set to 1. */
#include <stdatomic.h>

#include "kernels.h"

enum { BLOCK_FLOATS = 4096 };

struct plan {
	const struct lookup *main_op;
	const struct epilogue *epilogue;
	int64_t rows, columns, column_blocks;
};

INLINE const void *item_at(const void *data, int64_t type, int64_t offset)
{
	return type == INT8 || type == UINT8 ? (const char *)data + offset : float_at(data, type, offset);
}

/* Returns the table's row that this row of the results is a copy of. */
static const void *row_at(const struct lookup *lookup, int64_t row)
{
	int64_t at = row % lookup->count * lookup->index_step;
	/* Read once, since a hostile shader can have another worker change it. */
	int64_t index = lookup->wide ? ((const volatile int64_t *)lookup->indices)[at]
				     : ((const volatile int32_t *)lookup->indices)[at];
	index += index < 0 ? lookup->length : 0;
	if (index < 0 || index >= lookup->length) {
		atomic_store((_Atomic uint32_t *)lookup->flag, 1);
		index = index < 0 ? 0 : lookup->length - 1;
	}
	return item_at(lookup->data, lookup->type, row / lookup->count * lookup->table_step + index * lookup->row_step);
}

static void lookup_task(const void *argument, int64_t task, struct worker *worker)
{
	const struct plan *plan = argument;
	const struct epilogue *epilogue = plan->epilogue;
	int64_t first = task / plan->column_blocks * plan->rows, column = task % plan->column_blocks * plan->columns;
	int64_t rows = min_of(plan->rows, epilogue->rows - first),
		columns = min_of(plan->columns, epilogue->columns - column);
	int64_t width = round_up(columns, LANES), step = plan->main_op->column_step, type = plan->main_op->type;
	for (int64_t row = 0; row < rows; row++)
		read_row(worker->scratch + row * width,
			 item_at(row_at(plan->main_op, first + row), type, column * step), type, step, columns);
	run_epilogue(epilogue, worker, (struct block){worker->scratch, width, first, rows, column, columns});
}

bool run_lookup(struct engine *engine, const struct job *job)
{
	const struct epilogue *epilogue = &job->epilogue;
	int64_t columns = min_of(epilogue->columns, BLOCK_FLOATS);
	struct plan plan = {job->main_op, epilogue, BLOCK_FLOATS / round_up(columns, LANES), columns,
			    ceil_div(epilogue->columns, columns)};
	return run_tasks(engine, workers_for(engine, (double)epilogue->rows * epilogue->columns), lookup_task, &plan,
			 ceil_div(epilogue->rows, plan.rows) * plan.column_blocks, BLOCK_FLOATS);
}
