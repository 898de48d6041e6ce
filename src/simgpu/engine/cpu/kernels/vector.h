/* Vectors of floats, as wide as the instruction set that the library is built for. */
#pragma once
#include <stdint.h>
#ifdef __AVX512F__ /* this header is slow to compile, so AVX2 makes do with builtins */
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

INLINE int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
INLINE int64_t most(int64_t a, int64_t b) { return a > b ? a : b; }
INLINE int64_t pieces(int64_t size, int64_t piece) { return (size + piece - 1) / piece; }
INLINE int64_t round_up(int64_t size, int64_t unit) { return pieces(size, unit) * unit; }

INLINE vec load(const float *from) { return *(const unaligned_vec *)from; }
INLINE void store(float *to, vec value) { *(unaligned_vec *)to = value; }
INLINE vec splat(float value) { return value - (vec){0}; }
INLINE vec choose(ivec mask, vec yes, vec no) { return (vec)((mask & (ivec)yes) | (~mask & (ivec)no)); }

/* These give `b` if either is a NaN, as x86 does in one instruction. */
#if LANES == 16 && defined(__AVX512F__)
#define above_or _mm512_max_ps
#define below_or _mm512_min_ps
#elif LANES == 8 && defined(__AVX2__)
#define above_or __builtin_ia32_maxps256
#define below_or __builtin_ia32_minps256
#else
INLINE vec above_or(vec a, vec b) { return choose(a > b, a, b); }
INLINE vec below_or(vec a, vec b) { return choose(a < b, a, b); }
#endif

/* As in numpy, a NaN on either side wins: all ones is a NaN. */
INLINE vec larger(vec a, vec b) { return (vec)((ivec)above_or(a, b) | (a != a)); }
INLINE vec smaller(vec a, vec b) { return (vec)((ivec)below_or(a, b) | (a != a)); }

/* The bounds must be no NaN. */
INLINE vec clamped(vec x, vec low, vec high) { return below_or(high, above_or(low, x)); }

/* The lanes past `count` are zero. */
INLINE vec gather(const float *from, int64_t step, int64_t count)
{
	if (step == 1 && count >= LANES)
		return load(from);
	vec value = {0};
	for (int64_t lane = 0; lane < least(count, LANES); lane++)
		value[lane] = from[lane * step];
	return value;
}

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

/* It adds halves, and does so four lanes at a time while it can. */
INLINE float total(vec value)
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
