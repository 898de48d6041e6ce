/* The BlockProduct and BlockLookup main ops, on a matrix that stays quantised in memory.
 *
 * A product's task takes a block of rows of x, and sweeps once over each of its panels of the matrix.
 *
 *   - If the inputs may be rounded, the worker first rounds its rows to bytes, and keeps them for its next
 *     task. Each group of weights is then unpacked into registers, and all the rows pass over it, as integers.
 *     A row's result does not depend on the rows beside it.
 *   - Otherwise the weights are expanded to floats: in registers for a single row, and else into scratch, for
 *     multiply.c.
 *
 * With one row, all the time goes into waiting for memory. So two panels are swept side by side, which
 * keeps more of a core's fetches in flight than one stream does. */
#include <stdatomic.h>

#include "block_formats.h"
#include "functions.h"

enum { VECTORS = PANEL / LANES, LINE = 64, STREAMS = 2, BYTES_AHEAD = 2560 };
enum { MAX_ROWS = 128, MIN_ROWS = 32, CACHED_BYTES = 384 << 10, TASKS_EACH = 8, MAX_STRIP = 1024 };
enum { STREAMED_AT_ONCE = 1 << 20 }; /* weights */
enum { ROUNDED_AT_ONCE = 64 };       /* groups */

#define LARGEST_INPUT 127.f /* These two are from `gpuspec.weight_blocks`. */
#define LEAST_PEAK 1e-30f

struct block_lookup {
	struct blocks matrix;
	const int64_t *indices;
	uint32_t *flag;
	int64_t index_step;
};

/* One group of one row of x, after rounding. `sums` are those of the values that it stands for: of its first
 * half, its second half, and both. */
struct rounded {
	signed_quad levels[QUADS];
	float step, sums[3];
};

/* Sets the step of a group, and returns the factor that turns its values into levels. */
INLINE float measure_group(struct rounded *to, const float *from)
{
	ivec largest = {0}; /* As integers, magnitudes keep their order, and a NaN is the largest. */
	UNROLLED for (int i = 0; i < GROUP; i += LANES) {
		ivec size = (ivec)magnitude(load(from + i));
		largest = (ivec)blend(size > largest, (vec)size, (vec)largest);
	}
	union {
		int32_t bits;
		float value;
	} peak = {0};
	for (int lane = 0; lane < LANES; lane++)
		peak.bits = largest[lane] > peak.bits ? largest[lane] : peak.bits;
	to->step = peak.value / LARGEST_INPUT;
	return peak.value < LEAST_PEAK ? 0 : LARGEST_INPUT / peak.value;
}

INLINE void round_group(struct rounded *to, const float *from, float inverse)
{
	const float shifter = 0x1.8p23f; /* A sum with this is rounded to a whole number, in its low bits. */
	vec sums[2] = {0};
	UNROLLED for (int i = 0; i < GROUP; i += LANES) {
		vec scaled = load(from + i) * inverse;
		__asm__("" : "+m"(scaled)); /* A fused multiply-add would round otherwise than the numpy engine. */
		vec shifted = scaled + shifter;
		store_bytes((uint8_t *)to->levels + i, (ivec)shifted);
		sums[i / (GROUP / 2)] += shifted - shifter;
	}
	float first = sum_lanes(sums[0]), second = sum_lanes(sums[1]);
	to->sums[0] = first * to->step, to->sums[1] = second * to->step, to->sums[2] = (first + second) * to->step;
}

/* Rounds rows of x into [groups][rows], with zeros past the depth. A group's steps wait for one another, so
 * several groups take each step together. */
static void round_rows(struct rounded *to, const struct block_product *p, const float *x, int64_t rows, int64_t groups)
{
	const int64_t depth = p->matrix.depth, whole = depth / GROUP;
	for (int64_t row = 0; row < rows; row++, x += p->x_row_step, to++) {
		for (int64_t first = 0; first < whole; first += ROUNDED_AT_ONCE) {
			int64_t end = min_of(first + ROUNDED_AT_ONCE, whole);
			float inverses[ROUNDED_AT_ONCE];
			for (int64_t group = first; group < end; group++)
				inverses[group - first] = measure_group(to + group * rows, x + group * GROUP);
			for (int64_t group = first; group < end; group++)
				round_group(to + group * rows, x + group * GROUP, inverses[group - first]);
		}
		for (int64_t group = whole; group < groups; group++) {
			float padded[GROUP] = {0};
			memcpy(padded, x + whole * GROUP, group == whole ? depth % GROUP * sizeof *x : 0);
			round_group(to + group * rows, padded, measure_group(to + group * rows, padded));
		}
	}
}

/* `count` panels, `step` apart, that are swept side by side. */
struct streams {
	int64_t first, count, step;
};

/* Runs `body` for each group of the panels, and for each vector of a panel's rows. It finds the `group` read,
 * and `number`, `stream` and `lane` set to say which that is. */
#define SWEEP(matrix, panels, format, body)                                                                            \
	const int groups = LAYOUTS[format].groups, size = LAYOUTS[format].words * WORD_BYTES;                          \
	const struct blocks m = *(matrix);                                                                             \
	for (int64_t b = 0, left = m.span, first_run = panels.first * m.runs; b < m.blocks; b++) {                     \
		const uint8_t *block = m.codes + (panels.first * m.blocks + b) * size;                                 \
		for (int64_t stream = 0, run = first_run; stream < panels.count; stream++) {                           \
			for (int j = 0; j < groups; j++) {                                                             \
				const int64_t number = b * groups + j;                                                 \
				fetch((uintptr_t)block + max_of(size, BYTES_AHEAD) + j * size / groups, size / groups);\
				UNROLLED for (int lane = 0; lane < PANEL; lane += LANES) {                             \
					struct run shared = run_at(&m, run, lane, format);                             \
					const struct group group = group_at(block + 4 * lane, j, shared, format);      \
					body;                                                                          \
				}                                                                                      \
			}                                                                                              \
			block = (const uint8_t *)((uintptr_t)block + panels.step * m.blocks * size);                   \
			run += panels.step * m.runs;                                                                   \
		}                                                                                                      \
		if (!--left)                                                                                           \
			first_run++, left = m.span;                                                                    \
	}

INLINE void fetch(uintptr_t address, const int size)
{
	UNROLLED for (int line = 0; line < size; line += LINE)
		__builtin_prefetch((const void *)(address + line));
}

INLINE int parts_of(const enum format format) { return format == Q6K ? 2 : 1; }

/* Returns `sum` plus the products of a group of weights with one of rounded inputs, given the `dots` of each part's
 * codes with its levels. */
INLINE vec add_dots(vec sum, const ivec *dots, const struct group *group, const struct rounded *input,
		    const enum format format)
{
	const int bits = LAYOUTS[format].bits, parts = parts_of(format);
	vec products = {0}, offsets = {0};
	UNROLLED for (int part = 0; part < parts; part++) {
		vec scale = group->scales[part], scaled = from_integers(dots[part]) * scale;
		offsets = has_minimums(format) ? group->minimum : scale * (group->zero - (float)code_bias(bits));
		products = part ? products + scaled : scaled;
		if (!code_bias(bits) || group->has_zeros) /* Otherwise the bias is the zero. */
			sum -= offsets * input->sums[parts == 1 ? 2 : part];
	}
	return sum + products * input->step;
}

INLINE void find_dots(ivec *dots, const struct group *group, const struct rounded *input, const enum format format)
{
	const int count = QUADS / parts_of(format);
	UNROLLED for (int part = 0; part < parts_of(format); part++)
		dots[part] = dot_quads(group->codes + part * count, input->levels + part * count, count,
				       LAYOUTS[format].bits);
}

#ifdef QUADS_X86
/* Stores the products of a few rounded rows, of `all_rows`, with a panel of Q8 in c. A group's codes and their
 * magnitudes do not fit into the registers together, so here the rows' sums stay there instead. */
INLINE void multiply_by_bytes(const struct blocks *matrix, int64_t panel, const struct rounded *inputs,
			      int64_t all_rows, float *c, int64_t c_step, const int rows)
{
	const struct streams panels = {panel, 1, 0};
	vec sums[BYTE_ROWS][VECTORS];
	UNROLLED for (int i = 0; i < rows * VECTORS; i++)
		sums[i / VECTORS][i % VECTORS] = splat(0);
	__asm__("" : : "r"(sums) : "memory"); /* These stay out of the registers. */
	SWEEP(matrix, panels, Q8, {
		const struct rounded *input = inputs + number * all_rows;
		ivec dots[BYTE_ROWS];
		dot_bytes_with_rows(dots, block + 4 * lane, WORD_BYTES, input->levels, sizeof *input, QUADS, rows);
		UNROLLED for (int row = 0; row < rows; row++) {
			vec *sum = &sums[row][lane / LANES];
			*sum = add_dots(*sum, &dots[row], &group, &input[row], Q8);
		}
	})
	for (int row = 0; row < rows; row++)
		UNROLLED for (int i = 0; i < VECTORS; i++)
			store(c + row * c_step + i * LANES, sums[row][i]);
}

#define BY_BYTES(rows)                                                                                         \
	static void by_bytes_##rows(const struct blocks *matrix, int64_t panel, const struct rounded *inputs,  \
				    int64_t all_rows, float *c, int64_t c_step)                                \
	{                                                                                                      \
		multiply_by_bytes(matrix, panel, inputs, all_rows, c, c_step, rows);                           \
	}
BY_BYTES(1) BY_BYTES(2) BY_BYTES(3) BY_BYTES(4) BY_BYTES(5) BY_BYTES(6) BY_BYTES(7) BY_BYTES(8)
static __typeof__(by_bytes_1) *const MULTIPLY_BY_BYTES[BYTE_ROWS] = {
	by_bytes_1, by_bytes_2, by_bytes_3, by_bytes_4, by_bytes_5, by_bytes_6, by_bytes_7, by_bytes_8,
};
#endif

/* Stores the products of rounded rows with one panel in c. */
INLINE void multiply_rows(const struct blocks *matrix, int64_t panel, const struct rounded *inputs, int64_t rows,
			  float *c, int64_t c_step, const enum format format)
{
#ifdef QUADS_X86
	if (format == Q8) {
		for (int64_t row = 0; row < rows; row += BYTE_ROWS)
			MULTIPLY_BY_BYTES[min_of(rows - row, BYTE_ROWS) - 1](matrix, panel, inputs + row, rows,
									      c + row * c_step, c_step);
		return;
	}
#endif
	const struct streams panels = {panel, 1, 0};
	vec sums[VECTORS][MAX_ROWS];
	ivec dots[2 * MAX_ROWS];
	for (int i = 0; i < VECTORS; i++)
		memset(sums[i], 0, rows * sizeof(vec));
	SWEEP(matrix, panels, format, {
		const struct rounded *input = inputs + number * rows;
		vec *sum = sums[lane / LANES];
		/* In one loop, so many instructions would wait for others that the processor would stall. */
		for (int64_t row = 0; row < rows; row++)
			find_dots(dots + row * parts_of(format), &group, &input[row], format);
		for (int64_t row = 0; row < rows; row++)
			sum[row] = add_dots(sum[row], dots + row * parts_of(format), &group, &input[row], format);
	})
	for (int64_t row = 0; row < rows; row++)
		UNROLLED for (int i = 0; i < VECTORS; i++)
			store(c + row * c_step + i * LANES, sums[i][row]);
}

/* Adds to c the products of one row with the panels. It is `rounded`, or else floats, padded to whole blocks. */
INLINE void multiply_row(const struct blocks *matrix, struct streams panels, const void *row, bool rounded,
			 float *c, const enum format format)
{
	if (rounded) {
		SWEEP(matrix, panels, format, {
			float *sum = c + stream * panels.step * PANEL + lane;
			const struct rounded *input = (const struct rounded *)row + number;
			ivec dots[2];
			find_dots(dots, &group, input, format);
			store(sum, add_dots(load(sum), dots, &group, input, format));
		})
		return;
	}
	SWEEP(matrix, panels, format, {
		const float *x = (const float *)row + number * GROUP;
		float *sum = c + stream * panels.step * PANEL + lane;
		vec parts[4] = {0};
		UNROLLED for (int i = 0; i < QUADS; i++)
			UNROLLED for (int k = 0; k < 4; k++)
				parts[k] += x[4 * i + k] * weight_of(&group, 4 * i + k, format);
		store(sum, load(sum) + ((parts[0] + parts[1]) + (parts[2] + parts[3])));
	})
}

/* Stores a panel's weights as a dense [depth, padded to whole blocks][PANEL]. */
INLINE void expand(const struct blocks *matrix, int64_t panel, float *to, const enum format format)
{
	const struct streams panels = {panel, 1, 0};
	SWEEP(matrix, panels, format, {
		UNROLLED for (int i = 0; i < QUADS; i++)
			UNROLLED for (int k = 0; k < 4; k++)
				store(to + (number * GROUP + 4 * i + k) * PANEL + lane,
				      weight_of(&group, 4 * i + k, format));
	})
}

/* Those three, compiled for each format. */
#define KERNELS(format)                                                                                          \
	static void multiply_rows_##format(const struct blocks *matrix, int64_t panel,                           \
					   const struct rounded *inputs, int64_t rows, float *c, int64_t c_step) \
	{                                                                                                        \
		multiply_rows(matrix, panel, inputs, rows, c, c_step, format);                                   \
	}                                                                                                        \
	static void multiply_row_##format(const struct blocks *matrix, struct streams panels, const void *row,   \
					  bool rounded, float *c)                                                \
	{                                                                                                        \
		multiply_row(matrix, panels, row, rounded, c, format);                                           \
	}                                                                                                        \
	static void expand_##format(const struct blocks *matrix, int64_t panel, float *to)                       \
	{                                                                                                        \
		expand(matrix, panel, to, format);                                                               \
	}
KERNELS(Q2) KERNELS(Q4) KERNELS(Q5) KERNELS(Q8) KERNELS(Q4K) KERNELS(Q5K) KERNELS(Q6K)
static __typeof__(multiply_rows_Q2) *const MULTIPLY_ROWS[FORMATS] = BY_FORMAT(multiply_rows);
static __typeof__(multiply_row_Q2) *const MULTIPLY_ROW[FORMATS] = BY_FORMAT(multiply_row);
static __typeof__(expand_Q2) *const EXPAND[FORMATS] = BY_FORMAT(expand);

INLINE int64_t groups_in_row(const struct blocks *matrix) { return matrix->blocks * LAYOUTS[matrix->format].groups; }

struct plan {
	const void *main_op;
	const struct epilogue *epilogue;
	int64_t rows, columns, column_blocks, strip; /* `strip` columns are computed before the epilogue runs */
};

/* Stores a row's products with `count` panels from `first` in c. Each stream goes through a part of them. */
static void sweep_with_row(const struct block_product *p, const void *row, int64_t first, int64_t count, float *c)
{
	int64_t step = ceil_div(count, STREAMS);
	memset(c, 0, count * sizeof(float[PANEL]));
	for (int64_t i = 0; i < step; i++) {
		struct streams panels = {first + i, ceil_div(count - i, step), step};
		MULTIPLY_ROW[p->matrix.format](&p->matrix, panels, row, p->rounds_inputs, c + i * PANEL);
	}
}

static void product_task(const void *argument, int64_t task, struct worker *worker)
{
	const struct plan *plan = argument;
	const struct block_product *p = plan->main_op;
	const struct blocks *matrix = &p->matrix;
	int64_t row = task / plan->column_blocks * plan->rows, rows = min_of(plan->rows, plan->epilogue->rows - row);
	int64_t first = task % plan->column_blocks * plan->columns, end = min_of(first + plan->columns, matrix->rows);
	int64_t groups = groups_in_row(matrix), depth = matrix->depth;
	const float *x = p->x + row * p->x_row_step;
	float *c = worker->scratch, *rest = c + plan->rows * plan->strip;
	if (worker->prepared != row && p->rounds_inputs) {
		round_rows((struct rounded *)rest, p, x, rows, groups);
	} else if (worker->prepared != row && rows == 1) {
		memcpy(rest, x, depth * sizeof *x);
		memset(rest + depth, 0, (groups * GROUP - depth) * sizeof *x);
	}
	worker->prepared = row;
	struct factors expanded = {.a = x, .a_step = p->x_row_step, .b = rest,
				   .panel_step = groups * GROUP * PANEL, .rows = rows, .depth = depth};
	for (int64_t column = first; column < end; column += plan->strip) {
		int64_t columns = min_of(plan->strip, end - column), width = round_up(columns, PANEL);
		if (rows == 1)
			sweep_with_row(p, rest, column / PANEL, width / PANEL, c);
		for (int64_t done = 0; rows > 1 && done < columns; done += PANEL) {
			int64_t panel = (column + done) / PANEL;
			if (p->rounds_inputs)
				MULTIPLY_ROWS[matrix->format](matrix, panel, (void *)rest, rows, c + done, width);
			else
				EXPAND[matrix->format](matrix, panel, rest + done * groups * GROUP);
		}
		expanded.columns = columns;
		if (rows > 1 && !p->rounds_inputs)
			multiply(expanded, c, width);
		run_epilogue(plan->epilogue, worker, (struct block){c, width, row, rows, column, columns});
	}
}

bool run_block_product(struct engine *engine, const struct job *job)
{
	const struct block_product *p = job->main_op;
	int64_t rows = job->epilogue.rows, columns = p->matrix.rows, groups = groups_in_row(&p->matrix);
	int64_t depth = groups * GROUP;
	int64_t row_bytes = groups * (p->rounds_inputs ? sizeof(struct rounded) : sizeof(float[GROUP]));
	int64_t row_blocks = ceil_div(rows, max_of(MIN_ROWS, min_of(MAX_ROWS, CACHED_BYTES / row_bytes)));
	int64_t workers = workers_for(engine, (double)(rows + 3) * groups * columns * 4 / LANES);
	struct plan plan = {p, &job->epilogue, .rows = ceil_div(rows, row_blocks)};
	plan.strip = rows == 1 ? MAX_STRIP : STRIP;
	/* A single row's tasks are long, since each starts its streams anew. */
	int64_t each = rows > 1 ? TASKS_EACH : min_of(TASKS_EACH, 1 + columns * depth / workers / STREAMED_AT_ONCE);
	plan.columns = round_up(ceil_div(columns, workers == 1 ? 1 : workers * each), PANEL);
	plan.column_blocks = ceil_div(columns, plan.columns);
	int64_t rest = p->rounds_inputs ? plan.rows * row_bytes / (int64_t)sizeof(float) : depth * STRIP;
	return run_tasks(engine, workers, product_task, &plan, ceil_div(rows, plan.rows) * plan.column_blocks,
			 plan.rows * plan.strip + rest);
}

static void lookup_task(const void *argument, int64_t row, struct worker *worker)
{
	const struct plan *plan = argument;
	const struct block_lookup *lookup = plan->main_op;
	const struct blocks *matrix = &lookup->matrix;
	/* Read once, since a hostile shader can have another worker change it. */
	int64_t index = ((const volatile int64_t *)lookup->indices)[row * lookup->index_step];
	index += index < 0 ? matrix->rows : 0;
	if (index < 0 || index >= matrix->rows) {
		atomic_store((_Atomic uint32_t *)lookup->flag, 1);
		index = index < 0 ? 0 : matrix->rows - 1;
	}
	float *result = worker->scratch, *panel = result + groups_in_row(matrix) * GROUP;
	EXPAND[matrix->format](matrix, index / PANEL, panel);
	copy_floats(result, panel + index % PANEL, PANEL, matrix->depth);
	run_epilogue(plan->epilogue, worker, (struct block){result, 0, row, 1, 0, matrix->depth});
}

bool run_block_lookup(struct engine *engine, const struct job *job)
{
	const struct block_lookup *lookup = job->main_op;
	struct plan plan = {.main_op = lookup, .epilogue = &job->epilogue};
	int64_t rows = job->epilogue.rows, depth = groups_in_row(&lookup->matrix) * GROUP;
	return run_tasks(engine, workers_for(engine, 4. * rows * depth), lookup_task, &plan, rows, depth * (1 + PANEL));
}
