/* The micro-kernel of recurrence.c and attention.c: the dot products of TILE_UNITS rows of weights, or keys, with
 * up to TILE_ITEMS states, or queries.
 *
 * The weights are not packed, and may be in half precision. A copy is compiled for each number of states. All
 * add in the same order, so a result does not depend on the tile that it falls in. */
#pragma once
#include <stdbool.h>

#include "halves.h"

enum { TILE_UNITS = 4, TILE_ITEMS = 3, LINE = 64 };

typedef float four __attribute__((vector_size(16)));

INLINE four folded(vec value)
{
	union {
		vec whole;
		four parts[LANES / 4];
	} lanes = {value};
	UNROLLED for (int part = 1; part < LANES / 4; part++)
		lanes.parts[0] += lanes.parts[part];
	return lanes.parts[0];
}

/* Returns the sum of the lanes of each of four vectors. */
INLINE four sum_each(const vec *sums)
{
	four a = folded(sums[0]), b = folded(sums[1]), c = folded(sums[2]), d = folded(sums[3]);
	four ab = (four){a[0], b[0], a[1], b[1]} + (four){a[2], b[2], a[3], b[3]};
	four cd = (four){c[0], d[0], c[1], d[1]} + (four){c[2], d[2], c[3], d[3]};
	return (four){ab[0], ab[1], cd[0], cd[1]} + (four){ab[2], ab[3], cd[2], cd[3]};
}

struct tile {
	const char *weights[TILE_UNITS];
	const float *states;
	float *sums;
	int64_t depth, state_step, sum_step;
	uintptr_t prefetch; /* the part of later weights that this tile fetches into the cache */
};

static __attribute__((noinline, cold)) vec load_short_row(const void *row, int64_t count, bool halves)
{
	return halves ? load_some_halves(row, count) : gather(row, 1, count);
}

/* Loads from element `at` of a row of `count`. The lanes past the end of a short row are zero. */
INLINE vec load_row(const void *row, int64_t at, int64_t count, const bool halves)
{
	if (count < LANES)
		return load_short_row(row, count, halves);
	return halves ? load_halves((const half *)row + at) : load((const float *)row + at);
}

INLINE void dot_tile(const struct tile *t, const int items, const bool halves, const bool fetches)
{
	vec sums[TILE_ITEMS][TILE_UNITS] = {0}, states[TILE_ITEMS];
	const int64_t depth = t->depth, whole = depth & -LANES, size = halves ? sizeof(half) : sizeof(float);
	/* The tiles of a batch share the fetching of the next weights, and a lone tile does it all. */
	const int64_t fetched = fetches * (items == 1 ? TILE_UNITS : 1) * LANES * size;
	if (whole < depth) { /* The last vector overlaps the one before, so the shared lanes are masked. */
		static const int32_t masks[2 * LANES] = {[LANES... 2 * LANES - 1] = -1};
		int64_t at = max_of(depth - LANES, 0);
		ivec kept;
		memcpy(&kept, masks + (whole ? depth - whole : LANES), sizeof kept);
		UNROLLED for (int i = 0; i < items; i++)
			states[i] = (vec)((ivec)load_row(t->states + i * t->state_step, at, depth, false) & kept);
		UNROLLED for (int j = 0; j < TILE_UNITS; j++) {
			vec weights = (vec)((ivec)load_row(t->weights[j], at, depth, halves) & kept);
			UNROLLED for (int i = 0; i < items; i++)
				sums[i][j] = states[i] * weights;
		}
	}
	for (int64_t k = 0; k < whole; k += LANES) {
		UNROLLED for (int line = 0; line < fetched; line += LINE)
			__builtin_prefetch((const void *)(t->prefetch + k * (fetched / LANES) + line));
		UNROLLED for (int i = 0; i < items; i++)
			states[i] = load(t->states + i * t->state_step + k);
		UNROLLED for (int j = 0; j < TILE_UNITS; j++) {
			vec weights = load_row(t->weights[j], k, LANES, halves);
			UNROLLED for (int i = 0; i < items; i++)
				sums[i][j] += states[i] * weights;
		}
	}
	UNROLLED for (int i = 0; i < items; i++) {
		four totals = sum_each(sums[i]);
		memcpy(t->sums + i * t->sum_step, &totals, sizeof totals);
	}
}
