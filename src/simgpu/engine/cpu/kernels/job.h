/* The description of one job, which the Python planner (plan.py) fills in. abi.py mirrors every structure and
 * enumeration here, so change both together.
 *
 * A job runs one shader: an optional main op, such as a convolution, and then an epilogue, which is a short
 * elementwise program whose last value is stored. Every kernel treats its results as a matrix of rows by
 * columns. The columns are one axis of the output, normally the one that vectors run along, and a row's
 * number counts through all the other axes in C order.
 *
 * The planner has checked that all it describes lies inside the job's buffers, so the kernels do not check
 * again. Sizes are at least 1. A step is the distance between neighbours along an axis, in elements and not
 * in bytes. A main op's operand that has a `type` holds floats of any width: WORD, HALF or BFLOAT. Kernels
 * compute in single precision. */
#pragma once
#include <stdint.h>

enum { MAX_AXES = 12, MAX_VALUES = 64, MAX_STEPS = 2 * MAX_VALUES, SPATIAL = 3, PANEL = 16, MAX_SIDE = 6 };

/* How a view's elements are converted to values, and back. A WORD is a float or an int32, and is copied as it
 * is. A HALF is a float16, and a BFLOAT a bfloat16. */
enum type { WORD, BOOL, INT8, UINT8, INT64, HALF, BFLOAT };

/* A strided tensor with the shape of the results. Its row axes are those of the epilogue's `sizes`. */
struct view {
	char *data;
	int64_t type, column_step, row_steps[MAX_AXES];
};

enum op {
	MAIN_OP, LOAD, CONSTANT,
	ADD, SUB, MUL, DIV, MAX, MIN, FMAX, POW, EQUAL, LESS, LESS_EQUAL, ADD_INT32, SUB_INT32, MUL_INT32, WHERE,
	NEG, ABS, SQRT, FLOOR, CEIL, ROUND, EXP, EXPM1, LOG, LOG1P, TANH, ERF,
	FROM_INT32, TO_INT32, TO_INT8, TO_UINT8, TO_HALF, TO_BFLOAT,
	QUANTISE, SATURATE, DEQUANTISE, SCALE_INT32, /* see fused_steps.py */
};

/* One operation of the epilogue. Every value has 32 bits: it is a float, or the bits of an int32, and a
 * boolean is the float 0 or 1. `args` are the numbers of earlier instructions, except that a LOAD's args[0]
 * is the number of an input view. `target` is the number of the buffer that receives the value. TO_HALF and
 * TO_BFLOAT round a float to one that 16 bits can hold. */
struct instruction {
	int32_t op, target, args[3];
	float constant;
};

/* The commonest epilogue, which has a loop of its own: add a bias (one value for each column), add a
 * residual, clamp. An absent bias or residual is NULL, and an absent bound is infinite. */
struct fast_path {
	int64_t applies;
	const float *bias;
	const struct view *residual;
	const float *low, *high;
};

/* The shape of the results, the elementwise program of `length` instructions, and the views that it reads and
 * writes. `rows` is the product of the first `axes` of `sizes`. */
struct epilogue {
	int64_t rows, columns, axes, sizes[MAX_AXES];
	struct view output;
	const struct view *inputs;
	int64_t length;
	const struct instruction *program;
	struct fast_path fast_path;
};

/* One spatial axis of a sliding window. The image has `length` pixels, `step` apart, with `before` pixels of
 * padding ahead of them. The window has `size` taps, and stops at `positions` places, each of which gives a
 * result. */
struct axis {
	int64_t length, step, positions, size, stride, dilation, before;
};

/* A batch of `count` images, and the window that slides over them. Images with fewer than three spatial axes
 * have leading axes of length 1. The results' rows are images by positions, and their columns are channels or
 * filters. */
struct images {
	const void *data;
	int64_t type, count, image_step, channels, channel_step;
	struct axis axes[SPATIAL];
};

enum combine { SUM, LARGEST, SMALLEST, WEIGHTED_SUM };

/* The main op of pooling.c: a pool, or a depthwise convolution. */
struct window {
	struct images images;
	int64_t combine;
	const void *filters; /* for a weighted sum: by tap, then by channel */
	int64_t filter_type;
};

/* Filters that packing.c has laid out in panels of PANEL filters each. With a `tile` of 0, a panel is a dense
 * array [taps][channels][PANEL]. With a `tile` of 2 or 4, it holds the filters' Winograd transform: a dense
 * [channels][PANEL] for each of the (tile + 2)^2 positions, `position_step` apart. With `keeps_taps`, the
 * nine original taps follow those positions in the same form. With a `tile`, all operands are of single
 * precision. */
struct panels {
	void *data;
	int64_t type, groups, filters; /* `filters` in each group */
	int64_t tile, keeps_taps, group_step, panel_step, position_step;
};

/* The main op of convolution.c and winograd.c: a convolution with packed filters. */
struct convolution {
	struct images images;
	struct panels panels;
};

/* The main op of correlation.c. `data` holds unpacked filters [groups * filters, channels of a group,
 * window]. Both operands are of single precision. */
struct correlation {
	struct images images;
	const float *data;
	int64_t groups, filters, filter_step, channel_step, tap_steps[SPATIAL];
};

/* The main op of packing.c. It reads the filters at `data` and writes `panels`, of the same type. `transform`
 * is Winograd's G. */
struct packing {
	const void *data;
	int64_t channels, taps, filter_step, channel_step, tap_step;
	float transform[MAX_SIDE][3];
	struct panels panels;
};

/* The main op of product.c: a stack of products of `a` [height, depth] and `b` [depth, columns]. The stack
 * has `axes` axes of `sizes`. A packed `b` is one matrix in dense panels. With `by_table`, a varying number of
 * rows meet one fixed matrix whose columns are dense, as tied embeddings' are. */
struct product {
	const void *a, *b;
	int64_t a_type, b_type, packed, height, depth, a_row_step, a_depth_step, b_depth_step, b_column_step;
	int64_t axes, sizes[MAX_AXES], a_steps[MAX_AXES], b_steps[MAX_AXES], by_table;
};

/* The main op of reduction.c. `data` gives each result's first element. From there, the result combines
 * `runs` runs, `run_step` apart, of `length` elements that are `step` apart. */
struct reduction {
	struct view data;
	int64_t combine, runs, run_step, length, step;
};

/* The main op of lookup.c: each of `count` indices picks one of the `length` rows of each table. The indices
 * are int64 if `wide`, and otherwise int32. The results' rows are tables by indices. */
struct lookup {
	const void *data, *indices;
	uint32_t *flag;
	int64_t type, wide, count, index_step, length, table_step, row_step, column_step;
};

/* The types from WIDE_FLOAT on are held as floats. */
enum wide_type { WIDE_BOOL, WIDE_INT32, WIDE_INT64, WIDE_FLOAT, WIDE_HALF, WIDE_BFLOAT };

enum wide_op {
	WIDE_LOAD, WIDE_CONSTANT, WIDE_WHERE, WIDE_CAST, WIDE_ADD, WIDE_SUB, WIDE_MUL, WIDE_DIV, WIDE_MOD, WIDE_FMOD,
	WIDE_MAX, WIDE_MIN, WIDE_NEG, WIDE_ABS, WIDE_EQUAL, WIDE_LESS, WIDE_LESS_EQUAL, WIDE_AND, WIDE_OR, WIDE_XOR,
	WIDE_NOT, WIDE_FLOOR, WIDE_CEIL, WIDE_SQRT, WIDE_LOG,
};

/* One operation of wide.c, which gives a value of `type`. `args` are as in `struct instruction`, and a float's
 * `constant` is its bits. */
struct wide_instruction {
	int64_t op, type, args[3], constant;
};

/* The program of wide.c. It takes the place of both the main op and the epilogue's own program. */
struct wide_program {
	int64_t length;
	const struct wide_instruction *steps;
};

/* The kinds from RECURRENCE on have their structures in their kernels' own files. */
enum kind {
	ELEMENTWISE, WINDOW, CONVOLUTION, PACKING, PRODUCT, REDUCTION, LOOKUP, CORRELATION, WIDE_PROGRAM,
	RECURRENCE, INTEGER_PRODUCT, BLOCK_PRODUCT, BLOCK_LOOKUP, ATTENTION, SAMPLE, SCATTER, TRANSPOSED_BLOCK_PRODUCT,
};

struct job {
	int64_t kind;
	const void *main_op; /* the structure that `kind` selects; NULL for ELEMENTWISE */
	struct epilogue epilogue;
};
