/* The MatrixProduct main op: a stack of products of a [height, depth] and b [depth, columns], with any
 * strides. Either may hold floats of 16 bits: the rows of a are then widened into scratch, and b stays narrow.
 *
 * A task computes a block of rows and columns of one product, in one of three ways:
 *
 *   - If b is a weight that was packed ahead, multiply.c reads its panels where they are.
 *   - Otherwise the task packs STRIP columns of b at a time into scratch, and multiplies by those.
 *     large_product.c does the same for matrices that are tall and deep.
 *   - A thin product, of at most THIN rows, would not repay the packing. It reads b where it is: as dot
 *     products if b's columns are dense, or as a weighted sum of b's rows if those are.
 *
 * The first two add in one order, and the third in another. A product `by_table` is thin up to THIN_BY_TABLE
 * rows, so that up to there no row depends on how many there are. */
#include "kernels.h"

enum { THIN = 4, MAX_ROWS = 96, MIN_ROWS = 12, CACHED_FLOATS = 64 << 10, THIN_COLUMNS = 2048, STREAMS = 8 };
enum { LINES_AHEAD = 2 * STREAMS, BYTES_AHEAD = 1024, DOT_COLUMNS = 256, DOT_STREAMS = 4, DOT_ROWS = 3 };
enum { THIN_BY_TABLE = 64 };

struct plan {
	const struct product *product;
	const struct epilogue *epilogue;
	struct tiling tiling;
};

struct product_part product_part(const struct product *p, const struct epilogue *epilogue, const struct tiling *t,
				 int64_t number)
{
	int64_t row = number % t->row_blocks * t->rows, rest = number / t->row_blocks;
	int64_t column = rest % t->column_blocks * t->columns, matrix = rest / t->column_blocks;
	struct product_part task = {float_at(p->a, p->a_type, row * p->a_row_step),
				    float_at(p->b, p->b_type, column * (p->packed ? p->depth : p->b_column_step)),
				    matrix * p->height + row,
				    min_of(t->rows, p->height - row),
				    column,
				    min_of(t->columns, epilogue->columns - column)};
	for (int64_t axis = p->axes - 1; axis >= 0; matrix /= p->sizes[axis--]) {
		task.a = float_at(task.a, p->a_type, matrix % p->sizes[axis] * p->a_steps[axis]);
		task.b = float_at(task.b, p->b_type, matrix % p->sizes[axis] * p->b_steps[axis]);
	}
	return task;
}

INLINE bool copies_rows(const struct product *p) { return p->a_depth_step != 1 || p->a_type != WORD; }

/* Returns the task's factors, after copying the rows of `a` to `buffer` unless they are dense floats. */
static struct factors left_factor(const struct product *p, struct product_part task, float *buffer)
{
	struct factors f = {.a_step = p->a_row_step, .panel_step = p->depth * PANEL, .rows = task.rows,
			    .depth = p->depth, .columns = task.columns};
	set_panels(&f, task.b, p->b_type);
	if (!copies_rows(p)) {
		f.a = task.a;
	} else {
		for (int64_t row = 0; row < task.rows; row++)
			read_floats(buffer + row * p->depth, float_at(task.a, p->a_type, row * p->a_row_step), p->a_type,
				    p->a_depth_step, p->depth);
		f.a = buffer, f.a_step = p->depth;
	}
	return f;
}

static void product_task(const void *argument, int64_t number, struct worker *worker)
{
	const struct plan *plan = argument;
	const struct product *p = plan->product;
	struct product_part task = product_part(p, plan->epilogue, &plan->tiling, number);
	float *strip = worker->scratch, *panels = strip + task.rows * STRIP;
	struct factors f = left_factor(p, task, panels + (p->packed ? 0 : p->depth * STRIP));
	if (p->packed)
		return multiply_with_epilogue(f, plan->epilogue, worker, strip, task.row, task.column);
	set_panels(&f, panels, p->b_type);
	for (int64_t done = 0; done < task.columns; done += STRIP) {
		f.columns = min_of(STRIP, task.columns - done);
		for (int64_t i = 0; i < f.columns; i += PANEL)
			pack_panel_as(p->b_type, (char *)panels + i * p->depth * float_size(p->b_type),
				      float_at(task.b, p->b_type, (done + i) * p->b_column_step), p->depth,
				      p->b_depth_step, min_of(PANEL, f.columns - i), p->b_column_step);
		multiply_with_epilogue(f, plan->epilogue, worker, strip, task.row, task.column + done);
	}
}

/* Some lines of `b`, which are its columns or its rows. */
struct lines {
	const void *data;
	int64_t step, type, ahead; /* `ahead` is how many bytes further on to prefetch */
};

INLINE const void *place_in(struct lines b, int64_t line, int64_t at)
{
	return float_at(b.data, b.type, line * b.step + at);
}

/* Fetches a part of some later lines. A processor's own prefetcher gives up on short lines, and runs on into the
 * columns of another task. */
INLINE void prefetch_lines(struct lines b, int64_t at, const int count)
{
	UNROLLED for (int line = 0; line < count; line++)
		__builtin_prefetch((const void *)((uintptr_t)place_in(b, line, at) + b.ahead), 0, 3);
}

/* Loads the end of a line, which is shorter than a vector. */
static __attribute__((noinline)) vec load_end(const void *from, int64_t type, int64_t count)
{
	return gather_as(from, type, 1, count);
}

/* With few rows, all the time goes into reading `b`. The next two functions read it once, where it is, in
 * `count` streams. This one stores the dot products of some rows of `f.a` with `count` dense columns of `b`. Each
 * adds in the same order for any number of rows. */
INLINE void dot_columns(struct factors f, struct lines b, float *c, int64_t width, int64_t c_step, const int rows,
			const int count)
{
	vec sums[DOT_ROWS][DOT_STREAMS] = {0};
	int64_t k = 0;
	for (; k + LANES <= f.depth; k += LANES) {
		if (b.ahead && k * float_size(b.type) % LINE_BYTES == 0)
			prefetch_lines(b, k, count);
		UNROLLED for (int j = 0; j < count; j++) {
			vec line = load_as(place_in(b, j, k), b.type);
			UNROLLED for (int i = 0; i < rows; i++)
				sums[i][j] += load(f.a + i * f.a_step + k) * line;
		}
	}
	UNROLLED for (int i = 0; i < rows; i++)
		UNROLLED for (int j = 0; j < count; j++)
			c[i * width + j * c_step] = sum_lanes(sums[i][j]);
	for (int i = 0; k < f.depth && i < rows; i++) {
		vec end = load_end(f.a + i * f.a_step + k, WORD, f.depth - k);
		for (int j = 0; j < count; j++)
			c[i * width + j * c_step] += sum_lanes(end * load_end(place_in(b, j, k), b.type, f.depth - k));
	}
}

/* Adds `count` dense rows of `b` to c, each times its element of `a`. */
INLINE void add_rows(const float *a, struct lines b, int64_t columns, float *c, const int count)
{
	int64_t i = 0;
	for (; i + LANES <= columns; i += LANES) {
		if (b.ahead && i * float_size(b.type) % LINE_BYTES == 0)
			prefetch_lines(b, i, count);
		vec sum = load(c + i);
		UNROLLED for (int k = 0; k < count; k++)
			sum += a[k] * load_as(place_in(b, k, i), b.type);
		store(c + i, sum);
	}
	for (int k = 0; i < columns && k < count; k++)
		store(c + i, load(c + i) + a[k] * load_end(place_in(b, k, i), b.type, columns - i));
}

INLINE struct factors from_row(struct factors f, int64_t row) { return f.a += row * f.a_step, f; }

/* Each stream takes a run of neighbouring columns, which usually adjoin, so that it reads on without a break. */
INLINE void multiply_by_columns(struct factors f, int64_t step, float *c, int64_t width, const int type)
{
	int64_t run = f.columns / DOT_STREAMS;
	for (int64_t i = 0; i < run; i++) {
		struct lines b = {float_at(panels_of(&f), type, i * step), run * step, type, BYTES_AHEAD};
		for (int64_t row = 0; row < f.rows; row += DOT_ROWS, b.ahead = 0)
			UNROLLED for (int rows = 1; rows <= DOT_ROWS; rows++)
				if (rows == min_of(f.rows - row, DOT_ROWS))
					dot_columns(from_row(f, row), b, c + row * width + i, width, run, rows,
						    DOT_STREAMS);
	}
	for (int64_t i = run * DOT_STREAMS; i < f.columns; i++) {
		struct lines b = {float_at(panels_of(&f), type, i * step), 0, type, 0};
		for (int64_t row = 0; row < f.rows; row++)
			dot_columns(from_row(f, row), b, c + row * width + i, 0, 0, 1, 1);
	}
}

INLINE void multiply_by_rows(struct factors f, int64_t step, float *c, int64_t width, const int type)
{
	for (int64_t k = 0, count; k < f.depth; k += count) {
		count = f.depth - k >= STREAMS ? STREAMS : 1;
		struct lines b = {float_at(panels_of(&f), type, k * step), step, type,
				  LINES_AHEAD * step * float_size(type)};
		for (int64_t row = 0; row < f.rows; row++, b.ahead = 0)
			if (count > 1)
				add_rows(f.a + row * f.a_step + k, b, f.columns, c + row * width, STREAMS);
			else
				add_rows(f.a + row * f.a_step + k, b, f.columns, c + row * width, 1);
	}
}

INLINE void multiply_thin(const struct product *p, struct factors f, float *c, int64_t width, const int type)
{
	if (p->b_depth_step == 1)
		multiply_by_columns(f, p->b_column_step, c, width, type);
	else
		multiply_by_rows(f, p->b_depth_step, c, width, type);
}

static void thin_task(const void *argument, int64_t number, struct worker *worker)
{
	const struct plan *plan = argument;
	const struct product *p = plan->product;
	struct product_part task = product_part(p, plan->epilogue, &plan->tiling, number);
	int64_t width = round_up(task.columns, PANEL);
	float *c = memset(worker->scratch, 0, task.rows * width * sizeof *c);
	struct factors f = left_factor(p, task, c + task.rows * width);
	if (p->b_type == WORD)
		multiply_thin(p, f, c, width, WORD);
	else if (p->b_type == HALF)
		multiply_thin(p, f, c, width, HALF);
	else
		multiply_thin(p, f, c, width, BFLOAT);
	run_epilogue(plan->epilogue, worker, (struct block){c, width, task.row, task.rows, task.column, task.columns});
}

bool run_product(struct engine *engine, const struct job *job)
{
	if (is_large_product(job))
		return run_large_product(engine, job);
	const struct product *p = job->main_op;
	int64_t matrices = job->epilogue.rows / p->height, columns = job->epilogue.columns;
	struct plan plan = {p, &job->epilogue, {0}};
	struct tiling *t = &plan.tiling;
	bool thin = !p->packed && p->height <= (p->by_table ? THIN_BY_TABLE : THIN) &&
		    (p->b_depth_step == 1 || p->b_column_step == 1);
	if (thin) {
		double sweeps = (double)matrices * ceil_div(p->height, THIN);
		t->workers = workers_for(engine, sweeps * p->depth * columns / 2);
		int64_t cuts = round_up(ceil_div(columns, p->b_depth_step == 1 ? DOT_COLUMNS : THIN_COLUMNS),
					ceil_div(t->workers, matrices));
		t->rows = min_of(p->height, MIN_ROWS), t->row_blocks = ceil_div(p->height, t->rows);
		t->columns = round_up(ceil_div(columns, cuts), PANEL), t->column_blocks = ceil_div(columns, t->columns);
	} else {
		int64_t max_rows =
			max_of(MIN_ROWS, min_of(CACHED_FLOATS / p->depth, p->packed ? MAX_ROWS : 2 * MAX_ROWS));
		*t = tile_product(engine, matrices, p->height, p->depth, columns, max_rows);
	}
	int64_t scratch = thin ? t->rows * t->columns : (t->rows + (p->packed ? 0 : p->depth)) * STRIP;
	return run_tasks(engine, t->workers, thin ? thin_task : product_task, &plan,
			 matrices * t->row_blocks * t->column_blocks,
			 scratch + copies_rows(p) * t->rows * p->depth);
}
