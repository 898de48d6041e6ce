/* The MatrixProduct main op: a stack of products of a [height, depth] and b [depth, columns], with any
 * strides.
 *
 * A task computes a block of rows and columns of one product, in one of three ways:
 *
 *   - If b is a weight that was packed ahead, multiply.c reads its panels where they are.
 *   - Otherwise the task packs STRIP columns of b at a time into scratch, and multiplies by those.
 *   - A thin product, of at most THIN rows, would not repay the packing. It reads b where it is: as dot
 *     products if b's columns are dense, or as a weighted sum of b's rows if those are. */
#include "kernels.h"

enum { THIN = 4, MAX_ROWS = 96, MIN_ROWS = 12, CACHED_FLOATS = 64 << 10, THIN_COLUMNS = 2048, STREAMS = 8 };
enum { LINES_AHEAD = 2 * STREAMS };

struct plan {
	const struct product *product;
	const struct epilogue *epilogue;
	struct tiling tiling;
};

struct task {
	const float *a, *b;
	int64_t row, rows, column, columns;
};

static struct task task_at(const struct plan *plan, int64_t number)
{
	const struct product *p = plan->product;
	const struct tiling *t = &plan->tiling;
	int64_t row = number % t->row_blocks * t->rows, rest = number / t->row_blocks;
	int64_t column = rest % t->column_blocks * t->columns, matrix = rest / t->column_blocks;
	struct task task = {p->a + row * p->a_row_step,
			    p->b + column * (p->packed ? p->depth : p->b_column_step),
			    matrix * p->height + row,
			    min_of(t->rows, p->height - row),
			    column,
			    min_of(t->columns, plan->epilogue->columns - column)};
	for (int64_t axis = p->axes - 1; axis >= 0; matrix /= p->sizes[axis--]) {
		task.a += matrix % p->sizes[axis] * p->a_steps[axis];
		task.b += matrix % p->sizes[axis] * p->b_steps[axis];
	}
	return task;
}

/* Returns the task's factors, after copying the rows of `a` to `buffer` if they are not dense. */
static struct factors left_factor(const struct product *p, struct task task, float *buffer)
{
	struct factors f = {task.a, task.b, p->a_row_step, p->depth * PANEL, task.rows, p->depth, task.columns};
	if (p->a_depth_step != 1) {
		for (int64_t row = 0; row < task.rows; row++)
			copy_floats(buffer + row * p->depth, task.a + row * p->a_row_step, p->a_depth_step, p->depth);
		f.a = buffer, f.a_step = p->depth;
	}
	return f;
}

static void product_task(const void *argument, int64_t number, struct worker *worker)
{
	const struct plan *plan = argument;
	const struct product *p = plan->product;
	struct task task = task_at(plan, number);
	float *strip = worker->scratch, *panels = strip + task.rows * STRIP;
	struct factors f = left_factor(p, task, panels + (p->packed ? 0 : p->depth * STRIP));
	if (p->packed)
		return multiply_with_epilogue(f, plan->epilogue, worker, strip, task.row, task.column);
	for (int64_t done = 0; done < task.columns; done += STRIP) {
		f.b = panels, f.columns = min_of(STRIP, task.columns - done);
		for (int64_t i = 0; i < f.columns; i += PANEL)
			pack_panel(panels + i * p->depth, task.b + (done + i) * p->b_column_step, p->depth,
				   p->b_depth_step, min_of(PANEL, f.columns - i), p->b_column_step);
		multiply_with_epilogue(f, plan->epilogue, worker, strip, task.row, task.column + done);
	}
}

/* Loads from a line of `b`, and fetches the same place in a later line. A processor's own prefetcher gives up
 * on short lines, and runs on into the columns of another task. */
INLINE vec load_and_prefetch(const float *b, int64_t b_step)
{
	__builtin_prefetch((const void *)((uintptr_t)b + LINES_AHEAD * b_step * sizeof *b), 0, 2);
	return load(b);
}

/* With few rows, all the time goes into reading `b`. The next two functions read it once, where it is, in
 * `count` streams. This one stores the dot products of a row of `a` with `count` dense columns of `b`. */
INLINE void dot_columns(const float *a, const float *b, int64_t b_step, int64_t depth, float *c, const int count)
{
	vec sums[STREAMS] = {0};
	int64_t k = 0;
	for (; k + LANES <= depth; k += LANES)
		UNROLLED for (int j = 0; j < count; j++)
			sums[j] += load(a + k) * load_and_prefetch(b + j * b_step + k, b_step);
	UNROLLED for (int j = 0; j < count; j++) {
		float sum = sum_lanes(sums[j]);
		for (int64_t rest = k; rest < depth; rest++)
			sum += a[rest] * b[j * b_step + rest];
		c[j] = sum;
	}
}

/* Adds `count` dense rows of `b` to c, each times its element of `a`. */
INLINE void add_rows(const float *a, const float *b, int64_t b_step, int64_t columns, float *c, const int count)
{
	for (int64_t i = 0; i < columns; i += LANES) {
		vec sum = load(c + i);
		if (i + LANES <= columns)
			UNROLLED for (int k = 0; k < count; k++)
				sum += a[k] * load_and_prefetch(b + k * b_step + i, b_step);
		else
			for (int k = 0; k < count; k++)
				sum += a[k] * gather(b + k * b_step + i, 1, columns - i);
		store(c + i, sum);
	}
}

static void thin_task(const void *argument, int64_t number, struct worker *worker)
{
	const struct plan *plan = argument;
	const struct product *p = plan->product;
	struct task task = task_at(plan, number);
	int64_t width = round_up(task.columns, PANEL);
	float *c = memset(worker->scratch, 0, task.rows * width * sizeof *c);
	struct factors f = left_factor(p, task, c + task.rows * width);
	bool dots = p->b_depth_step == 1;
	int64_t lines = dots ? f.columns : f.depth, step = dots ? p->b_column_step : p->b_depth_step;
	for (int64_t line = 0, count; line < lines; line += count) {
		count = lines - line >= STREAMS ? STREAMS : 1;
		for (int64_t row = 0; row < f.rows; row++) {
			const float *a = f.a + row * f.a_step, *b = f.b + line * step;
			if (dots && count > 1)
				dot_columns(a, b, step, f.depth, c + row * width + line, STREAMS);
			else if (dots)
				dot_columns(a, b, step, f.depth, c + row * width + line, 1);
			else if (count > 1)
				add_rows(a + line, b, step, f.columns, c + row * width, STREAMS);
			else
				add_rows(a + line, b, step, f.columns, c + row * width, 1);
		}
	}
	run_epilogue(plan->epilogue, worker, (struct block){c, width, task.row, task.rows, task.column, task.columns});
}

bool run_product(struct engine *engine, const struct job *job)
{
	const struct product *p = job->main_op;
	int64_t matrices = job->epilogue.rows / p->height, columns = job->epilogue.columns;
	struct plan plan = {p, &job->epilogue, {0}};
	struct tiling *t = &plan.tiling;
	bool thin = !p->packed && p->height <= THIN && (p->b_depth_step == 1 || p->b_column_step == 1);
	if (thin) {
		t->workers = workers_for(engine, (double)matrices * p->depth * columns / 2);
		int64_t cuts = round_up(ceil_div(columns, p->b_depth_step == 1 ? STRIP : THIN_COLUMNS),
					ceil_div(t->workers, matrices));
		t->rows = p->height, t->row_blocks = 1;
		t->columns = round_up(ceil_div(columns, cuts), PANEL), t->column_blocks = ceil_div(columns, t->columns);
	} else {
		int64_t max_rows =
			max_of(MIN_ROWS, min_of(CACHED_FLOATS / p->depth, p->packed ? MAX_ROWS : 2 * MAX_ROWS));
		*t = tile_product(engine, matrices, p->height, p->depth, columns, max_rows);
	}
	int64_t scratch = thin ? t->rows * t->columns : (t->rows + (p->packed ? 0 : p->depth)) * STRIP;
	return run_tasks(engine, t->workers, thin ? thin_task : product_task, &plan,
			 matrices * t->row_blocks * t->column_blocks,
			 scratch + (p->a_depth_step != 1) * t->rows * p->depth);
}
