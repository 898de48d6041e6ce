/* The elementwise program. It is interpreted, an instruction at a time, over a piece small enough that all
 * its values stay in the first-level cache. */
#include "functions.h"
#include "kernels.h"

enum { TASK_SIZE = 8192 };

typedef int32_t word __attribute__((may_alias));

static const int64_t ITEM_SIZES[] = {[WORD] = 4, [BOOL] = 1, [INT8] = 1, [UINT8] = 1, [INT64] = 8};

/* Rows that differ only along the last row axis, and so are evenly spaced in every view. */
struct piece {
	const struct tail *tail;
	int64_t position[MAX_AXES], rows, column, columns, width;
};

/* A step of 0 repeats a row, or a vector. */
struct value {
	const float *data;
	int64_t row_step, step;
};

static void locate(const struct tail *tail, int64_t row, int64_t *position)
{
	for (int64_t axis = tail->axes - 1; axis > 0; axis--)
		position[axis] = row % tail->sizes[axis], row /= tail->sizes[axis];
	position[0] = row;
}

INLINE int64_t offset_at(const struct tail *tail, const struct view *view, const int64_t *position)
{
	int64_t offset = 0;
	for (int64_t axis = 0; axis < tail->axes; axis++)
		offset += position[axis] * view->row_steps[axis];
	return offset;
}

int64_t row_offset(const struct tail *tail, const struct view *view, int64_t row)
{
	int64_t position[MAX_AXES];
	locate(tail, row, position);
	return offset_at(tail, view, position);
}

INLINE void *corner(const struct piece *piece, const struct view *view)
{
	int64_t offset = offset_at(piece->tail, view, piece->position) + piece->column * view->column_step;
	return view->data + offset * ITEM_SIZES[view->type];
}

INLINE int64_t row_step(const struct piece *piece, const struct view *view)
{
	return view->row_steps[piece->tail->axes - 1];
}

#define CONVERT(type, into, from, count, conversion)                          \
	if (step == 1)                                                        \
		for (int64_t i = 0; i < (count); i++)                         \
			into(type, i) = conversion(from(type, i));            \
	else                                                                  \
		for (int64_t i = 0; i < (count); i++)                         \
			into(type, i * step) = conversion(from(type, i * step)); \
	break
#define IN_VIEW(type, at) ((type *)memory)[at]
#define IN_VALUE(type, at) value[i]
#define IS_SET(x) ((x) != 0)

static void read_row(float *restrict value, const void *memory, int64_t type, int64_t step, int64_t count)
{
	switch (type) {
	case WORD: copy_floats(value, memory, step, count); break;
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
	case BOOL: CONVERT(uint8_t, IN_VIEW, IN_VALUE, count, IS_SET);
	case INT8: CONVERT(int8_t, IN_VIEW, IN_VALUE, count, );
	case UINT8: CONVERT(uint8_t, IN_VIEW, IN_VALUE, count, );
	}
}

INLINE bool is_direct(const struct piece *piece, const struct view *view)
{
	return view->type == WORD && view->column_step == 1 && piece->columns == piece->width;
}

static struct value fetch(const struct piece *piece, const struct view *view, float *room)
{
	const char *first = corner(piece, view);
	int64_t step = row_step(piece, view), rows = step ? piece->rows : 1;
	if (is_direct(piece, view))
		return (struct value){(const float *)first, step, LANES};
	int64_t width = view->column_step ? piece->width : LANES;
	for (int64_t row = 0; row < rows; row++) {
		float *into = room + row * width;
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
	return (struct value){room, step ? width : 0, view->column_step ? LANES : 0};
}

#define EACH(expression)                                                               \
	for (int64_t row = 0; row < rows; row++) {                                     \
		const float *pa = x.data + row * x.row_step, *pb = y.data + row * y.row_step; \
		const float *pc = z.data + row * z.row_step;                           \
		for (float *to = into + row * step, *end = to + width; to < end; to += LANES) { \
			__attribute__((unused)) vec a = load(pa), b = load(pb), c = load(pc); \
			store(to, expression);                                         \
			pa += x.step, pb += y.step, pc += z.step;                      \
		}                                                                      \
	}                                                                              \
	return

INLINE bool is_flat(struct value value, int64_t width) { return value.row_step == (value.step ? width : 0); }

static void compute(enum op op, struct value x, struct value y, struct value z, int64_t rows, int64_t width,
		    float *into, int64_t step)
{
	if (step == width && is_flat(x, width) && is_flat(y, width) && is_flat(z, width))
		width *= rows, rows = 1;
	if (op == POW && !y.row_step && !y.step) { /* the exponent is a weight, so only now is it known */
		float power = *y.data;
		if (power == 2) { EACH(a * a); }
		if (power == 3) { EACH(a * a * a); }
		if (power == .5f) { EACH(vsqrt(a)); }
		if (power == .75f) { EACH(three_quarters(a)); }
	}
	switch (op) {
	case ADD: EACH(a + b);
	case SUB: EACH(a - b);
	case MUL: EACH(a * b);
	case DIV: EACH(a / b);
	case MAX: EACH(larger(a, b));
	case MIN: EACH(smaller(a, b));
	case FMAX: EACH(choose(b != b, a, above_or(a, b)));
	case POW: EACH(vpow(a, b));
	case EQUAL: EACH(truth(a == b));
	case LESS: EACH(truth(a < b));
	case LESS_EQUAL: EACH(truth(a <= b));
	case ADD_INT32: EACH((vec)((uvec)a + (uvec)b));
	case SUB_INT32: EACH((vec)((uvec)a - (uvec)b));
	case MUL_INT32: EACH((vec)((uvec)a * (uvec)b));
	case WHERE: EACH(choose(a != 0, b, c));
	case NEG: EACH(-a);
	case ABS: EACH(magnitude(a));
	case SQRT: EACH(vsqrt(a));
	case FLOOR: EACH(vfloor(a));
	case CEIL: EACH(vceil(a));
	case ROUND: EACH(vround(a));
	case EXP: EACH(vexp(a));
	case EXPM1: EACH(vexpm1(a));
	case LOG: EACH(vlog(a));
	case LOG1P: EACH(vlog1p(a));
	case TANH: EACH(vtanh(a));
	case ERF: EACH(verf(a));
	case FROM_INT32: EACH(from_integers((ivec)a));
	case TO_INT32: EACH((vec)truncated(a));
	case TO_INT8: EACH(from_integers(((truncated(a) & 255) ^ 128) - 128));
	case TO_UINT8: EACH(from_integers(truncated(a) & 255));
	default: return;
	}
}

static void interpret(const struct piece *piece, struct value head, float *rooms)
{
	const struct tail *tail = piece->tail;
	const struct view *output = &tail->output;
	char *result = corner(piece, output);
	int64_t result_step = row_step(piece, output);
	struct value values[MAX_VALUES], *value = values;
	for (const struct instruction *it = tail->program, *last = it + tail->length - 1; it <= last; it++, value++) {
		float *room = rooms + it->target * VALUE_SIZE;
		if (it->op == HEAD) {
			*value = head;
		} else if (it->op == LOAD) {
			*value = fetch(piece, &tail->inputs[it->args[0]], room);
		} else if (it->op == CONSTANT) {
			store(room, splat(it->constant));
			*value = (struct value){room, 0, 0};
		} else {
			struct value x = values[it->args[0]], y = values[it->args[1]], z = values[it->args[2]];
			if (it == last && is_direct(piece, output))
				return compute(it->op, x, y, z, piece->rows, piece->width, (float *)result, result_step);
			/* What repeats in all the arguments is computed once. */
			bool by_row = x.row_step || y.row_step || z.row_step, by_column = x.step || y.step || z.step;
			int64_t width = by_column ? piece->width : LANES;
			compute(it->op, x, y, z, by_row ? piece->rows : 1, width, room, width);
			*value = (struct value){room, by_row ? width : 0, by_column ? LANES : 0};
		}
	}
	struct value found = value[-1];
	for (int64_t row = 0; row < piece->rows; row++) {
		const float *from = found.data + row * found.row_step;
		if (!found.step) {
			float *repeated = rooms + MAX_VALUES * VALUE_SIZE;
			for (int64_t i = 0; i < piece->width; i += LANES)
				store(repeated + i, load(from));
			from = repeated;
		}
		write_row(result + row * result_step * ITEM_SIZES[output->type], from, output->type,
			  output->column_step, piece->columns);
	}
}

INLINE void add_and_clamp(const struct piece *piece, struct value head, const bool biased, const bool residual)
{
	const struct shortcut *shortcut = &piece->tail->shortcut;
	const float *bias = biased ? shortcut->bias + piece->column : NULL;
	const float *other = residual ? corner(piece, shortcut->residual) : NULL;
	float *result = corner(piece, &piece->tail->output);
	int64_t other_step = residual ? row_step(piece, shortcut->residual) : 0, width = piece->width;
	int64_t step = row_step(piece, &piece->tail->output), rows = piece->rows;
	vec low = splat(*shortcut->low), high = splat(*shortcut->high);
	for (int64_t row = 0; row < rows; row++)
		for (int64_t i = 0; i < width; i += LANES) {
			vec x = load(head.data + row * head.row_step + i);
			if (biased)
				x += load(bias + i);
			if (residual)
				x += load(other + row * other_step + i);
			store(result + row * step + i, clamped(x, low, high));
		}
}

static void take_shortcut(const struct piece *piece, struct value head)
{
	const struct shortcut *shortcut = &piece->tail->shortcut;
	if (shortcut->bias && shortcut->residual)
		add_and_clamp(piece, head, true, true);
	else if (shortcut->bias)
		add_and_clamp(piece, head, true, false);
	else if (shortcut->residual)
		add_and_clamp(piece, head, false, true);
	else
		add_and_clamp(piece, head, false, false);
}

void finish(const struct tail *tail, struct worker *worker, struct block block)
{
	const struct shortcut *shortcut = &tail->shortcut;
	bool quick = shortcut->applies && !isnan(*shortcut->low) && !isnan(*shortcut->high);
	struct piece piece;
	piece.tail = tail;
	for (int64_t done = 0; done < block.columns; done += piece.columns) {
		int64_t left = block.columns - done;
		bool short_way = quick && left >= LANES;
		piece.column = block.column + done;
		piece.columns = left < LANES ? left : least(left / LANES * LANES, short_way ? left : VALUE_SIZE);
		piece.width = most(piece.columns, LANES);
		int64_t most_rows = short_way ? block.rows : VALUE_SIZE / (int32_t)piece.width;
		for (int64_t row = 0; row < block.rows; row += piece.rows) {
			locate(tail, block.row + row, piece.position);
			int64_t even = tail->sizes[tail->axes - 1] - piece.position[tail->axes - 1];
			piece.rows = least(least(block.rows - row, even), most_rows);
			struct value head = {block.data ? block.data + row * block.step + done : NULL, block.step, LANES};
			if (short_way)
				take_shortcut(&piece, head);
			else
				interpret(&piece, head, worker->values);
		}
	}
}

struct plan {
	const struct tail *tail;
	int64_t rows, columns, column_blocks;
};

static void elementwise_task(const void *argument, int64_t task, struct worker *worker)
{
	const struct plan *plan = argument;
	int64_t row = task / plan->column_blocks * plan->rows, column = task % plan->column_blocks * plan->columns;
	finish(plan->tail, worker,
	       (struct block){NULL, 0, row, least(plan->rows, plan->tail->rows - row), column,
			      least(plan->columns, plan->tail->columns - column)});
}

bool run_elementwise(struct engine *engine, const struct job *job)
{
	const struct tail *tail = &job->tail;
	/* Several rows at a time, so that a transposition uses each line of the cache more than once. */
	int64_t columns = least(tail->columns, most(TASK_SIZE / tail->rows / LANES * LANES, VALUE_SIZE));
	struct plan plan = {tail, TASK_SIZE / columns, columns, pieces(tail->columns, columns)};
	int64_t workers = workers_for(engine, (double)tail->rows * tail->columns * (tail->length + 2) / LANES);
	return run_tasks(engine, workers, elementwise_task, &plan, pieces(tail->rows, plan.rows) * plan.column_blocks, 0);
}
