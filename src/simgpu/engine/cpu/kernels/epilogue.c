/* The epilogue: the elementwise program that ends every shader. It runs on each block of a main op's results,
 * or alone (run_elementwise) in a shader that has no main op.
 *
 * A block is cut into pieces of at most VALUE_SIZE elements, small enough that the program's values stay in
 * the first-level cache. The program is interpreted, and each instruction is one vector loop over a whole
 * piece, so the cost of dispatch is small. A value lies in one of the worker's buffers, as rows padded to
 * whole vectors. A dense input is read where it is, and the last instruction writes straight to a dense
 * output. A value that is broadcast along rows or columns is kept once, with a step of 0.
 *
 * The commonest program, bias + residual + clamp, bypasses the interpreter and runs as one fused loop. */
#include "functions.h"
#include "kernels.h"

enum { TASK_SIZE = 8192 };

typedef int32_t word __attribute__((may_alias));

static const int64_t ITEM_SIZES[] = {
	[WORD] = 4, [BOOL] = 1, [INT8] = 1, [UINT8] = 1, [INT64] = 8, [HALF] = 2, [BFLOAT] = 2,
};

/* A part of a block. Its rows differ only along the last row axis, and so are evenly spaced in every view.
 * `position` holds the first row's coordinates, and `width` is `columns` rounded up to whole vectors. */
struct piece {
	const struct epilogue *epilogue;
	int64_t position[MAX_AXES], rows, column, columns, width;
};

/* Where an instruction's value lies. A `row_step` of 0 repeats one row, and a `step` of 0 repeats one vector. */
struct value {
	const float *data;
	int64_t row_step, step;
};

/* Turns a row's number into its coordinates along the row axes. */
static void split_row_number(const struct epilogue *epilogue, int64_t row, int64_t *position)
{
	for (int64_t axis = epilogue->axes - 1; axis > 0; axis--)
		position[axis] = row % epilogue->sizes[axis], row /= epilogue->sizes[axis];
	position[0] = row;
}

INLINE int64_t offset_at(const struct epilogue *epilogue, const struct view *view, const int64_t *position)
{
	int64_t offset = 0;
	for (int64_t axis = 0; axis < epilogue->axes; axis++)
		offset += position[axis] * view->row_steps[axis];
	return offset;
}

/* Returns how many elements from the start of the view this row begins. */
int64_t row_offset(const struct epilogue *epilogue, const struct view *view, int64_t row)
{
	int64_t position[MAX_AXES];
	split_row_number(epilogue, row, position);
	return offset_at(epilogue, view, position);
}

INLINE void *first_element(const struct piece *piece, const struct view *view)
{
	int64_t offset = offset_at(piece->epilogue, view, piece->position) + piece->column * view->column_step;
	return view->data + offset * ITEM_SIZES[view->type];
}

INLINE int64_t row_step(const struct piece *piece, const struct view *view)
{
	return view->row_steps[piece->epilogue->axes - 1];
}

/* The body of a `case` that converts a row. The dense loop is separate so that the compiler vectorises it. */
#define CONVERT(type, into, from, count, conversion)                             \
	if (step == 1)                                                           \
		for (int64_t i = 0; i < (count); i++)                            \
			into(type, i) = conversion(from(type, i));               \
	else                                                                     \
		for (int64_t i = 0; i < (count); i++)                            \
			into(type, i * step) = conversion(from(type, i * step)); \
	break
#define IN_VIEW(type, at) ((type *)memory)[at]
#define IN_VALUE(type, at) value[i]
#define IS_SET(x) ((x) != 0)

void read_row(float *restrict value, const void *memory, int64_t type, int64_t step, int64_t count)
{
	switch (type) {
	case WORD: copy_floats(value, memory, step, count); break;
	case HALF:
	case BFLOAT: widen_halves(value, memory, type, step, count); break;
	case BOOL: CONVERT(uint8_t, IN_VALUE, IN_VIEW, count, IS_SET);
	case INT8: CONVERT(int8_t, IN_VALUE, IN_VIEW, count, );
	case UINT8: CONVERT(uint8_t, IN_VALUE, IN_VIEW, count, );
	case INT64: CONVERT(int64_t, IN_VALUE, IN_VIEW, count, );
	}
}

static void write_row(void *restrict memory, const float *value, int64_t type, int64_t step, int64_t count)
{
	switch (type) {
	case WORD: CONVERT(float, IN_VIEW, IN_VALUE, count, );
	case HALF:
	case BFLOAT: narrow_floats(memory, value, type, step, count); break;
	case BOOL: CONVERT(uint8_t, IN_VIEW, IN_VALUE, count, IS_SET);
	case INT8: CONVERT(int8_t, IN_VIEW, IN_VALUE, count, );
	case UINT8: CONVERT(uint8_t, IN_VIEW, IN_VALUE, count, );
	}
}

/* Returns whether vector loads and stores can work on the view itself, with no copy. */
INLINE bool is_direct(const struct piece *piece, const struct view *view)
{
	return view->type == WORD && view->column_step == 1 && piece->columns == piece->width;
}

/* Returns the piece's part of an input, converted into `buffer` unless it can be read where it is. */
static struct value load_input(const struct piece *piece, const struct view *view, float *buffer)
{
	const char *first = first_element(piece, view);
	int64_t step = row_step(piece, view), rows = step ? piece->rows : 1;
	if (is_direct(piece, view))
		return (struct value){(const float *)first, step, LANES};
	int64_t width = view->column_step ? piece->width : LANES;
	for (int64_t row = 0; row < rows; row++) {
		float *into = buffer + row * width;
		const char *from = first + row * step * ITEM_SIZES[view->type];
		if (view->column_step) {
			store(into + width - LANES, splat(1));
			read_row(into, from, view->type, view->column_step, piece->columns);
		} else {
			float one;
			read_row(&one, from, view->type, 1, 1);
			store(into, (vec)((ivec){0} + *(const word *)&one));
		}
	}
	return (struct value){buffer, step ? width : 0, view->column_step ? LANES : 0};
}

/* Stores the expression of the argument vectors a, b and c for every vector of the piece, and returns. */
#define MAP(expression)                                                                         \
	for (int64_t row = 0; row < rows; row++) {                                              \
		const float *pa = x.data + row * x.row_step, *pb = y.data + row * y.row_step;   \
		const float *pc = z.data + row * z.row_step;                                    \
		for (float *to = into + row * step, *end = to + width; to < end; to += LANES) { \
			__attribute__((unused)) vec a = load(pa), b = load(pb), c = load(pc);   \
			store(to, expression);                                                  \
			pa += x.step, pb += y.step, pc += z.step;                               \
		}                                                                               \
	}                                                                                       \
	return

/* Returns whether the value's rows can be treated as one long row. */
INLINE bool is_flat(struct value value, int64_t width) { return value.row_step == (value.step ? width : 0); }

/* Returns round(x) + zero as one of the 256 integers from `least` on. A NaN gives the least. */
INLINE vec saturated(vec x, vec zero, float least)
{
	vec limited = raw_min(raw_max(vround(x) + zero, splat(least)), splat(least + 255));
	return from_integers(__builtin_convertvector(limited, ivec));
}

/* Applies one operation to x, y and z, and writes rows that are `step` floats apart. */
static void compute(const struct instruction *insn, struct value x, struct value y, struct value z, int64_t rows,
		    int64_t width, float *into, int64_t step)
{
	const enum op op = insn->op;
	const float least = insn->constant;
	if (step == width && is_flat(x, width) && is_flat(y, width) && is_flat(z, width))
		width *= rows, rows = 1;
	if (op == POW && !y.row_step && !y.step) { /* the exponent is a weight, so only now is it known */
		float power = *y.data;
		if (power == 2) { MAP(a * a); }
		if (power == 3) { MAP(a * a * a); }
		if (power == .5f) { MAP(vsqrt(a)); }
		if (power == .75f) { MAP(pow_three_quarters(a)); }
	}
	switch (op) {
	case ADD: MAP(a + b);
	case SUB: MAP(a - b);
	case MUL: MAP(a * b);
	case DIV: MAP(a / b);
	case MAX: MAP(nan_max(a, b));
	case MIN: MAP(nan_min(a, b));
	case FMAX: MAP(blend(b != b, a, raw_max(a, b)));
	case POW: MAP(vpow(a, b));
	case EQUAL: MAP(mask_to_float(a == b));
	case LESS: MAP(mask_to_float(a < b));
	case LESS_EQUAL: MAP(mask_to_float(a <= b));
	case ADD_INT32: MAP((vec)((uvec)a + (uvec)b));
	case SUB_INT32: MAP((vec)((uvec)a - (uvec)b));
	case MUL_INT32: MAP((vec)((uvec)a * (uvec)b));
	case WHERE: MAP(blend(a != 0, b, c));
	case NEG: MAP(-a);
	case ABS: MAP(magnitude(a));
	case SQRT: MAP(vsqrt(a));
	case FLOOR: MAP(vfloor(a));
	case CEIL: MAP(vceil(a));
	case ROUND: MAP(vround(a));
	case EXP: MAP(vexp(a));
	case EXPM1: MAP(vexpm1(a));
	case LOG: MAP(vlog(a));
	case LOG1P: MAP(vlog1p(a));
	case TANH: MAP(vtanh(a));
	case ERF: MAP(verf(a));
	case FROM_INT32: MAP(from_integers((ivec)a));
	case TO_INT32: MAP((vec)truncated(a));
	case TO_INT8: MAP(from_integers(((truncated(a) & 255) ^ 128) - 128));
	case TO_UINT8: MAP(from_integers(truncated(a) & 255));
	case TO_HALF: MAP(from_halves(to_halves(a)));
	case TO_BFLOAT: MAP(rounded_to_bfloat(a));
	case QUANTISE: MAP(saturated(a / b, c, least));
	case SATURATE: MAP(saturated(a, b, least));
	case DEQUANTISE: MAP((a - b) * c);
	case SCALE_INT32: MAP(from_integers((ivec)a) * b);
	default: return;
	}
}

/* Returns whether the program only copies dense rows of bytes, which then need not become floats. */
INLINE bool copies_bytes(const struct epilogue *epilogue)
{
	if (epilogue->length != 1 || epilogue->program->op != LOAD)
		return false;
	const struct view *input = &epilogue->inputs[epilogue->program->args[0]], *output = &epilogue->output;
	return (input->type == INT8 || input->type == UINT8) && output->type == input->type &&
	       input->column_step == 1 && output->column_step == 1;
}

static void copy_bytes(const struct piece *piece)
{
	const struct epilogue *epilogue = piece->epilogue;
	const struct view *input = &epilogue->inputs[epilogue->program->args[0]], *output = &epilogue->output;
	const char *from = first_element(piece, input);
	char *to = first_element(piece, output);
	for (int64_t row = 0; row < piece->rows; row++)
		memmove(to + row * row_step(piece, output), from + row * row_step(piece, input), piece->columns);
}

/* Runs the whole program on one piece, and stores its last value to the output. */
static void interpret(const struct piece *piece, struct value main_op, float *buffers)
{
	const struct epilogue *epilogue = piece->epilogue;
	const struct view *output = &epilogue->output;
	char *result = first_element(piece, output);
	int64_t result_step = row_step(piece, output);
	struct value values[MAX_STEPS], *value = values;
	for (const struct instruction *insn = epilogue->program, *last = insn + epilogue->length - 1; insn <= last;
	     insn++, value++) {
		float *buffer = buffers + insn->target * VALUE_SIZE;
		if (insn->op == MAIN_OP) {
			*value = main_op;
		} else if (insn->op == LOAD) {
			*value = load_input(piece, &epilogue->inputs[insn->args[0]], buffer);
		} else if (insn->op == CONSTANT) {
			store(buffer, splat(insn->constant));
			*value = (struct value){buffer, 0, 0};
		} else {
			struct value x = values[insn->args[0]], y = values[insn->args[1]], z = values[insn->args[2]];
			if (insn == last && is_direct(piece, output))
				return compute(insn, x, y, z, piece->rows, piece->width, (float *)result,
					       result_step);
			/* What repeats in all the arguments is computed once. */
			bool rows_vary = x.row_step || y.row_step || z.row_step,
			     columns_vary = x.step || y.step || z.step;
			int64_t width = columns_vary ? piece->width : LANES;
			compute(insn, x, y, z, rows_vary ? piece->rows : 1, width, buffer, width);
			*value = (struct value){buffer, rows_vary ? width : 0, columns_vary ? LANES : 0};
		}
	}
	struct value final = value[-1];
	for (int64_t row = 0; row < piece->rows; row++) {
		const float *from = final.data + row * final.row_step;
		if (!final.step) {
			float *repeated = buffers + MAX_VALUES * VALUE_SIZE;
			for (int64_t i = 0; i < piece->width; i += LANES)
				store(repeated + i, load(from));
			from = repeated;
		}
		write_row(result + row * result_step * ITEM_SIZES[output->type], from, output->type,
			  output->column_step, piece->columns);
	}
}

INLINE void add_and_clamp(const struct piece *piece, struct value main_op, const bool biased, const bool residual)
{
	const struct fast_path *fast_path = &piece->epilogue->fast_path;
	const float *bias = biased ? fast_path->bias + piece->column : NULL;
	const float *addend = residual ? first_element(piece, fast_path->residual) : NULL;
	float *result = first_element(piece, &piece->epilogue->output);
	int64_t addend_step = residual ? row_step(piece, fast_path->residual) : 0, width = piece->width;
	int64_t step = row_step(piece, &piece->epilogue->output), rows = piece->rows;
	vec low = splat(*fast_path->low), high = splat(*fast_path->high);
	for (int64_t row = 0; row < rows; row++)
		for (int64_t i = 0; i < width; i += LANES) {
			vec x = load(main_op.data + row * main_op.row_step + i);
			if (biased)
				x += load(bias + i);
			if (residual)
				x += load(addend + row * addend_step + i);
			store(result + row * step + i, clamped(x, low, high));
		}
}

/* Picks the copy of the fused loop that is compiled for the parts that are present. */
static void run_fast_path(const struct piece *piece, struct value main_op)
{
	const struct fast_path *fast_path = &piece->epilogue->fast_path;
	if (fast_path->bias && fast_path->residual)
		add_and_clamp(piece, main_op, true, true);
	else if (fast_path->bias)
		add_and_clamp(piece, main_op, true, false);
	else if (fast_path->residual)
		add_and_clamp(piece, main_op, false, true);
	else
		add_and_clamp(piece, main_op, false, false);
}

void run_epilogue(const struct epilogue *epilogue, struct worker *worker, struct block block)
{
	const struct fast_path *fast_path = &epilogue->fast_path;
	bool has_fast_path = fast_path->applies && !isnan(*fast_path->low) && !isnan(*fast_path->high);
	struct piece piece;
	piece.epilogue = epilogue;
	for (int64_t done = 0; done < block.columns; done += piece.columns) {
		int64_t left = block.columns - done;
		bool fast = has_fast_path && left >= LANES;
		piece.column = block.column + done;
		piece.columns = left < LANES ? left : min_of(left / LANES * LANES, fast ? left : VALUE_SIZE);
		piece.width = max_of(piece.columns, LANES);
		int64_t max_rows = fast ? block.rows : VALUE_SIZE / (int32_t)piece.width;
		for (int64_t row = 0; row < block.rows; row += piece.rows) {
			split_row_number(epilogue, block.row + row, piece.position);
			int64_t evenly_spaced =
				epilogue->sizes[epilogue->axes - 1] - piece.position[epilogue->axes - 1];
			piece.rows = min_of(min_of(block.rows - row, evenly_spaced), max_rows);
			struct value main_op = {block.data ? block.data + row * block.step + done : NULL, block.step,
						LANES};
			if (fast)
				run_fast_path(&piece, main_op);
			else if (copies_bytes(epilogue))
				copy_bytes(&piece);
			else
				interpret(&piece, main_op, worker->values);
		}
	}
}

struct plan {
	const struct epilogue *epilogue;
	int64_t rows, columns, column_blocks;
};

static void elementwise_task(const void *argument, int64_t task, struct worker *worker)
{
	const struct plan *plan = argument;
	int64_t row = task / plan->column_blocks * plan->rows, column = task % plan->column_blocks * plan->columns;
	run_epilogue(plan->epilogue, worker,
		     (struct block){NULL, 0, row, min_of(plan->rows, plan->epilogue->rows - row), column,
				    min_of(plan->columns, plan->epilogue->columns - column)});
}

bool run_elementwise(struct engine *engine, const struct job *job)
{
	const struct epilogue *epilogue = &job->epilogue;
	/* Several rows at a time, so that a transposition uses each line of the cache more than once. */
	int64_t columns = min_of(epilogue->columns, max_of(TASK_SIZE / epilogue->rows / LANES * LANES, VALUE_SIZE));
	struct plan plan = {epilogue, TASK_SIZE / columns, columns, ceil_div(epilogue->columns, columns)};
	int64_t workers =
		workers_for(engine, (double)epilogue->rows * epilogue->columns * (epilogue->length + 2) / LANES);
	return run_tasks(engine, workers, elementwise_task, &plan,
			 ceil_div(epilogue->rows, plan.rows) * plan.column_blocks, 0);
}
