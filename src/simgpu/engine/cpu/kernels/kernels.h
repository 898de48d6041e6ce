/* What the kernels share. A head computes a block of results in its worker's scratch, and `finish` runs the
 * elementwise program on that while it is in the cache. No sum is split among workers, so a result does not
 * depend on their number. */
#pragma once
#include <stdbool.h>
#include <string.h>

#include "job.h"
#include "vector.h"

enum { VALUE_SIZE = 1024 }; /* how many elements of each value the elementwise program holds at a time */

struct worker {
	float *scratch, *values;
};

struct engine;
typedef void task_function(const void *plan, int64_t task, struct worker *);

/* threads.c. Kernels return false if there is no memory for their scratch. */
int64_t workers_for(const struct engine *, double cycles);
bool run_tasks(struct engine *, int64_t workers, task_function *, const void *plan, int64_t tasks,
	       int64_t scratch_floats);

/* epilogue.c. The block's rows can be read up to a whole number of vectors. */
struct block {
	const float *data;
	int64_t step, row, rows, column, columns;
};
void finish(const struct tail *, struct worker *, struct block);
int64_t row_offset(const struct tail *, const struct view *, int64_t row);

/* multiply.c. c = a b, where b is in panels, and c's rows are filled up to a whole number of those. */
struct factors {
	const float *a, *b;
	int64_t a_step, panel_step, rows, depth, columns;
};
enum { STRIP = 64 }; /* columns to finish at a time */
void multiply(struct factors, float *c, int64_t c_step);
void multiply_and_finish(struct factors, const struct tail *, struct worker *, float *strip, int64_t row,
			 int64_t column);

/* How a product is cut into tasks. */
struct tiling {
	int64_t workers, rows, columns, row_blocks, column_blocks;
};
struct tiling tile_product(const struct engine *, int64_t products, int64_t rows, int64_t depth,
			   int64_t columns, int64_t most_rows);

/* packing.c */
void pack_panel(float *panel, const float *from, int64_t depth, int64_t depth_step, int64_t filters,
		int64_t filter_step);

bool run_elementwise(struct engine *, const struct job *);
bool run_window(struct engine *, const struct job *);
bool run_convolution(struct engine *, const struct job *);
bool run_winograd(struct engine *, const struct job *);
bool run_correlation(struct engine *, const struct job *);
bool run_packing(struct engine *, const struct job *);
bool run_product(struct engine *, const struct job *);
bool run_lookup(struct engine *, const struct job *);
bool run_reduction(struct engine *, const struct job *);

/* The taps of a window that fall inside the image; tap 0 would be at `start`. */
struct taps {
	int64_t start, first, end;
};

INLINE struct taps taps_at(const struct axis *axis, int64_t position)
{
	int64_t start = position * axis->stride - axis->before, first = -start, end = axis->length - start;
	if (axis->dilation > 1)
		first = pieces(first, axis->dilation), end = pieces(end, axis->dilation);
	first = least(most(first, 0), axis->size);
	return (struct taps){start, first, most(first, least(end, axis->size))};
}

INLINE int64_t tap_offset(const struct axis *axis, struct taps taps, int64_t tap)
{
	return (taps.start + tap * axis->dilation) * axis->step;
}

/* A line of positions along the last axis. */
struct line {
	const float *image;
	struct taps z, y;
};

INLINE struct line line_at(const struct images *images, int64_t number)
{
	const struct axis *axes = images->axes;
	int64_t plane = number / axes[1].positions;
	return (struct line){images->data + plane / axes[0].positions * images->image_step,
			     taps_at(&axes[0], plane % axes[0].positions),
			     taps_at(&axes[1], number % axes[1].positions)};
}

INLINE int64_t window_size(const struct images *images)
{
	return images->axes[0].size * images->axes[1].size * images->axes[2].size;
}

INLINE vec neutral(int64_t combine)
{
	return splat(combine == LARGEST ? -__builtin_inff() : combine == SMALLEST ? __builtin_inff() : 0);
}

INLINE vec combined(int64_t combine, vec a, vec b)
{
	return combine == LARGEST ? larger(a, b) : combine == SMALLEST ? smaller(a, b) : a + b;
}
