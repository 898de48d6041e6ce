/* The Attention main op, in which each token sees a span of the keys.
 *
 * Keys are taken a chunk at a time, with a running softmax, so scratch does not grow with the context and no
 * key outside the spans is read. A task has some tokens, and heads that share their keys. Neighbouring tokens
 * whose spans overlap go together, as two matrix products for each chunk. A token on its own would not repay
 * the packing for that, and reads the keys and values where they are. */
#include "functions.h"
#include "halves.h"
#include "kernels.h"

enum { CHUNK = 128, TILE = 96, FEW_TOKENS = 2, COLUMNS = 8, KEYS_AHEAD = 16, LINE = 64 };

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

/* A task has up to `tokens` tokens, and `heads` heads. */
struct plan {
	const struct attention *attention;
	const struct epilogue *epilogue;
	int64_t all_tokens, tokens, heads, size, width; /* the last two are the heads' sizes, in whole panels */
};

/* A task's scratch. The first four have a row for each of its queries, by token and then by head. */
struct tile {
	float *queries, *results, *scores, *mixed, *peaks, *totals, *rows, *panels;
};

static int64_t lay_out(const struct plan *plan, float *scratch, struct tile *tile)
{
	int64_t count = round_up(plan->tokens * plan->heads, PANEL), widest = max_of(plan->size, plan->width), used = 0;
	float **parts[] = {&tile->queries, &tile->results, &tile->scores, &tile->mixed,
			   &tile->peaks,   &tile->totals,  &tile->rows,	  &tile->panels};
	int64_t sizes[] = {count * plan->size, count * plan->width, count * CHUNK, count * plan->width, count, count,
			   PANEL * widest,     CHUNK * widest};
	for (size_t i = 0; i < sizeof sizes / sizeof *sizes; used += sizes[i++])
		*parts[i] = scratch ? scratch + used : NULL;
	return used;
}

INLINE const char *vector_at(const struct heads *heads, int64_t head, int64_t token, const bool halves)
{
	return (const char *)heads->data + (head * heads->head_step + token * heads->token_step) * (halves ? 2 : 4);
}

/* Loads from element `at` of a key or a value of `size`. The lanes past its end are zero. */
INLINE vec load_part(const char *vector, int64_t at, int64_t size, const bool halves)
{
	return halves ? load_some_halves((const half *)vector + at, size - at)
		      : gather((const float *)vector + at, 1, size - at);
}

INLINE void fetch_ahead(const char *vector, const struct heads *heads, const bool halves)
{
	uintptr_t later = (uintptr_t)vector + KEYS_AHEAD * heads->token_step * (halves ? 2 : 4);
	for (int64_t line = 0; line < heads->size * (halves ? 2 : 4); line += LINE)
		__builtin_prefetch((const void *)(later + line));
}

/* Turns one query's scores for a chunk into the softmax's numerators, with zeros outside `seen`, which counts
 * from the chunk's start. What earlier chunks have added up is scaled to match. */
static void soften(const struct plan *plan, const struct tile *tile, int64_t query, struct span seen, int64_t keys)
{
	float *scores = tile->scores + query * CHUNK;
	int64_t first = min_of(max_of(seen.first, 0), keys), end = max_of(first, min_of(seen.end, keys));
	int64_t from = first / LANES * LANES, to = first < end ? round_up(end, LANES) : from;
	memset(scores, 0, from * sizeof *scores);
	memset(scores + to, 0, (CHUNK - to) * sizeof *scores);
	if (first == end)
		return;
	for (int64_t i = from; i < first; i++)
		scores[i] = -INFINITY;
	for (int64_t i = end; i < to; i++)
		scores[i] = -INFINITY;
	vec peaks = splat(tile->peaks[query]), totals = {0};
	for (int64_t i = from; i < to; i += LANES)
		peaks = raw_max(load(scores + i), peaks);
	float peak = peaks[0];
	for (int lane = 1; lane < LANES; lane++)
		peak = peaks[lane] > peak ? peaks[lane] : peak;
	for (int64_t i = from; i < to; i += LANES) {
		/* Denormal numerators would slow the product with the values. */
		vec below = load(scores + i) - peak, powers = vexp(blend(below < -80, splat(-INFINITY), below));
		store(scores + i, powers);
		totals += powers;
	}
	if (peak != tile->peaks[query]) {
		vec kept = vexp(splat(tile->peaks[query] - peak));
		float *result = tile->results + query * plan->width;
		for (int64_t i = 0; i < plan->width; i += LANES)
			store(result + i, load(result + i) * kept);
		tile->totals[query] *= kept[0];
		tile->peaks[query] = peak;
	}
	tile->totals[query] += sum_lanes(totals);
}

/* Adds `count` vectors, from element `at`, of each of the chunk's values to the result, by their numerators. */
INLINE void add_values(const struct heads *values, const char *value, int64_t keys, const float *powers,
		       float *result, int64_t at, const int count, const bool halves)
{
	vec sums[COLUMNS] = {0};
	int64_t size = count > 1 ? at + count * LANES : values->size;
	for (int64_t key = 0; key < keys; key++, value += values->token_step * (halves ? 2 : 4)) {
		if (!at)
			fetch_ahead(value, values, halves);
		UNROLLED for (int i = 0; i < count; i++)
			sums[i] += powers[key] * load_part(value, at + i * LANES, size, halves);
	}
	UNROLLED for (int i = 0; i < count; i++)
		store(result + at + i * LANES, load(result + at + i * LANES) + sums[i]);
}

/* Stores a query's scores for `count` keys. */
INLINE void score_keys(const struct heads *keys, int64_t group, int64_t first, const float *query, float *scores,
		       const int count, const bool halves)
{
	const char *key = vector_at(keys, group, first, halves);
	vec sums[COLUMNS] = {0};
	int64_t step = keys->token_step * (halves ? 2 : 4), at = 0;
	UNROLLED for (int i = 0; i < count; i++)
		fetch_ahead(key + i * step, keys, halves);
	for (; at + LANES <= keys->size; at += LANES)
		UNROLLED for (int i = 0; i < count; i++)
			sums[i] += load(query + at) * load_part(key + i * step, at, at + LANES, halves);
	UNROLLED for (int i = 0; i < count; i++) {
		if (at < keys->size)
			sums[i] += load(query + at) * load_part(key + i * step, at, keys->size, halves);
		scores[i] = sum_lanes(sums[i]);
	}
}

INLINE void attend_alone(const struct plan *plan, const struct tile *tile, int64_t query, int64_t group,
			 struct span span, const bool halves)
{
	const struct attention *a = plan->attention;
	float *scores = tile->scores + query * CHUNK, *result = tile->results + query * plan->width;
	const float *scaled = tile->queries + query * plan->size;
	for (int64_t start = span.first; start < span.end; start += CHUNK) {
		int64_t keys = min_of(CHUNK, span.end - start), done = 0;
		const char *value = vector_at(&a->values, group, start, halves);
		for (; done + COLUMNS <= keys; done += COLUMNS)
			score_keys(&a->keys, group, start + done, scaled, scores + done, COLUMNS, halves);
		for (; done < keys; done++)
			score_keys(&a->keys, group, start + done, scaled, scores + done, 1, halves);
		soften(plan, tile, query, (struct span){0, keys}, keys);
		for (done = 0; done + COLUMNS * LANES <= a->values.size; done += COLUMNS * LANES)
			add_values(&a->values, value, keys, scores, result, done, COLUMNS, halves);
		for (; done + COLUMNS / 2 * LANES <= a->values.size; done += COLUMNS / 2 * LANES)
			add_values(&a->values, value, keys, scores, result, done, COLUMNS / 2, halves);
		for (; done < a->values.size; done += LANES)
			add_values(&a->values, value, keys, scores, result, done, 1, halves);
	}
}

/* Copies a key or a value to `to` in pieces of PANEL floats, `step` apart, padded with zeros. */
static void widen(float *to, int64_t step, const struct heads *heads, int64_t group, int64_t token, bool halves)
{
	const char *vector = vector_at(heads, group, token, halves);
	int64_t size = heads->size;
	for (int64_t at = 0; at < round_up(size, PANEL); at += LANES)
		store(to + at / PANEL * step + at % PANEL, at < size ? load_part(vector, at, size, halves) : splat(0));
}

/* Attends with `count` tokens from `token` of the tile, whose spans together are `whole`. */
static void attend_together(const struct plan *plan, const struct tile *tile, int64_t token, int64_t count,
			    int64_t group, const struct span *spans, struct span whole)
{
	const struct attention *a = plan->attention;
	int64_t size = a->keys.size, first = token * plan->heads, rows = count * plan->heads;
	for (int64_t start = whole.first; start < whole.end; start += CHUNK) {
		int64_t keys = min_of(CHUNK, whole.end - start);
		for (int64_t done = 0; done < keys; done += PANEL) {
			int64_t columns = min_of(PANEL, keys - done);
			for (int64_t i = 0; i < columns; i++)
				widen(tile->rows + i * plan->size, PANEL, &a->keys, group, start + done + i, a->halves);
			pack_panel(tile->panels + done * size, tile->rows, size, 1, columns, plan->size);
		}
		multiply((struct factors){.a = tile->queries + first * plan->size, .a_step = plan->size,
					  .b = tile->panels, .panel_step = size * PANEL,
					  .rows = rows, .depth = size, .columns = keys},
			 tile->scores + first * CHUNK, CHUNK);
		for (int64_t query = first; query < first + rows; query++) {
			struct span own = spans[query / plan->heads];
			soften(plan, tile, query, (struct span){own.first - start, own.end - start}, keys);
		}
		for (int64_t key = 0; key < keys; key++)
			widen(tile->panels + key * PANEL, keys * PANEL, &a->values, group, start + key, a->halves);
		multiply((struct factors){.a = tile->scores + first * CHUNK, .a_step = CHUNK,
					  .b = tile->panels, .panel_step = keys * PANEL,
					  .rows = rows, .depth = keys, .columns = plan->width},
			 tile->mixed, plan->width);
		float *results = tile->results + first * plan->width;
		for (int64_t i = 0; i < rows * plan->width; i += LANES)
			store(results + i, load(results + i) + load(tile->mixed + i));
	}
}

/* Reads a span once, since a hostile shader can have another worker change it. */
static struct span span_of(const struct attention *a, int64_t token)
{
	const volatile int64_t *given = a->spans + token * a->token_step;
	int64_t first = min_of(max_of(given[0], 0), a->length);
	return (struct span){first, min_of(max_of(given[a->end_step], first), a->length)};
}

static void attend(const struct plan *plan, const struct tile *tile, int64_t tokens, int64_t group,
		   const struct span *spans)
{
	for (int64_t token = 0, count; token < tokens; token += count) {
		struct span whole = spans[token];
		for (count = 1; token + count < tokens; count++) {
			struct span next = spans[token + count];
			if (max_of(next.first, whole.first) >= min_of(next.end, whole.end))
				break;
			whole = (struct span){min_of(next.first, whole.first), max_of(next.end, whole.end)};
		}
		if (count > FEW_TOKENS) {
			attend_together(plan, tile, token, count, group, spans, whole);
			continue;
		}
		for (int64_t query = token * plan->heads; query < (token + count) * plan->heads; query++)
			if (plan->attention->halves)
				attend_alone(plan, tile, query, group, spans[query / plan->heads], true);
			else
				attend_alone(plan, tile, query, group, spans[query / plan->heads], false);
	}
}

static void attention_task(const void *argument, int64_t task, struct worker *worker)
{
	const struct plan *plan = argument;
	const struct attention *a = plan->attention;
	int64_t tiles = ceil_div(plan->all_tokens, plan->tokens), head = task / tiles * plan->heads;
	int64_t first = task % tiles * plan->tokens, tokens = min_of(plan->tokens, plan->all_tokens - first);
	struct tile tile;
	struct span spans[TILE];
	lay_out(plan, worker->scratch, &tile);
	memset(tile.results, 0, tokens * plan->heads * plan->width * sizeof(float));
	for (int64_t token = 0, query = 0; token < tokens; token++) {
		spans[token] = span_of(a, first + token);
		for (int64_t i = 0; i < plan->heads; i++, query++) {
			const char *given = vector_at(&a->queries, head + i, first + token, false);
			for (int64_t at = 0; at < a->queries.size; at += LANES)
				store(tile.queries + query * plan->size + at,
				      a->scale * load_part(given, at, a->queries.size, false));
			tile.peaks[query] = -__FLT_MAX__, tile.totals[query] = 0;
		}
	}
	attend(plan, &tile, tokens, head / (a->queries.heads / a->keys.heads), spans);
	for (int64_t token = 0; token < tokens; token++) {
		float *results = tile.results + token * plan->heads * plan->width;
		for (int64_t i = 0; i < plan->heads && spans[token].first < spans[token].end; i++)
			for (int64_t at = i * plan->width; at < (i + 1) * plan->width; at += LANES)
				store(results + at, load(results + at) / tile.totals[token * plan->heads + i]);
		int64_t row = (first + token) * a->queries.heads + head;
		run_epilogue(plan->epilogue, worker,
			     (struct block){results, plan->width, row, plan->heads, 0, a->values.size});
	}
}

bool run_attention(struct engine *engine, const struct job *job)
{
	const struct attention *a = job->main_op;
	struct plan plan = {a, &job->epilogue, .all_tokens = job->epilogue.rows / a->queries.heads,
			    .size = round_up(a->keys.size, PANEL), .width = round_up(a->values.size, PANEL)};
	/* A few tokens give too few tasks unless each head is one. */
	plan.heads = plan.all_tokens <= FEW_TOKENS ? 1 : a->queries.heads / a->keys.heads;
	plan.tokens = ceil_div(plan.all_tokens, ceil_div(plan.all_tokens, ceil_div(TILE, plan.heads)));
	struct span last = span_of(a, plan.all_tokens - 1);
	double cycles = (double)job->epilogue.rows * (last.end - last.first) * (plan.size + plan.width) * 2 / LANES;
	struct tile tile;
	int64_t tasks = ceil_div(plan.all_tokens, plan.tokens) * (a->queries.heads / plan.heads);
	return run_tasks(engine, workers_for(engine, cycles), attention_task, &plan, tasks, lay_out(&plan, NULL, &tile));
}
