/* The Attention main op, in which each token sees a span of the keys.
 *
 * A query takes its keys a chunk at a time, with a running softmax, so scratch does not grow with the context.
 * Keys and values are read where they are, once for a bundle of neighbouring queries whose chunks nearly agree.
 *
 * A query's result depends, to the last bit, on nothing but itself and what its span holds. Its chunks count
 * from its own first key, bundles of all sizes add in the same order, and no value outside its span is
 * multiplied in, not even by zero. */
#include "dot_tiles.h"
#include "functions.h"
#include "kernels.h"

enum { CHUNK = 128, BUNDLE = TILE_ITEMS, SPREAD = 8, SCORES = SPREAD + CHUNK + PANEL, COLUMNS = 4 };
enum { MAX_QUERIES = 96, TASKS_EACH = 8, KEYS_AHEAD = 16 };

struct heads {
	const void *data;
	int64_t heads, size, head_step, token_step;
};

/* `spans` gives each token's first key, and `end_step` further on the key after its last. There are `length`
 * keys. With `halves`, keys and values are in half precision. */
struct attention {
	struct heads queries, keys, values;
	const int64_t *spans;
	int64_t token_step, end_step, length, halves;
	float scale;
};

struct span {
	int64_t first, end;
};

/* A group is a head of keys and values, and has `members` heads of queries. Queries are numbered by group, token
 * and member, and a task has up to `each` of them. */
struct plan {
	const struct attention *attention;
	const struct epilogue *epilogue;
	int64_t tokens, members, each, size, width; /* the last two are the heads' sizes, in whole vectors */
};

struct query {
	int64_t group, row;
	struct span left, chunk; /* the keys that it has yet to take, and those that it takes now */
	float *scaled, *result, peak, total;
	bool sees_keys;
};

/* Neighbouring queries of one group. Their chunks together are `whole`, and all have the keys in `shared`. */
struct bundle {
	struct query *queries;
	int64_t count;
	struct span whole, shared;
	bool fetches; /* whether its keys are unlikely to be in the cache */
	float (*scores)[SCORES]; /* for each query, from the first key of `whole` */
};

INLINE const char *vector_at(const struct heads *heads, int64_t head, int64_t token, const bool halves)
{
	return (const char *)heads->data + (head * heads->head_step + token * heads->token_step) * (halves ? 2 : 4);
}

/* Loads from element `at` of a vector of `size`. The lanes past its end are zero. */
INLINE vec load_part(const char *vector, int64_t at, int64_t size, const bool halves)
{
	return halves ? load_some_halves((const half *)vector + at, size - at)
		      : gather((const float *)vector + at, 1, size - at);
}

INLINE void fetch(const struct heads *heads, int64_t head, int64_t token, const bool halves)
{
	int64_t item = halves ? 2 : 4;
	uintptr_t vector = (uintptr_t)heads->data + (head * heads->head_step + token * heads->token_step) * item;
	for (int64_t line = 0; line < heads->size * item; line += LINE)
		__builtin_prefetch((const void *)(vector + line));
}

INLINE void score_keys(const struct plan *plan, const struct bundle *bundle, const int count, const bool halves)
{
	const struct attention *a = plan->attention;
	const int64_t group = bundle->queries->group, first = bundle->whole.first, end = bundle->whole.end;
	struct tile tile = {.states = bundle->queries->scaled, .depth = a->keys.size,
			    .state_step = plan->size, .sum_step = SCORES};
	for (int64_t key = first; key < end; key += TILE_UNITS) {
		for (int i = 0; bundle->fetches && i < TILE_UNITS; i++) {
			fetch(&a->keys, group, key + i + KEYS_AHEAD, halves);
			fetch(&a->values, group, key + i, halves);
		}
		UNROLLED for (int i = 0; i < TILE_UNITS; i++)
			tile.weights[i] = vector_at(&a->keys, group, min_of(key + i, end - 1), halves);
		tile.sums = bundle->scores[0] + (key - first);
		dot_tile(&tile, count, halves, false);
	}
}

/* Turns a query's scores for its chunk into the softmax's numerators. What earlier chunks have added up is scaled
 * to match. */
static void soften(const struct plan *plan, struct query *query, float *scores)
{
	int64_t keys = query->chunk.end - query->chunk.first;
	store(scores + keys, splat(-INFINITY));
	vec peaks = splat(query->peak), totals = {0};
	for (int64_t i = 0; i < keys; i += LANES)
		peaks = raw_max(load(scores + i), peaks);
	float peak = peaks[0];
	UNROLLED for (int lane = 1; lane < LANES; lane++)
		peak = peaks[lane] > peak ? peaks[lane] : peak;
	for (int64_t i = 0; i < keys; i += LANES) {
		/* Denormal numerators would slow the product with the values. */
		vec below = load(scores + i) - peak, powers = vexp(blend(below < -80, splat(-INFINITY), below));
		store(scores + i, powers);
		totals += powers;
	}
	if (peak != query->peak && query->total) {
		vec kept = vexp(splat(query->peak - peak));
		for (int64_t i = 0; i < plan->width; i += LANES)
			store(query->result + i, load(query->result + i) * kept);
		query->total *= kept[0];
	}
	query->peak = peak;
	query->total += sum_lanes(totals);
}

/* Some values, `step` bytes apart, and the numerators and results of the queries that take them. */
struct mixing {
	const char *values;
	int64_t keys, step, size, width;
	const float *powers;
	float *results;
};

/* Adds `vectors` vectors of each value, from element `at`, to the results of `count` queries. */
INLINE void add_columns(struct mixing m, int64_t at, const int vectors, const int count, const bool halves)
{
	vec sums[BUNDLE][2 * COLUMNS];
	int64_t size = vectors > 1 ? at + vectors * LANES : m.size;
	UNROLLED for (int i = 0; i < count; i++)
		UNROLLED for (int j = 0; j < vectors; j++)
			sums[i][j] = load(m.results + i * m.width + at + j * LANES);
	for (int64_t key = 0; key < m.keys; key++, m.values += m.step)
		UNROLLED for (int j = 0; j < vectors; j++) {
			vec value = load_part(m.values, at + j * LANES, size, halves);
			UNROLLED for (int i = 0; i < count; i++)
				sums[i][j] += m.powers[i * SCORES + key] * value;
		}
	UNROLLED for (int i = 0; i < count; i++)
		UNROLLED for (int j = 0; j < vectors; j++)
			store(m.results + i * m.width + at + j * LANES, sums[i][j]);
}

/* A compiler may not fuse the products of a lone sum, so all bundles share this one copy. */
static __attribute__((noinline)) void add_last_columns(struct mixing m, int64_t first, int64_t count, bool halves)
{
	for (int64_t i = 0; i < count; i++, m.powers += SCORES, m.results += m.width)
		for (int64_t at = first; at < m.size; at += LANES)
			add_columns(m, at, 1, 1, halves);
}

/* Adds the values of `keys` to the results of `count` of the bundle's queries, from number `first`. */
INLINE void add_values(const struct plan *plan, const struct bundle *bundle, int64_t first, struct span keys,
		       const int count, const bool halves)
{
	const struct heads *values = &plan->attention->values;
	struct mixing m = {vector_at(values, bundle->queries->group, keys.first, halves),
			   keys.end - keys.first,
			   values->token_step * (halves ? 2 : 4),
			   values->size,
			   plan->width,
			   bundle->scores[first] + (keys.first - bundle->whole.first),
			   bundle->queries[first].result};
	int64_t at = 0;
	for (; count == 1 && at + 2 * COLUMNS * LANES <= m.size; at += 2 * COLUMNS * LANES)
		add_columns(m, at, 2 * COLUMNS, 1, halves);
	for (; at + COLUMNS * LANES <= m.size; at += COLUMNS * LANES)
		add_columns(m, at, COLUMNS, count, halves);
	for (; at + 2 * LANES <= m.size; at += 2 * LANES)
		add_columns(m, at, 2, count, halves);
	if (at < m.size)
		add_last_columns(m, at, count, halves);
}

/* Those two, compiled for each size of bundle and each type of cache. */
#define KERNELS(count, halves)                                                                                 \
	static void score_keys_##count##halves(const struct plan *plan, const struct bundle *bundle)           \
	{                                                                                                      \
		score_keys(plan, bundle, count, halves);                                                       \
	}                                                                                                      \
	static void add_values_##count##halves(const struct plan *plan, const struct bundle *bundle,           \
					       int64_t first, struct span keys)                                \
	{                                                                                                      \
		add_values(plan, bundle, first, keys, count, halves);                                          \
	}
KERNELS(1, 0) KERNELS(2, 0) KERNELS(3, 0) KERNELS(1, 1) KERNELS(2, 1) KERNELS(3, 1)
#define BY_KIND(name) {{name##_10, name##_20, name##_30}, {name##_11, name##_21, name##_31}}
static __typeof__(score_keys_10) *const SCORE_KEYS[2][BUNDLE] = BY_KIND(score_keys);
static __typeof__(add_values_10) *const ADD_VALUES[2][BUNDLE] = BY_KIND(add_values);

static void attend(const struct plan *plan, const struct bundle *bundle)
{
	const bool halves = plan->attention->halves;
	const struct span shared = bundle->shared;
	SCORE_KEYS[halves][bundle->count - 1](plan, bundle);
	for (int64_t i = 0; i < bundle->count; i++) {
		struct span own = bundle->queries[i].chunk;
		soften(plan, &bundle->queries[i], bundle->scores[i] + (own.first - bundle->whole.first));
		if (own.first < shared.first)
			ADD_VALUES[halves][0](plan, bundle, i, (struct span){own.first, shared.first});
	}
	ADD_VALUES[halves][bundle->count - 1](plan, bundle, 0, shared);
	for (int64_t i = 0; i < bundle->count; i++)
		if (shared.end < bundle->queries[i].chunk.end)
			ADD_VALUES[halves][0](plan, bundle, i, (struct span){shared.end, bundle->queries[i].chunk.end});
}

INLINE bool is_empty(struct span span) { return span.first >= span.end; }

INLINE struct span overlap(struct span a, struct span b)
{
	return (struct span){max_of(a.first, b.first), min_of(a.end, b.end)};
}

/* Returns the bundle that starts with the first of these queries. */
static struct bundle bundle_from(struct query *queries, int64_t most)
{
	struct bundle bundle = {.queries = queries, .count = 1, .whole = queries->chunk, .shared = queries->chunk};
	for (; bundle.count < min_of(most, BUNDLE); bundle.count++) {
		const struct query *next = &queries[bundle.count];
		int64_t lag = next->chunk.first - bundle.whole.first;
		if (next->group != queries->group || lag < 0 || lag > SPREAD ||
		    is_empty(overlap(bundle.shared, next->chunk)))
			break;
		bundle.shared = overlap(bundle.shared, next->chunk);
		bundle.whole.end = max_of(bundle.whole.end, next->chunk.end);
	}
	return bundle;
}

/* Gives each query its next chunk, which then stays in the cache for its neighbours. Returns whether any had one. */
static bool attend_to_next_chunks(const struct plan *plan, struct query *queries, int64_t count)
{
	float scores[BUNDLE][SCORES];
	for (struct query *query = queries; query < queries + count; query++) {
		query->chunk = (struct span){query->left.first, min_of(query->left.first + CHUNK, query->left.end)};
		query->left.first = query->chunk.end;
	}
	const struct query *last = NULL;
	for (int64_t done = 0; done < count;) {
		struct bundle bundle = bundle_from(queries + done, count - done);
		done += bundle.count;
		if (is_empty(bundle.whole))
			continue;
		bundle.fetches =
			!last || last->group != bundle.queries->group || is_empty(overlap(last->chunk, bundle.whole));
		bundle.scores = scores;
		attend(plan, &bundle);
		last = bundle.queries;
	}
	return last;
}

/* Reads a span once, since a hostile shader can have another worker change it. */
static struct span span_of(const struct attention *a, int64_t token)
{
	const volatile int64_t *given = a->spans + token * a->token_step;
	int64_t first = min_of(max_of(given[0], 0), a->length);
	return (struct span){first, min_of(max_of(given[a->end_step], first), a->length)};
}

/* Starts query `number`, with the given places for its scaled copy and its result. */
static struct query start_query(const struct plan *plan, int64_t number, float *scaled, float *result)
{
	const struct attention *a = plan->attention;
	int64_t token = number / plan->members % plan->tokens, group = number / plan->members / plan->tokens;
	int64_t head = group * plan->members + number % plan->members;
	const char *given = vector_at(&a->queries, head, token, false);
	for (int64_t at = 0; at < plan->size; at += LANES)
		store(scaled + at, a->scale * load_part(given, at, a->queries.size, false));
	memset(result, 0, plan->width * sizeof *result);
	struct span span = span_of(a, token);
	return (struct query){.group = group, .row = token * a->queries.heads + head, .left = span, .scaled = scaled,
			      .result = result, .peak = -__FLT_MAX__, .sees_keys = !is_empty(span)};
}

static void attention_task(const void *argument, int64_t task, struct worker *worker)
{
	const struct plan *plan = argument;
	int64_t first = task * plan->each, count = min_of(plan->each, plan->epilogue->rows - first);
	float *scaled = worker->scratch, *results = scaled + count * plan->size;
	struct query queries[MAX_QUERIES];
	for (int64_t i = 0; i < count; i++)
		queries[i] = start_query(plan, first + i, scaled + i * plan->size, results + i * plan->width);
	while (attend_to_next_chunks(plan, queries, count))
		continue;
	for (const struct query *query = queries; query < queries + count; query++)
		for (int64_t at = 0; query->sees_keys && at < plan->width; at += LANES)
			store(query->result + at, load(query->result + at) / query->total);
	for (int64_t i = 0, rows; i < count; i += rows) {
		for (rows = 1; i + rows < count && queries[i + rows].row == queries[i].row + rows;)
			rows++;
		struct block block = {queries[i].result, plan->width, queries[i].row, rows, 0, plan->epilogue->columns};
		run_epilogue(plan->epilogue, worker, block);
	}
}

bool run_attention(struct engine *engine, const struct job *job)
{
	const struct attention *a = job->main_op;
	const int64_t queries = job->epilogue.rows;
	struct plan plan = {a, &job->epilogue, queries / a->queries.heads, a->queries.heads / a->keys.heads,
			    .size = round_up(a->keys.size, LANES), .width = round_up(a->values.size, LANES)};
	double keys = 0;
	for (int64_t token = 0; token < plan.tokens; token++) {
		struct span span = span_of(a, token);
		keys += span.end - span.first;
	}
	int64_t workers = workers_for(engine, keys * a->queries.heads * (plan.size + plan.width) * 2 / LANES);
	/* A token's group is split between tasks only if there are too few to keep the workers equally busy. */
	bool few = queries / plan.members < TASKS_EACH / 2 * workers;
	plan.each = min_of(MAX_QUERIES, few ? ceil_div(queries, workers)
					    : round_up(ceil_div(queries, workers * TASKS_EACH), plan.members));
	return run_tasks(engine, workers, attention_task, &plan, ceil_div(queries, plan.each),
			 plan.each * (plan.size + plan.width));
}
