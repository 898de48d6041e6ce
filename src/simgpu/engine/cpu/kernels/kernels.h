/* The declarations that the cpu engine's kernels share. job.h describes their input.
 *
 * Every kernel has the same form. Its run_* function cuts the matrix of results into tasks, and has
 * `run_tasks` spread those over the worker threads. A task computes a block of the main op's results in its
 * worker's scratch memory, and calls `run_epilogue`, which applies the elementwise program and stores the
 * outcome while the block is still in the cache. No sum is split among workers, so a result does not depend
 * on their number. */
#pragma once
#include <stdbool.h>
#include <string.h>

#include "halves.h"
#include "job.h"
#include "vector.h"

enum { LINE_BYTES = 64 }; /* in a line of the cache */
enum { VALUE_SIZE = 1024 }; /* how many elements of each value the epilogue holds at a time */

/* One thread's private memory: `scratch` for the main op, and `values` for the epilogue. A task may
 * note in `prepared` what it has left in scratch for the worker's next task. Each `run_tasks` sets it to -1. */
struct worker {
	float *scratch, *values;
	int64_t prepared;
};

struct engine;
typedef void task_function(const void *plan, int64_t task, struct worker *);

/* threads.c. `workers_for` returns how many threads are worth using for about this many cycles of work.
 * `run_tasks` calls the function for each task's number, and gives every worker at least `scratch_floats` of
 * scratch. It returns false, as the kernels then do, if there is no memory for that. */
int64_t workers_for(const struct engine *, double cycles);
bool run_tasks(struct engine *, int64_t workers, task_function *, const void *plan, int64_t tasks,
	       int64_t scratch_floats);

/* epilogue.c. A block is `rows` by `columns` of the main op's results, starting at (`row`, `column`). Its
 * rows are `step` floats apart, and must be readable up to a whole number of vectors. */
struct block {
	const float *data;
	int64_t step, row, rows, column, columns;
};
void run_epilogue(const struct epilogue *, struct worker *, struct block);
int64_t row_offset(const struct epilogue *, const struct view *, int64_t row);
void read_row(float *restrict values, const void *memory, int64_t type, int64_t step, int64_t count);

/* multiply.c. These compute c = a b. `a` has dense rows, `a_step` apart, and `b` is in panels, `panel_step`
 * apart. If `b_type` is HALF or BFLOAT, the panels are at `narrow_b` instead. Each row of c is written up to a
 * whole number of panels. */
struct factors {
	const float *a, *b;
	int64_t a_step, panel_step, rows, depth, columns;
	const half *narrow_b;
	int64_t b_type;
	bool accumulates; /* whether the product is added to c */
};

INLINE const void *panels_of(const struct factors *f) { return f->b_type == WORD ? (const void *)f->b : f->narrow_b; }

INLINE void set_panels(struct factors *f, const void *panels, int64_t type)
{
	f->b_type = type;
	if (type == WORD)
		f->b = panels;
	else
		f->narrow_b = panels;
}

enum { STRIP = 64 }; /* how many columns are multiplied before the epilogue runs on them */
int64_t depth_chunk(int64_t depth); /* how many terms of each sum are added in registers at a time */
void multiply(struct factors, float *c, int64_t c_step);
void multiply_with_epilogue(struct factors, const struct epilogue *, struct worker *, float *strip, int64_t row,
			    int64_t column);

/* How a product is cut into tasks: each has at most `rows` by `columns` results. */
struct tiling {
	int64_t workers, rows, columns, row_blocks, column_blocks;
};
struct tiling tile_product(const struct engine *, int64_t products, int64_t rows, int64_t depth,
			   int64_t columns, int64_t max_rows);

/* product.c. What one task of a MatrixProduct computes, and where its rows of `a` and columns of `b` begin. */
struct product_part {
	const void *a, *b;
	int64_t row, rows, column, columns;
};
struct product_part product_part(const struct product *, const struct epilogue *, const struct tiling *,
				 int64_t task);

/* large_product.c, which run_product calls */
bool is_large_product(const struct job *);
bool run_large_product(struct engine *, const struct job *);

/* packing.c */
void pack_rows(float *to, const float *from, int64_t rows, int64_t row_step, int64_t depth, int64_t depth_step);
void pack_panel(float *panel, const float *from, int64_t depth, int64_t depth_step, int64_t filters,
		int64_t filter_step);
void pack_panel_as(int64_t type, void *panel, const void *from, int64_t depth, int64_t depth_step, int64_t filters,
		   int64_t filter_step);

/* The kernels, which engine_run picks by the job's kind. run_convolution calls run_winograd. */
bool run_elementwise(struct engine *, const struct job *);
bool run_window(struct engine *, const struct job *);
bool run_convolution(struct engine *, const struct job *);
bool run_winograd(struct engine *, const struct job *);
bool run_correlation(struct engine *, const struct job *);
bool run_packing(struct engine *, const struct job *);
bool run_product(struct engine *, const struct job *);
bool run_lookup(struct engine *, const struct job *);
bool run_reduction(struct engine *, const struct job *);
bool run_wide(struct engine *, const struct job *);
bool run_recurrence(struct engine *, const struct job *);
bool run_integer_product(struct engine *, const struct job *);
bool run_block_product(struct engine *, const struct job *);
bool run_transposed_block_product(struct engine *, const struct job *);
bool run_block_lookup(struct engine *, const struct job *);
bool run_attention(struct engine *, const struct job *);
bool run_sample(struct engine *, const struct job *);
bool run_scatter(struct engine *, const struct job *);

/* Along one axis, the taps from `first` to before `end` fall inside the image, and the others in the padding.
 * Tap 0 is at pixel `start`, which may be negative. */
struct taps {
	int64_t start, first, end;
};

INLINE struct taps taps_at(const struct axis *axis, int64_t position)
{
	int64_t start = position * axis->stride - axis->before, first = -start, end = axis->length - start;
	if (axis->dilation > 1)
		first = ceil_div(first, axis->dilation), end = ceil_div(end, axis->dilation);
	first = min_of(max_of(first, 0), axis->size);
	return (struct taps){start, first, max_of(first, min_of(end, axis->size))};
}

INLINE int64_t tap_offset(const struct axis *axis, struct taps taps, int64_t tap)
{
	return (taps.start + tap * axis->dilation) * axis->step;
}

/* A line of window positions along the last axis, x: its image, and the taps along z and y that they share. */
struct line {
	const void *image;
	struct taps z, y;
};

INLINE struct line line_at(const struct images *images, int64_t number)
{
	const struct axis *axes = images->axes;
	int64_t plane = number / axes[1].positions;
	return (struct line){float_at(images->data, images->type, plane / axes[0].positions * images->image_step),
			     taps_at(&axes[0], plane % axes[0].positions),
			     taps_at(&axes[1], number % axes[1].positions)};
}

INLINE int64_t window_size(const struct images *images)
{
	return images->axes[0].size * images->axes[1].size * images->axes[2].size;
}

/* Returns the identity of a sum, a maximum or a minimum. */
INLINE vec neutral(int64_t combine)
{
	return splat(combine == LARGEST ? -__builtin_inff() : combine == SMALLEST ? __builtin_inff() : 0);
}

INLINE vec combined(int64_t combine, vec a, vec b)
{
	return combine == LARGEST ? nan_max(a, b) : combine == SMALLEST ? nan_min(a, b) : a + b;
}
