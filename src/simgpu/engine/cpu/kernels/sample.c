/* The Sample main op, which chooses a token for each row of logits. `gpuspec.shaders.Sample` defines it.
 *
 * Nothing is sorted. Top-k and top-p each keep the tokens that reach some threshold, and that is found a bit
 * at a time, by 32 sweeps that take as long whatever the logits are. */
#include "functions.h"
#include "kernels.h"

enum { TEMPERATURE, TOP_K, TOP_P, MIN_P, SETTINGS, SUMMED_AT_ONCE = 1024, CHAINS = 4, PIECE = 64 };

/* Each pair of steps is between rows, and within one. */
struct sample {
	const float *logits, *settings;
	const int64_t *draws;
	int64_t *tokens;
	int64_t logit_steps[2], setting_steps[2], draw_steps[2], token_step, rows, words;
};

/* Steele, Lea and Flood's SplitMix64. */
static uint64_t split_mix(uint64_t state, uint64_t steps)
{
	uint64_t bits = state + steps * 0x9e3779b97f4a7c15;
	bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
	bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
	return bits ^ bits >> 31;
}

/* Returns the float whose place in the order of all floats is `rank`. Both ends of that order are NaNs. */
static float ranked(uint32_t rank)
{
	union {
		uint32_t bits;
		float value;
	} number = {rank >> 31 ? rank << 1 >> 1 : ~rank};
	return number.value;
}

/* Returns how many of the values are not below the threshold, or with `weighs` their sum. */
INLINE double reaching(const float *values, int64_t count, float threshold, const bool weighs)
{
	double total = 0;
	for (int64_t start = 0; start < count; start += SUMMED_AT_ONCE) {
		vec sums[CHAINS] = {0};
		for (int64_t i = start; i < min_of(start + SUMMED_AT_ONCE, count); i += CHAINS * LANES)
			UNROLLED for (int j = 0; j < CHAINS; j++) {
				vec value = load(values + i + j * LANES);
				sums[j] += (vec)((value >= threshold) & (ivec)(weighs ? value : splat(1)));
			}
		total += sum_lanes((sums[0] + sums[1]) + (sums[2] + sums[3]));
	}
	return total;
}

/* Returns the highest threshold for which `reaching` gives at least `wanted`, or a NaN if there is none. */
INLINE float threshold_for(const float *values, int64_t count, double wanted, const bool weighs)
{
	uint32_t rank = 0;
	for (uint32_t bit = 1u << 31; bit; bit >>= 1)
		rank |= reaching(values, count, ranked(rank | bit), weighs) >= wanted ? bit : 0;
	return ranked(rank);
}

static void drop_below(float *odds, const float *values, int64_t count, float threshold)
{
	for (int64_t i = 0; i < count; i += LANES)
		store(odds + i, blend(load(values + i) < threshold, splat(0), load(odds + i)));
}

/* Returns the sum of one piece of the odds. */
INLINE double sum_of_piece(const float *odds)
{
	double sums[CHAINS] = {0};
	for (int i = 0; i < PIECE; i += CHAINS)
		UNROLLED for (int j = 0; j < CHAINS; j++)
			sums[j] += odds[i + j];
	return (sums[0] + sums[1]) + (sums[2] + sums[3]);
}

/* Returns the token at which the running sum of the odds passes this fraction of their total. It finds the piece
 * first. The piece's own sums may round otherwise, but cannot lead to a token that has no odds. */
static int64_t token_at(const float *odds, int64_t count, double fraction)
{
	double total = 0, passed = 0, before = 0;
	for (int64_t i = 0; i < count; i += PIECE)
		total += sum_of_piece(odds + i);
	int64_t first = 0;
	for (int64_t i = 0; i < count; passed += sum_of_piece(odds + i), i += PIECE)
		if (passed <= fraction * total)
			first = i, before = passed;
	int64_t chosen = first;
	for (int64_t i = first; i < first + PIECE; before += odds[i++])
		chosen = odds[i] > 0 && before <= fraction * total ? i : chosen;
	return chosen;
}

/* `logits` are padded with minus infinity to `count`, a whole number of pieces, and `odds` is as long. */
static int64_t choose(const float *logits, float *odds, int64_t count, const float *settings, double draw)
{
	vec peaks = splat(-INFINITY);
	for (int64_t i = 0; i < count; i += LANES)
		peaks = raw_max(load(logits + i), peaks);
	float peak = -INFINITY;
	for (int lane = 0; lane < LANES; lane++)
		peak = fmaxf(peak, peaks[lane]);
	int64_t chosen = 0;
	if (!(settings[TEMPERATURE] > 0 && isfinite(peak))) {
		while (logits[chosen] != peak)
			chosen++;
		return chosen;
	}
	for (int64_t i = 0; i < count; i += LANES) {
		vec powers = vexp((load(logits + i) - peak) / settings[TEMPERATURE]);
		store(odds + i, blend(powers == powers, powers, splat(0)));
	}
	if (settings[TOP_K] >= 1 && settings[TOP_K] < count)
		drop_below(odds, logits, count, threshold_for(logits, count, floorf(settings[TOP_K]), false));
	if (settings[TOP_P] > 0 && settings[TOP_P] < 1) {
		double wanted = settings[TOP_P] * reaching(odds, count, 0, true);
		drop_below(odds, odds, count, threshold_for(odds, count, wanted, true));
	}
	drop_below(odds, odds, count, settings[MIN_P] > 1 ? 1 : settings[MIN_P]);
	return token_at(odds, count, draw);
}

static void sample_task(const void *argument, int64_t row, struct worker *worker)
{
	const struct sample *s = argument;
	int64_t count = round_up(s->words, PIECE);
	float *logits = worker->scratch, settings[SETTINGS];
	copy_floats(logits, s->logits + row * s->logit_steps[0], s->logit_steps[1], s->words);
	for (int64_t i = s->words; i < count; i++)
		logits[i] = -INFINITY;
	for (int64_t i = 0; i < count; i += LANES)
		store(logits + i, raw_max(load(logits + i), splat(-INFINITY))); /* which replaces a NaN */
	for (int i = 0; i < SETTINGS; i++)
		settings[i] = s->settings[row * s->setting_steps[0] + i * s->setting_steps[1]];
	const int64_t *seed = s->draws + row * s->draw_steps[0];
	double draw = (split_mix(split_mix(*seed, 1), seed[s->draw_steps[1]]) >> 11) * 0x1p-53;
	s->tokens[row * s->token_step] = min_of(choose(logits, logits + count, count, settings, draw), s->words - 1);
}

bool run_sample(struct engine *engine, const struct job *job)
{
	const struct sample *s = job->main_op;
	return run_tasks(engine, workers_for(engine, (double)s->rows * s->words), sample_task, s, s->rows,
			 2 * round_up(s->words, PIECE));
}
