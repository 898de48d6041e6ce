/* A job, as `abi.py` mirrors it. The planner has checked that all it describes lies inside its buffers.
 * Sizes are at least 1, and steps count elements. */
#pragma once
#include <stdint.h>

enum { MAX_AXES = 12, MAX_VALUES = 64, SPATIAL = 3, PANEL = 16, MAX_SIDE = 6 };

/* How a view's elements become values, and back. A word is a float or an int32, and is copied as it is. */
enum type { WORD, BOOL, INT8, UINT8, INT64 };

/* Results are rows by columns, and a row's number counts through several axes in C order. */
struct view {
	char *data;
	int64_t type, column_step, row_steps[MAX_AXES];
};

enum op {
	HEAD, LOAD, CONSTANT,
	ADD, SUB, MUL, DIV, MAX, MIN, FMAX, POW, EQUAL, LESS, LESS_EQUAL, ADD_INT32, SUB_INT32, MUL_INT32, WHERE,
	NEG, ABS, SQRT, FLOOR, CEIL, ROUND, EXP, EXPM1, LOG, LOG1P, TANH, ERF,
	FROM_INT32, TO_INT32, TO_INT8, TO_UINT8,
};

/* A value is a float, but for an int32, whose bits it holds. A truth is 0 or 1. A load's view is args[0]. */
struct instruction {
	int32_t op, target, args[3];
	float constant;
};

/* The commonest program after a head: add a bias, add a residual, clamp. Any part may be absent. */
struct shortcut {
	int64_t applies;
	const float *bias;
	const struct view *residual;
	const float *low, *high;
};

/* The elementwise program, and where its result goes. */
struct tail {
	int64_t rows, columns, axes, sizes[MAX_AXES];
	struct view output;
	const struct view *inputs;
	int64_t length;
	const struct instruction *program;
	struct shortcut shortcut;
};

struct axis {
	int64_t length, step, positions, size, stride, dilation, before;
};

/* Rows are images by positions, and columns are channels or filters. */
struct images {
	const float *data;
	int64_t count, image_step, channels, channel_step;
	struct axis axes[SPATIAL];
};

enum combine { SUM, LARGEST, SMALLEST, WEIGHTED_SUM };

struct window {
	struct images images;
	int64_t combine;
	const float *filters; /* for a weighted sum: by tap, then by channel */
};

/* Within a panel, the taps (unless tiled), the channels and the filters are dense. With `keeps_taps`, the nine
 * taps follow the positions of the transform. */
struct panels {
	float *data;
	int64_t groups, filters, tile, keeps_taps, group_step, panel_step, position_step; /* `filters` in each group */
};

struct convolution {
	struct images images;
	struct panels panels;
};

/* The filters are [groups * filters, channels of a group, window]. */
struct correlation {
	struct images images;
	const float *data;
	int64_t groups, filters, filter_step, channel_step, tap_steps[SPATIAL];
};

struct packing {
	const float *data;
	int64_t channels, taps, filter_step, channel_step, tap_step;
	float transform[MAX_SIDE][3];
	struct panels panels;
};

/* Rows are a stack of matrices of `height` rows each. A packed `b` is one matrix in dense panels. */
struct product {
	const float *a, *b;
	int64_t packed, height, depth, a_row_step, a_depth_step, b_depth_step, b_column_step;
	int64_t axes, sizes[MAX_AXES], a_steps[MAX_AXES], b_steps[MAX_AXES];
};

/* Each result combines `runs` runs of `length` elements. */
struct reduction {
	struct view data;
	int64_t combine, runs, run_step, length, step;
};

/* Rows are tables by indices. */
struct lookup {
	const float *data;
	const void *indices;
	uint32_t *flag;
	int64_t wide, count, index_step, length, table_step, row_step, column_step;
};

enum kind { ELEMENTWISE, WINDOW, CONVOLUTION, PACKING, PRODUCT, REDUCTION, LOOKUP, CORRELATION };

struct job {
	int64_t kind;
	const void *head;
	struct tail tail;
};
