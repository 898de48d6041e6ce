/* Conversions between half precision and single precision, a vector at a time. */
#pragma once
#include <string.h>

#include "vector.h"

typedef uint16_t half;
typedef half hvec __attribute__((vector_size(2 * LANES)));
typedef hvec unaligned_hvec __attribute__((aligned(2), may_alias));

/* One instruction does it on x86, and is written out because its header is slow to compile. */
INLINE vec load_halves(const half *from)
{
#if (LANES == 8 && defined(__F16C__)) || (LANES == 16 && defined(__AVX512F__))
	vec value;
	__asm__("vcvtph2ps %1, %0" : "=v"(value) : "m"(*(const unaligned_hvec *)from));
	return value;
#elif LANES == 4 && defined(__aarch64__)
	vec value;
	__asm__("fcvtl %0.4s, %1.4h" : "=w"(value) : "w"(*(const unaligned_hvec *)from));
	return value;
#else
	uvec bits = __builtin_convertvector(*(const unaligned_hvec *)from, uvec), shifted = (bits & 0x7fff) << 13;
	ivec special = (ivec)shifted >= 0x7c00 << 13; /* an infinity or a NaN */
	return (vec)((uvec)((vec)shifted * 0x1p112f) | ((uvec)special & 0x7f800000) | (bits & 0x8000) << 16);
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
