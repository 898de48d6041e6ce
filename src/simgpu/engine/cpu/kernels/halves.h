/* Conversions between single precision and the two floats of 16 bits, float16 and bfloat16, a vector at a time.
 * Narrowing rounds to the nearest, and a tie to the even one. The processors' own instructions are written out,
 * because their headers are slow to compile. */
#pragma once
#include <string.h>

#include "job.h"
#include "vector.h"

#if (LANES == 8 && defined(__F16C__) && defined(__AVX2__)) || (LANES == 16 && defined(__AVX512F__))
#define HALVES_X86
#elif LANES == 4 && defined(__aarch64__)
#define HALVES_NEON
#endif

typedef uint16_t half; /* the bits of either type */
typedef half hvec __attribute__((vector_size(2 * LANES)));
typedef hvec unaligned_hvec __attribute__((aligned(2), may_alias));

INLINE vec from_halves(hvec halves)
{
	vec value;
#if defined(HALVES_X86)
	__asm__("vcvtph2ps %1, %0" : "=v"(value) : "v"(halves));
#elif defined(HALVES_NEON)
	__asm__("fcvtl %0.4s, %1.4h" : "=w"(value) : "w"(halves));
#else
	uvec bits = __builtin_convertvector(halves, uvec), shifted = (bits & 0x7fff) << 13;
	ivec special = (ivec)shifted >= 0x7c00 << 13; /* an infinity or a NaN */
	value = (vec)((uvec)((vec)shifted * 0x1p112f) | ((uvec)special & 0x7f800000) | (bits & 0x8000) << 16);
#endif
	return value;
}

INLINE hvec to_halves(vec value)
{
	hvec halves;
#if defined(HALVES_X86)
	__asm__("vcvtps2ph $0, %1, %0" : "=v"(halves) : "v"(value));
#elif defined(HALVES_NEON)
	__asm__("fcvtn %0.4h, %1.4s" : "=w"(halves) : "w"(value));
#else
	uvec bits = (uvec)value & 0x7fffffff;
	vec size = (vec)bits;
	/* Adding 0.5 rounds to a multiple of the smallest float16, and leaves that multiple in the low bits. */
	uvec subnormal = (uvec)(size + .5f) - (uvec)splat(.5f);
	uvec normal = (bits - ((127 - 15) << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
	uvec special = 0x7c00 | ((uvec)(size != size) & 0x200);
	vec chosen = blend(size < 0x1p-14f, (vec)subnormal, blend(size < 0x1p16f, (vec)normal, (vec)special));
	halves = __builtin_convertvector((uvec)chosen | ((uvec)value >> 16 & 0x8000), hvec);
#endif
	return halves;
}

INLINE vec load_halves(const half *from)
{
#ifdef HALVES_X86 /* Converting straight from memory saves a shuffle. */
	vec value;
	__asm__("vcvtph2ps %1, %0" : "=v"(value) : "m"(*(const unaligned_hvec *)from));
	return value;
#else
	return from_halves(*(const unaligned_hvec *)from);
#endif
}

/* Loads up to `count` halves. The lanes past `count` are zero. */
INLINE vec load_some_halves(const half *from, int64_t count)
{
	if (count >= LANES)
		return load_halves(from);
	half padded[LANES] = {0};
	return load_halves(memcpy(padded, from, count * sizeof *from));
}

/* A bfloat16 is the upper half of a float. */
INLINE vec load_bfloats(const half *from)
{
	uvec bits;
#if defined(HALVES_X86)
	__asm__("vpmovzxwd %1, %0" : "=v"(bits) : "m"(*(const unaligned_hvec *)from));
	bits <<= 16;
#elif defined(HALVES_NEON)
	__asm__("shll %0.4s, %1.4h, 16" : "=w"(bits) : "w"(*(const unaligned_hvec *)from));
#else
	bits = __builtin_convertvector(*(const unaligned_hvec *)from, uvec) << 16;
#endif
	return (vec)bits;
}

INLINE vec rounded_to_bfloat(vec value)
{
	uvec bits = (uvec)value;
	vec nearest = blend(value != value, (vec)(bits | 0x400000), (vec)(bits + 0x7fff + (bits >> 16 & 1)));
	return (vec)((uvec)nearest & 0xffff0000);
}

INLINE hvec to_bfloats(vec value) { return __builtin_convertvector((uvec)rounded_to_bfloat(value) >> 16, hvec); }

/* The rest take floats of any width: their `type` is WORD, HALF or BFLOAT. */

INLINE int64_t float_size(int64_t type) { return type == WORD ? sizeof(float) : sizeof(half); }

INLINE const void *float_at(const void *data, int64_t type, int64_t offset)
{
	return (const char *)data + offset * float_size(type);
}

INLINE vec load_as(const void *from, int64_t type)
{
	return type == WORD ? load(from) : type == HALF ? load_halves(from) : load_bfloats(from);
}

/* Loads up to `count` floats that are `step` apart. The lanes past `count` are zero. */
INLINE vec gather_as(const void *from, int64_t type, int64_t step, int64_t count)
{
	if (type == WORD)
		return gather(from, step, count);
	if (step == 1 && count >= LANES)
		return load_as(from, type);
	half lanes[LANES] = {0};
	for (int64_t lane = 0; lane < min_of(count, LANES); lane++)
		lanes[lane] = ((const half *)from)[lane * step];
	return load_as(lanes, type);
}

/* halves.c. These convert `count` floats between a dense array, and 16 bits that are `step` apart. */
void widen_halves(float *to, const half *from, int64_t type, int64_t step, int64_t count);
void narrow_floats(half *to, const float *from, int64_t type, int64_t step, int64_t count);

/* Copies `count` floats that are `step` apart into a dense array of single precision. */
INLINE void read_floats(float *to, const void *from, int64_t type, int64_t step, int64_t count)
{
	if (type == WORD)
		copy_floats(to, from, step, count);
	else
		widen_halves(to, from, type, step, count);
}
