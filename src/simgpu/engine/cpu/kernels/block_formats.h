/* Reads weights that are quantised in blocks. `gpuspec.weight_blocks` defines the layouts and the terms.
 *
 * Everything here is inlined into a caller that is compiled for one format, so no choice of format is left
 * for run time. A vector's lanes are rows of one panel. */
#pragma once
#include "halves.h"
#include "kernels.h"
#include "quads.h"

enum format { Q2, Q4, Q5, Q8, Q4K, Q5K, Q6K, FORMATS };
enum { GROUP = 32, QUADS = GROUP / 4, WORD_BYTES = 4 * PANEL };

/* A matrix [rows, depth], whose tensors are dense. Each row has `blocks` blocks, in `runs` runs of `span`.
 * `zeros` may be NULL. */
struct blocks {
	const uint8_t *codes;
	const void *scales;
	const uint8_t *zeros;
	int64_t format, half_scales, rows, depth, blocks, span, runs;
};

/* The main op of a product with such a matrix, or with its transpose. */
struct block_product {
	struct blocks matrix;
	const float *x;
	int64_t x_row_step, rounds_inputs;
};

#define BY_FORMAT(name) {name##_Q2, name##_Q4, name##_Q5, name##_Q8, name##_Q4K, name##_Q5K, name##_Q6K}

static const struct {
	int groups, words, factors, bits, zero;
} LAYOUTS[FORMATS] = {
	[Q2] = {1, 2, 1, 2, 2},	  [Q4] = {1, 4, 1, 4, 8},   [Q5] = {1, 5, 1, 5, 16},   [Q8] = {1, 8, 1, 8, 128},
	[Q4K] = {8, 35, 2, 4, 0}, [Q5K] = {8, 43, 2, 5, 0}, [Q6K] = {8, 52, 1, 6, 32},
};

/* What the blocks of one run share. */
struct run {
	vec factors[2], zero;
	bool has_zeros; /* of its own, in place of its format's */
};

/* One group of LANES rows. Each half of it has a scale, though only Q6K's differ. */
struct group {
	uvec codes[QUADS];
	vec scales[2], zero, minimum;
	bool has_zeros;
};

INLINE bool has_minimums(const enum format format) { return format == Q4K || format == Q5K; }

/* Reads run `number`, counted through all the panels, for the rows from `lane` of its panel. */
INLINE struct run run_at(const struct blocks *matrix, int64_t number, int lane, const enum format format)
{
	struct run run = {.zero = splat(LAYOUTS[format].zero)};
	UNROLLED for (int i = 0; i < LAYOUTS[format].factors; i++) {
		int64_t at = (number * LAYOUTS[format].factors + i) * PANEL + lane;
		run.factors[i] = matrix->half_scales ? load_halves((const half *)matrix->scales + at)
						     : load((const float *)matrix->scales + at);
	}
	run.has_zeros = LAYOUTS[format].groups == 1 && matrix->zeros;
	if (run.has_zeros)
		run.zero = __builtin_convertvector(load_bytes(matrix->zeros + number * PANEL + lane), vec);
	return run;
}

/* Returns a field of `bits` bits, from bit `shift` up, of each byte of one of a block's words. */
INLINE uvec fields(const uint8_t *block, int word, int shift, const int bits)
{
	return load_quads(block + word * WORD_BYTES) >> shift & ((1u << bits) - 1) * 0x01010101;
}

/* Returns the multiplier of group j's scale, or with `minimum` that of its minimum. */
INLINE vec multiplier(const uint8_t *block, int j, const int minimum)
{
	uvec first = load_quads(block + minimum * WORD_BYTES) >> j % 4 * 8;
	uvec rest = load_quads(block + 2 * WORD_BYTES) >> (j % 4 * 8 + minimum * 4);
	return __builtin_convertvector((ivec)(j < 4 ? first & 63 : (rest & 15) | (first >> 2 & 48)), vec);
}

/* Reads group j of a block. `block` points at the first of the LANES rows, in the block's first word. */
INLINE struct group group_at(const uint8_t *block, int j, struct run run, const enum format format)
{
	struct group group = {.scales = {run.factors[0], run.factors[0]}, .zero = run.zero, .has_zeros = run.has_zeros};
	UNROLLED for (int i = 0; i < QUADS; i++) {
		uvec *codes = &group.codes[i];
		if (format == Q2)
			*codes = fields(block, i % 2, i / 2 * 2, 2);
		else if (format == Q4)
			*codes = fields(block, i % 4, i / 4 * 4, 4);
		else if (format == Q5)
			*codes = fields(block, 1 + i % 4, i / 4 * 4, 4) |
				 ((i < 4 ? load_quads(block) << (4 - i) : load_quads(block) >> (i - 4)) & 0x10101010);
		else if (format == Q8)
			*codes = load_quads(block + i * WORD_BYTES);
		else if (format == Q4K)
			*codes = fields(block, 3 + j / 2 * QUADS + i, j % 2 * 4, 4);
		else if (format == Q5K)
			*codes = fields(block, 11 + j / 2 * QUADS + i, j % 2 * 4, 4) | fields(block, 3 + i, j, 1) << 4;
		else
			*codes = fields(block, (j / 4 * 2 + j % 2) * QUADS + i, j / 2 % 2 * 4, 4) |
				 fields(block, 32 + j / 4 * QUADS + i, j % 4 * 2, 2) << 4;
	}
	if (has_minimums(format)) {
		group.scales[0] = group.scales[1] = run.factors[0] * multiplier(block, j, 0);
		group.minimum = run.factors[1] * multiplier(block, j, 1);
	}
	if (format == Q6K)
		UNROLLED for (int part = 0; part < 2; part++) {
			uvec word = load_quads(block + (48 + j / 2) * WORD_BYTES) << (24 - j % 2 * 16 - part * 8);
			group.scales[part] *= __builtin_convertvector((ivec)word >> 24, vec);
		}
	return group;
}

/* Returns weight k of the group, in each lane. */
INLINE vec weight_of(const struct group *group, const int k, const enum format format)
{
	vec code = __builtin_convertvector((ivec)(group->codes[k / 4] >> k % 4 * 8 & 255), vec);
	return has_minimums(format) ? code * group->scales[0] - group->minimum
				    : (code - group->zero) * group->scales[k / (GROUP / 2)];
}
