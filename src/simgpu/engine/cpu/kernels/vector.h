/* The SIMD layer of the cpu engine, written with GCC's vector extensions. A `vec` holds LANES floats: 16 with
 * AVX-512, 8 with AVX2, and otherwise 4. A comparison gives an `ivec` mask, whose true lanes are all ones.
 * Loads and stores need no alignment. The tests define LANES themselves, to run every width on one machine. */
#pragma once
#include <stdint.h>
#if defined(__AVX512F__) && defined(__clang__) /* This header is slow to compile, so GCC makes do with builtins. */
#include <immintrin.h>
#endif

#ifndef LANES
#if defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX2__)
#define LANES 8
#else
#define LANES 4
#endif
#endif

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")

typedef float vec __attribute__((vector_size(4 * LANES)));
typedef int32_t ivec __attribute__((vector_size(4 * LANES)));
typedef uint32_t uvec __attribute__((vector_size(4 * LANES)));
typedef vec unaligned_vec __attribute__((aligned(4), may_alias));

INLINE int64_t min_of(int64_t a, int64_t b) { return a < b ? a : b; }
INLINE int64_t max_of(int64_t a, int64_t b) { return a > b ? a : b; }
INLINE int64_t ceil_div(int64_t size, int64_t piece) { return (size + piece - 1) / piece; }
INLINE int64_t round_up(int64_t size, int64_t unit) { return ceil_div(size, unit) * unit; }

INLINE vec load(const float *from) { return *(const unaligned_vec *)from; }
INLINE void store(float *to, vec value) { *(unaligned_vec *)to = value; }
INLINE vec splat(float value) { return value - (vec){0}; }
INLINE vec blend(ivec mask, vec yes, vec no) { return (vec)((mask & (ivec)yes) | (~mask & (ivec)no)); }

/* raw_max and raw_min return `b` if either argument is a NaN, as x86 does in one instruction. */
#if LANES == 16 && defined(__AVX512F__) && defined(__clang__)
#define raw_max _mm512_max_ps
#define raw_min _mm512_min_ps
#elif LANES == 16 && defined(__AVX512F__)
enum { ALL_LANES = 0xffff, USUAL_ROUNDING = 4 };
INLINE vec raw_max(vec a, vec b) { return __builtin_ia32_maxps512_mask(a, b, a, ALL_LANES, USUAL_ROUNDING); }
INLINE vec raw_min(vec a, vec b) { return __builtin_ia32_minps512_mask(a, b, a, ALL_LANES, USUAL_ROUNDING); }
#elif LANES == 8 && defined(__AVX2__)
#define raw_max __builtin_ia32_maxps256
#define raw_min __builtin_ia32_minps256
#else
INLINE vec raw_max(vec a, vec b) { return blend(a > b, a, b); }
INLINE vec raw_min(vec a, vec b) { return blend(a < b, a, b); }
#endif

/* These return a NaN if either argument is one, as numpy does. A true mask is itself a NaN. */
INLINE vec nan_max(vec a, vec b) { return (vec)((ivec)raw_max(a, b) | (a != a)); }
INLINE vec nan_min(vec a, vec b) { return (vec)((ivec)raw_min(a, b) | (a != a)); }

/* Limits x to the bounds, which must not be NaNs. A NaN in x stays. */
INLINE vec clamped(vec x, vec low, vec high) { return raw_min(high, raw_max(low, x)); }

/* Loads up to `count` floats that are `step` apart. The lanes past `count` are zero. */
INLINE vec gather(const float *from, int64_t step, int64_t count)
{
	if (step == 1 && count >= LANES)
		return load(from);
	vec value = {0};
	for (int64_t lane = 0; lane < min_of(count, LANES); lane++)
		value[lane] = from[lane * step];
	return value;
}

/* Copies `count` floats that are `step` apart into a dense array. The last vector may overlap the one before. */
INLINE void copy_floats(float *to, const float *from, int64_t step, int64_t count)
{
	if (step == 1 && count >= LANES) {
		for (int64_t i = 0; i < count - LANES; i += LANES)
			store(to + i, load(from + i));
		store(to + count - LANES, load(from + count - LANES));
	} else {
		for (int64_t i = 0; i < count; i++)
			to[i] = from[i * step];
	}
}

/* Returns the sum of the lanes. It adds halves, four lanes at a time while it can. */
INLINE float sum_lanes(vec value)
{
	typedef float quad __attribute__((vector_size(16)));
	union {
		vec whole;
		quad parts[LANES / 4];
	} lanes = {value};
	UNROLLED for (int half = LANES / 8; half; half /= 2)
		UNROLLED for (int part = 0; part < half; part++)
			lanes.parts[part] += lanes.parts[part + half];
	quad last = lanes.parts[0];
	return (last[0] + last[2]) + (last[1] + last[3]);
}
