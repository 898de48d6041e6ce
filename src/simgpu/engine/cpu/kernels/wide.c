/* Elementwise jobs that need 64-bit values, which epilogue.c lacks: the arithmetic on positions and sizes from
 * which a model builds its masks and indices in each run. Such jobs are small and many, so this kernel aims at
 * starting quickly, and leaves vectors to the compiler. Integers wrap, and a division by 0 gives 0. */
#include "kernels.h"

enum { BLOCK = 64, TASK_BLOCKS = 256, FLOATS_IN_VALUE = 2 };

union value {
	int64_t integer; /* also for a boolean or an int32 */
	float real;
} __attribute__((may_alias));

struct plan {
	const struct wide_program *program;
	const struct epilogue *epilogue;
	int64_t blocks_in_row, blocks;
};

/* Sets one member of the `count` results to an expression of the arguments a[i], b[i] and c[i]. */
#define EACH(member, expression) \
	for (int64_t i = 0; i < count; i++) \
		result[i].member = (expression); \
	break

static int64_t wrapped(uint64_t bits)
{
	return (int64_t)bits;
}

static int64_t quotient(int64_t a, int64_t b)
{
	return b == 0 ? 0 : b == -1 ? wrapped(-(uint64_t)a) : a / b;
}

static int64_t truncated_remainder(int64_t a, int64_t b)
{
	return b == 0 || b == -1 ? 0 : a % b;
}

static int64_t floored_remainder(int64_t a, int64_t b)
{
	int64_t left = truncated_remainder(a, b);
	return left && (left < 0) != (b < 0) ? left + b : left;
}

/* A float that the type cannot hold becomes its least value. */
static int64_t to_integer(float x, int64_t type)
{
	if (type == WIDE_INT32)
		return x >= -0x1p31f && x < 0x1p31f ? (int32_t)x : INT32_MIN;
	return x >= -0x1p63f && x < 0x1p63f ? (int64_t)x : INT64_MIN;
}

static void on_integers(const struct wide_instruction *step, union value *result, const union value *a,
			const union value *b, int64_t count)
{
	switch (step->op) {
	case WIDE_CAST:
		if (step->type >= WIDE_FLOAT) {
			EACH(real, (float)a[i].integer);
		}
		EACH(integer, step->type == WIDE_BOOL ? a[i].integer != 0 : a[i].integer);
	case WIDE_ADD: EACH(integer, wrapped((uint64_t)a[i].integer + (uint64_t)b[i].integer));
	case WIDE_SUB: EACH(integer, wrapped((uint64_t)a[i].integer - (uint64_t)b[i].integer));
	case WIDE_MUL: EACH(integer, wrapped((uint64_t)a[i].integer * (uint64_t)b[i].integer));
	case WIDE_DIV: EACH(integer, quotient(a[i].integer, b[i].integer));
	case WIDE_MOD: EACH(integer, floored_remainder(a[i].integer, b[i].integer));
	case WIDE_FMOD: EACH(integer, truncated_remainder(a[i].integer, b[i].integer));
	case WIDE_MAX: EACH(integer, max_of(a[i].integer, b[i].integer));
	case WIDE_MIN: EACH(integer, min_of(a[i].integer, b[i].integer));
	case WIDE_NEG: EACH(integer, wrapped(-(uint64_t)a[i].integer));
	case WIDE_ABS: EACH(integer, a[i].integer < 0 ? wrapped(-(uint64_t)a[i].integer) : a[i].integer);
	case WIDE_EQUAL: EACH(integer, a[i].integer == b[i].integer);
	case WIDE_LESS: EACH(integer, a[i].integer < b[i].integer);
	case WIDE_LESS_EQUAL: EACH(integer, a[i].integer <= b[i].integer);
	case WIDE_AND: EACH(integer, a[i].integer & b[i].integer);
	case WIDE_OR: EACH(integer, a[i].integer | b[i].integer);
	case WIDE_XOR: EACH(integer, a[i].integer ^ b[i].integer);
	case WIDE_NOT: EACH(integer, step->type == WIDE_BOOL ? !a[i].integer : ~a[i].integer);
	}
}

static void on_floats(const struct wide_instruction *step, union value *result, const union value *a,
		      const union value *b, int64_t count)
{
	switch (step->op) {
	case WIDE_CAST:
		if (step->type >= WIDE_FLOAT) {
			EACH(real, a[i].real);
		}
		EACH(integer, step->type == WIDE_BOOL ? a[i].real != 0 : to_integer(a[i].real, step->type));
	case WIDE_ADD: EACH(real, a[i].real + b[i].real);
	case WIDE_SUB: EACH(real, a[i].real - b[i].real);
	case WIDE_MUL: EACH(real, a[i].real * b[i].real);
	case WIDE_DIV: EACH(real, a[i].real / b[i].real);
	case WIDE_MAX: EACH(real, a[i].real > b[i].real || a[i].real != a[i].real ? a[i].real : b[i].real);
	case WIDE_MIN: EACH(real, a[i].real < b[i].real || a[i].real != a[i].real ? a[i].real : b[i].real);
	case WIDE_NEG: EACH(real, -a[i].real);
	case WIDE_ABS: EACH(real, __builtin_fabsf(a[i].real));
	case WIDE_EQUAL: EACH(integer, a[i].real == b[i].real);
	case WIDE_LESS: EACH(integer, a[i].real < b[i].real);
	case WIDE_LESS_EQUAL: EACH(integer, a[i].real <= b[i].real);
	case WIDE_FLOOR: EACH(real, __builtin_floorf(a[i].real));
	case WIDE_CEIL: EACH(real, __builtin_ceilf(a[i].real));
	case WIDE_SQRT: EACH(real, __builtin_sqrtf(a[i].real));
	case WIDE_LOG: EACH(real, __builtin_logf(a[i].real));
	}
}

INLINE int64_t narrow_type(int64_t type) { return type == WIDE_HALF ? HALF : BFLOAT; }

static void load_narrow(const half *from, int64_t type, int64_t step, union value *result, int64_t count)
{
	float floats[BLOCK];
	widen_halves(floats, from, narrow_type(type), step, count);
	for (int64_t i = 0; i < count; i++)
		result[i].real = floats[i];
}

static void store_narrow(half *to, int64_t type, int64_t step, const union value *values, int64_t count)
{
	float floats[BLOCK] = {0};
	for (int64_t i = 0; i < count; i++)
		floats[i] = values[i].real;
	narrow_floats(to, floats, narrow_type(type), step, count);
}

/* Reads `count` elements of a view, the first at `offset`. A view without data gives the offsets themselves. */
static void load_values(const struct view *view, int64_t type, int64_t offset, union value *result, int64_t count)
{
	int64_t step = view->column_step;
	switch (view->data ? type : -1) {
	case WIDE_BOOL: EACH(integer, ((const uint8_t *)view->data)[offset + i * step] != 0);
	case WIDE_INT32: EACH(integer, ((const int32_t *)view->data)[offset + i * step]);
	case WIDE_INT64: EACH(integer, ((const int64_t *)view->data)[offset + i * step]);
	case WIDE_FLOAT: EACH(real, ((const float *)view->data)[offset + i * step]);
	case WIDE_HALF:
	case WIDE_BFLOAT: load_narrow((const half *)view->data + offset, type, step, result, count); break;
	default: EACH(integer, offset + i * step);
	}
}

static void store_values(const struct view *view, int64_t type, int64_t offset, const union value *values,
			 int64_t count)
{
	if (type > WIDE_FLOAT)
		return store_narrow((half *)view->data + offset, type, view->column_step, values, count);
	for (int64_t i = 0; i < count; i++) {
		int64_t at = offset + i * view->column_step;
		if (type == WIDE_BOOL)
			((uint8_t *)view->data)[at] = (uint8_t)values[i].integer;
		else if (type == WIDE_INT32)
			((int32_t *)view->data)[at] = (int32_t)values[i].integer;
		else if (type == WIDE_INT64)
			((int64_t *)view->data)[at] = values[i].integer;
		else
			((float *)view->data)[at] = values[i].real;
	}
}

static void run_block(const struct plan *plan, union value *values, int64_t row, int64_t column)
{
	const struct epilogue *epilogue = plan->epilogue;
	const struct wide_instruction *steps = plan->program->steps, *step = steps;
	int64_t count = min_of(BLOCK, epilogue->columns - column);
	union value *result = values;
	for (; step < steps + plan->program->length; step++, result += BLOCK) {
		if (step->op == WIDE_LOAD) {
			const struct view *view = &epilogue->inputs[step->args[0]];
			load_values(view, step->type, row_offset(epilogue, view, row) + column * view->column_step,
				    result, count);
			continue;
		}
		const union value *a = values + step->args[0] * BLOCK, *b = values + step->args[1] * BLOCK,
				  *c = values + step->args[2] * BLOCK;
		if (step->op == WIDE_CONSTANT)
			for (int64_t i = 0; i < count; i++)
				result[i].integer = step->constant;
		else if (step->op == WIDE_WHERE)
			for (int64_t i = 0; i < count; i++)
				result[i] = a[i].integer ? b[i] : c[i];
		else
			(steps[step->args[0]].type >= WIDE_FLOAT ? on_floats : on_integers)(step, result, a, b, count);
		if (step->type == WIDE_INT32)
			for (int64_t i = 0; i < count; i++)
				result[i].integer = (int32_t)result[i].integer;
		if (step->type > WIDE_FLOAT) {
			half rounded[BLOCK];
			store_narrow(rounded, step->type, 1, result, count);
			load_narrow(rounded, step->type, 1, result, count);
		}
	}
	const struct view *output = &epilogue->output;
	store_values(output, step[-1].type, row_offset(epilogue, output, row) + column * output->column_step,
		     result - BLOCK, count);
}

static void wide_task(const void *argument, int64_t task, struct worker *worker)
{
	const struct plan *plan = argument;
	for (int64_t block = task * TASK_BLOCKS; block < min_of((task + 1) * TASK_BLOCKS, plan->blocks); block++)
		run_block(plan, (union value *)worker->scratch, block / plan->blocks_in_row,
			  block % plan->blocks_in_row * BLOCK);
}

bool run_wide(struct engine *engine, const struct job *job)
{
	const struct epilogue *epilogue = &job->epilogue;
	int64_t blocks_in_row = ceil_div(epilogue->columns, BLOCK);
	struct plan plan = {job->main_op, epilogue, blocks_in_row, epilogue->rows * blocks_in_row};
	int64_t length = plan.program->length;
	return run_tasks(engine, workers_for(engine, (double)epilogue->rows * epilogue->columns * length), wide_task,
			 &plan, ceil_div(plan.blocks, TASK_BLOCKS), length * BLOCK * FLOATS_IN_VALUE);
}
