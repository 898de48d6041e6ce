/* The Recurrence main op: all the time steps of an RNN, a GRU or an LSTM.
 *
 * A step multiplies the hidden state by the recurrent weights, as dot products with their rows where they lie,
 * and then applies the cell. Directions and batch items are independent, so if there are enough of them, a task
 * takes some through all the steps. Otherwise the workers share the hidden units of each step, and meet after
 * it. Odd steps walk the weights backward, so that they start with those that are still in the cache. */
#define _GNU_SOURCE
#include <stdlib.h>

#include "dot_tiles.h"
#include "functions.h"
#include "kernels.h"

enum cell { RNN, GRU, GRU_LINEAR_FIRST, LSTM, LSTM_COUPLED };
enum activation {
	RELU, HYPERBOLIC, SIGMOID, AFFINE, LEAKY_RELU, THRESHOLDED_RELU, SCALED_TANH, HARD_SIGMOID, ELU, SOFTSIGN,
	SOFTPLUS,
};

struct gate_function {
	int64_t activation;
	_Alignas(8) float alpha, beta, clip;
};

/* An operand, with the steps along its four axes. */
struct operand {
	const void *data;
	int64_t steps[4];
};

/* The operands are those of `shaders.Recurrence`. The gates' inputs, the `extra` row, if any, and the weights
 * of one hidden unit are dense. */
struct recurrence {
	struct operand inputs, weights, initial, active, extra;
	int64_t cell, gates, states, steps, directions, batch, hidden, halves, quantises_state;
	struct gate_function functions[3];
};

enum { BLOCK_UNITS = 256, BLOCK_ITEMS = 24, MAX_GATES = 4 };
enum { LONG_STEP = 10 }; /* A step of this many times the work that is worth a thread hides the meeting after it. */

typedef void tile_function(const struct tile *);
#define TILE(items, halves) \
	static void dot_##items##_##halves(const struct tile *tile) { dot_tile(tile, items, halves, true); }
TILE(1, 0) TILE(2, 0) TILE(3, 0) TILE(1, 1) TILE(2, 1) TILE(3, 1)
static tile_function *const dot_tiles[2][TILE_ITEMS] = {{dot_1_0, dot_2_0, dot_3_0}, {dot_1_1, dot_2_1, dot_3_1}};

/* The planes of the state, each [directions][batch][width]. Steps take turns to read one HIDDEN plane and to
 * write the other. MEMORY is an LSTM's cell state, or a GRU's update gate. FACTOR is what the weights multiply
 * in place of the hidden state: that state once it is quantised, or once a GRU has reset it. */
enum plane { HIDDEN, MEMORY = 2, FACTOR, PLANES };

struct plan {
	const struct recurrence *layer;
	const struct epilogue *epilogue;
	float *state;
	int64_t width, cuts, step, phase; /* `cuts` is the number of tasks in each direction */
};

/* Some batch items by some hidden units, of one direction at one step. */
struct part {
	int64_t step, direction, item, items, unit, units;
};

static float *state_at(const struct plan *plan, int64_t plane, struct part part, int64_t item)
{
	const struct recurrence *r = plan->layer;
	return plan->state + ((plane * r->directions + part.direction) * r->batch + part.item + item) * plan->width;
}

static int64_t offset_of(const struct operand *operand, int64_t first, struct part part, int64_t item)
{
	return first * operand->steps[0] + part.direction * operand->steps[1] + (part.item + item) * operand->steps[2];
}

/* Multiplies a plane of the state by the weights of `count` gates from `first` on, into `sums`, which is
 * [items][MAX_GATES][span]. */
static void multiply_state(const struct plan *plan, struct part part, int64_t plane, int64_t first, int64_t count,
			   float *sums, int64_t span)
{
	const struct recurrence *r = plan->layer;
	const int64_t size = r->halves ? sizeof(half) : sizeof(float), unit_step = r->weights.steps[2] * size;
	const int64_t groups = ceil_div(part.units, TILE_UNITS);
	const char *weights = (const char *)r->weights.data + part.direction * r->weights.steps[0] * size;
	const float *states = state_at(plan, plane, part, 0);
	const bool backward = part.step & 1;
	tile_function *const *by_items = dot_tiles[r->halves];
	struct tile tile = {.depth = r->hidden, .state_step = plan->width, .sum_step = MAX_GATES * span};
	for (int64_t g = 0; g < count; g++) {
		const int64_t gate = first + (backward ? count - 1 - g : g), onward = backward ? -TILE_UNITS : TILE_UNITS;
		const char *rows = weights + (gate * r->hidden + part.unit) * unit_step;
		for (int64_t n = 0, unit = backward ? (groups - 1) * TILE_UNITS : 0; n < groups; n++, unit += onward) {
			tile.weights[0] = rows + unit * unit_step;
			UNROLLED for (int j = 1; j < TILE_UNITS; j++) /* Past the last unit, its row is repeated. */
				tile.weights[j] = tile.weights[j - 1] + (unit + j < part.units ? unit_step : 0);
			tile.prefetch = (uintptr_t)tile.weights[0] + onward * unit_step;
			tile.states = states, tile.sums = sums + gate * span + unit;
			if (part.items == 1) {
				by_items[0](&tile);
				continue;
			}
			for (int64_t left = part.items, pass = 1; left; pass++) {
				int64_t items = left == TILE_ITEMS + 1 ? TILE_ITEMS - 1 : min_of(TILE_ITEMS, left);
				by_items[items - 1](&tile);
				tile.states += items * tile.state_step, tile.sums += items * tile.sum_step, left -= items;
				tile.prefetch += pass < TILE_UNITS ? unit_step : 0;
			}
		}
	}
}

/* The rest works on rows of `count` floats. Those of the state and of scratch are padded to whole vectors. */
#define EACH(i) for (int64_t i = 0; i < count; i += LANES)

static void activate(const struct gate_function *function, bool clips, float *row, int64_t count)
{
	const vec alpha = splat(function->alpha), beta = splat(function->beta), zero = {0};
	if (clips && function->clip < INFINITY)
		EACH(i) store(row + i, clamped(load(row + i), splat(-function->clip), splat(function->clip)));
#define CASE(name, value)                      \
	case name:                             \
		EACH(i) {                      \
			vec x = load(row + i); \
			store(row + i, value); \
		}                              \
		break
	switch (function->activation) {
		CASE(RELU, nan_max(x, zero));
		CASE(HYPERBOLIC, vtanh(x));
		CASE(SIGMOID, 1 / (vexp(-x) + 1));
		CASE(AFFINE, x * alpha + beta);
		CASE(LEAKY_RELU, blend(x < 0, x * alpha, x));
		CASE(THRESHOLDED_RELU, blend(alpha < x, x, zero));
		CASE(SCALED_TANH, vtanh(x * beta) * alpha);
		CASE(HARD_SIGMOID, clamped(x * alpha + beta, zero, splat(1)));
		CASE(ELU, blend(x < 0, vexpm1(x) * alpha, x));
		CASE(SOFTSIGN, x / (magnitude(x) + 1));
		CASE(SOFTPLUS, nan_max(x, zero) + vlog1p(vexp(-magnitude(x))));
	}
}

/* One batch item's part of a step. `sums` has a row for each gate, `span` apart, and the operands `inputs` and
 * `extra` have theirs `hidden` apart. */
struct cell_rows {
	const struct recurrence *layer;
	const float *inputs, *extra, *before;
	float *sums, *memory, *factor, *after;
	int64_t span, count;
};

static void add_operand(float *row, const float *operand, int64_t count)
{
	EACH(i) store(row + i, load(row + i) + gather(operand + i, 1, count - i));
}

/* Adds a gate's input to its sums, applies function number `function`, and returns the gate's row. */
static float *open_gate(const struct cell_rows *c, int64_t gate, int64_t function)
{
	float *row = c->sums + gate * c->span;
	add_operand(row, c->inputs + gate * c->layer->hidden, c->count);
	activate(&c->layer->functions[function], true, row, c->count);
	return row;
}

static float *open_lstm_gate(const struct cell_rows *c, int64_t gate)
{
	const int64_t count = c->count;
	float *row = c->sums + gate * c->span;
	if (c->extra)
		EACH(i) {
			vec peephole = gather(c->extra + gate * c->layer->hidden + i, 1, count - i);
			store(row + i, load(row + i) + peephole * load(c->memory + i));
		}
	return open_gate(c, gate, 0);
}

static void advance_lstm(const struct cell_rows *c)
{
	const int64_t count = c->count;
	const float *input = open_lstm_gate(c, 0), *candidate = open_gate(c, 3, 1);
	const float *forget = c->layer->cell == LSTM_COUPLED ? NULL : open_lstm_gate(c, 2);
	EACH(i) {
		vec kept = forget ? load(forget + i) : 1 - load(input + i);
		vec memory = kept * load(c->memory + i) + load(input + i) * load(candidate + i);
		store(c->memory + i, memory), store(c->after + i, memory);
	}
	const float *output = open_lstm_gate(c, 1);
	activate(&c->layer->functions[2], false, c->after, count);
	EACH(i) store(c->after + i, load(c->after + i) * load(output + i));
}

/* A GRU that resets its state before the product needs all of that state, so its step has two phases. */
static void advance_gru(const struct cell_rows *c, int64_t phase)
{
	const int64_t count = c->count;
	const bool linear_first = c->layer->cell == GRU_LINEAR_FIRST;
	for (int64_t gate = 0; c->extra && gate < 3; gate++)
		add_operand(c->sums + gate * c->span, c->extra + gate * c->layer->hidden, count);
	if (phase == 0) {
		const float *update = open_gate(c, 0, 0), *reset = open_gate(c, 1, 0);
		float *to = linear_first ? c->sums + 2 * c->span : c->factor;
		const float *from = linear_first ? to : c->before;
		EACH(i) store(c->memory + i, load(update + i)), store(to + i, load(reset + i) * load(from + i));
		if (!linear_first)
			return;
	}
	const float *candidate = open_gate(c, 2, 1);
	EACH(i) {
		vec update = load(c->memory + i);
		store(c->after + i, (1 - update) * load(candidate + i) + update * load(c->before + i));
	}
}

static int64_t phases_of(const struct recurrence *r) { return r->cell == GRU ? 2 : 1; }

/* Stores the part of the results' slice number `part.step`. */
static void emit(const struct plan *plan, struct worker *worker, struct part part, const float *data, int64_t step)
{
	int64_t row = (part.step * plan->layer->directions + part.direction) * plan->layer->batch + part.item;
	run_epilogue(plan->epilogue, worker, (struct block){data, step, row, part.items, part.unit, part.units});
}

static void advance_block(const struct plan *plan, struct worker *worker, struct part part, int64_t phase)
{
	const struct recurrence *r = plan->layer;
	const int64_t span = round_up(part.units, PANEL), now = HIDDEN + (part.step & 1), next = now ^ 1;
	const int64_t gates = r->cell == GRU ? 2 - phase : r->gates;
	multiply_state(plan, part, phase || r->quantises_state ? FACTOR : now, 2 * phase, gates, worker->scratch, span);
	const float *inputs = r->inputs.data, *extra = r->extra.data;
	for (int64_t item = 0; item < part.items; item++) {
		struct cell_rows c = {
			.layer = r,
			.inputs = inputs + offset_of(&r->inputs, part.step, part, item) + part.unit,
			.extra = extra ? extra + part.direction * r->extra.steps[0] + part.unit : NULL,
			.before = state_at(plan, now, part, item) + part.unit,
			.sums = worker->scratch + item * MAX_GATES * span,
			.memory = state_at(plan, MEMORY, part, item) + part.unit,
			.factor = state_at(plan, FACTOR, part, item) + part.unit,
			.after = state_at(plan, next, part, item) + part.unit,
			.span = span,
			.count = part.units,
		};
		bool active = ((const char *)r->active.data)[offset_of(&r->active, part.step, part, item)];
		if (!active)
			memcpy(c.after, c.before, span * sizeof(float));
		else if (r->cell == RNN)
			memcpy(c.after, open_gate(&c, 0, 0), span * sizeof(float));
		else if (r->cell >= LSTM)
			advance_lstm(&c);
		else
			advance_gru(&c, phase);
		for (int64_t i = 0; i < span; i += LANES)
			store(c.sums + i, active ? load(c.after + i) : splat(0));
	}
	if (phase + 1 < phases_of(r))
		return;
	emit(plan, worker, part, worker->scratch, MAX_GATES * span);
	for (int64_t state = 0; part.step + 1 == r->steps && state < r->states; state++) {
		struct part last = part;
		last.step = r->steps + state;
		emit(plan, worker, last, state_at(plan, state ? MEMORY : next, part, 0) + part.unit, plan->width);
	}
}

static void advance(const struct plan *plan, struct worker *worker, struct part part, int64_t phase)
{
	const int64_t blocks = ceil_div(part.units, BLOCK_UNITS);
	for (int64_t n = 0; n < blocks; n++)
		for (int64_t item = 0; item < part.items; item += BLOCK_ITEMS) {
			int64_t unit = (part.step & 1 ? blocks - 1 - n : n) * BLOCK_UNITS;
			struct part block = part;
			block.item += item, block.items = min_of(BLOCK_ITEMS, part.items - item);
			block.unit += unit, block.units = min_of(BLOCK_UNITS, part.units - unit);
			advance_block(plan, worker, block, phase);
		}
}

/* Rounds the hidden state of a direction's whole batch to 256 levels, as DynamicQuantizeLinear would. */
static void quantise_state(const struct plan *plan, int64_t step, int64_t direction)
{
	const int64_t count = plan->layer->hidden, batch = plan->layer->batch;
	const struct part part = {.direction = direction};
	const float *from = state_at(plan, HIDDEN + (step & 1), part, 0);
	float *to = state_at(plan, FACTOR, part, 0);
	vec low = {0}, high = {0};
	for (int64_t item = 0; item < batch; item++)
		EACH(i) {
			vec x = gather(from + item * plan->width + i, 1, count - i);
			low = nan_min(low, x), high = nan_max(high, x);
		}
	vec least = {0}, most = {0};
	for (int lane = 0; lane < LANES; lane++)
		least = nan_min(least, splat(low[lane])), most = nan_max(most, splat(high[lane]));
	const vec scale = blend(most == least, splat(1), (most - least) / 255), zero = vround(-least / scale);
	for (int64_t i = 0; i < batch * plan->width; i += LANES)
		store(to + i, (clamped(vround(load(from + i) / scale) + zero, splat(0), splat(255)) - zero) * scale);
}

/* Takes some of a direction's batch items through all the steps. */
static void sequence_task(const void *argument, int64_t number, struct worker *worker)
{
	const struct plan *plan = argument;
	const struct recurrence *r = plan->layer;
	int64_t cut = number % plan->cuts, item = r->batch * cut / plan->cuts;
	struct part part = {0, number / plan->cuts, item, r->batch * (cut + 1) / plan->cuts - item, 0, r->hidden};
	for (; part.step < r->steps; part.step++) {
		if (r->quantises_state)
			quantise_state(plan, part.step, part.direction);
		for (int64_t phase = 0; phase < phases_of(r); phase++)
			advance(plan, worker, part, phase);
	}
}

/* Takes some of a direction's hidden units through one phase of one step. */
static void step_task(const void *argument, int64_t number, struct worker *worker)
{
	const struct plan *plan = argument;
	const struct recurrence *r = plan->layer;
	int64_t cut = number % plan->cuts, panels = plan->width / PANEL;
	int64_t unit = panels * cut / plan->cuts * PANEL;
	int64_t end = min_of(r->hidden, panels * (cut + 1) / plan->cuts * PANEL);
	advance(plan, worker, (struct part){plan->step, number / plan->cuts, 0, r->batch, unit, end - unit}, plan->phase);
}

static bool run_steps(struct engine *engine, struct plan *plan)
{
	const struct recurrence *r = plan->layer;
	const int64_t scratch = min_of(BLOCK_ITEMS, r->batch) * MAX_GATES * min_of(BLOCK_UNITS, plan->width);
	/* With one batch item, the time goes into reading the weights. */
	const double cycles = (double)r->directions * (r->batch + 1) * r->gates * r->hidden * r->hidden / (2 * LANES);
	const int64_t in_step = workers_for(engine, cycles), workers = workers_for(engine, cycles * r->steps);
	plan->cuts = r->quantises_state ? 1 : min_of(ceil_div(workers, r->directions), ceil_div(r->batch, TILE_ITEMS));
	if (in_step <= r->directions * plan->cuts && workers_for(engine, cycles / LONG_STEP) <= r->directions)
		return run_tasks(engine, workers, sequence_task, plan, r->directions * plan->cuts, scratch);

	plan->cuts = min_of(in_step % r->directions ? in_step : in_step / r->directions, plan->width / PANEL);
	for (plan->step = 0; plan->step < r->steps; plan->step++) {
		for (int64_t direction = 0; r->quantises_state && direction < r->directions; direction++)
			quantise_state(plan, plan->step, direction);
		for (plan->phase = 0; plan->phase < phases_of(r); plan->phase++)
			if (!run_tasks(engine, in_step, step_task, plan, r->directions * plan->cuts, scratch))
				return false;
	}
	return true;
}

bool run_recurrence(struct engine *engine, const struct job *job)
{
	const struct recurrence *r = job->main_op;
	struct plan plan = {.layer = r, .epilogue = &job->epilogue, .width = round_up(r->hidden, PANEL)};
	const size_t bytes = PLANES * r->directions * r->batch * plan.width * sizeof(float);
	plan.state = aligned_alloc(sizeof(float[PANEL]), bytes); /* All workers share it, so it is not scratch. */
	if (!plan.state)
		return false;
	memset(plan.state, 0, bytes);
	for (int64_t state = 0; state < r->states; state++)
		for (struct part part = {0}; part.direction < r->directions; part.direction++)
			for (int64_t item = 0; item < r->batch; item++)
				copy_floats(state_at(&plan, state ? MEMORY : HIDDEN, part, item),
					    (const float *)r->initial.data + offset_of(&r->initial, state, part, item),
					    r->initial.steps[3], r->hidden);
	bool done = run_steps(engine, &plan);
	explicit_bzero(plan.state, bytes);
	free(plan.state);
	return done;
}
