/* The epilogue's mathematical functions on vectors. Each is within a few units in the last place.
 *
 * exp and log reduce their argument to a small range, and evaluate a short series there. expm1, tanh, erf and
 * log1p are built on those two. The others apply libm's function to each lane, in loops that the compiler may
 * vectorise. */
#pragma once
#include <math.h>

#include "vector.h"

#define LN2_HIGH 0.693359375f /* few bits, so that its product with an exponent is exact */
#define LN2_LOW -2.12194440e-4f
#define SIGN_BIT INT32_MIN

#define LANEWISE(name, function)                    \
	INLINE vec name(vec x)                      \
	{                                           \
		vec y;                              \
		for (int i = 0; i < LANES; i++)     \
			y[i] = function(x[i]);      \
		return y;                           \
	}
LANEWISE(vsqrt, sqrtf)
LANEWISE(vfloor, floorf)
LANEWISE(vceil, ceilf)
LANEWISE(vround, nearbyintf)

INLINE vec magnitude(vec x) { return (vec)((ivec)x & ~SIGN_BIT); }
INLINE vec mask_to_float(ivec mask) { return (vec)(mask & (ivec)splat(1)); }
INLINE vec at_most(vec x, float limit) { return raw_min(splat(limit), x); }
INLINE vec from_integers(ivec x) { return __builtin_convertvector(x, vec); }
INLINE ivec truncated(vec x)
{
	return __builtin_convertvector(blend(magnitude(x) < 0x1p31f, x, splat(-0x1p31f)), ivec);
}
INLINE vec exp2_int(ivec power) { return (vec)(((power + 127) & 255) << 23); }

/* Writes x as n ln 2 + r, and returns e^r - 1 by Taylor's series. */
INLINE vec reduced_expm1(vec x, ivec *n)
{
	const vec shifter = splat(0x1.8p23f); /* adding it rounds, and leaves the integer in the low bits */
	vec shifted = x * (float)M_LOG2E + shifter, whole = shifted - shifter;
	*n = ((ivec)shifted & 0x7fffff) - 0x400000;
	vec r = x - whole * LN2_HIGH - whole * LN2_LOW;
	vec series = r * (1.f / 5040) + 1.f / 720;
	series = (((series * r + 1.f / 120) * r + 1.f / 24) * r + 1.f / 6) * r + .5f;
	return series * (r * r) + r;
}

INLINE vec vexp(vec x)
{
	ivec n, vanishes = x < -104; /* masked attention is full of these, and underflow is slow */
	vec fraction = reduced_expm1(at_most(blend(vanishes, splat(0), x), 89), &n) + 1;
	return blend(vanishes, splat(0), fraction * exp2_int(n >> 1) * exp2_int(n - (n >> 1)));
}

/* Returns e^x - 1, for an x small enough that 2^n neither overflows nor underflows. */
INLINE vec moderate_expm1(vec x)
{
	ivec n;
	vec fraction = reduced_expm1(x, &n), scale = exp2_int(n);
	return fraction * scale + (scale - 1);
}

INLINE vec vexpm1(vec x) { return blend(magnitude(x) > 20, vexp(x) - 1, moderate_expm1(x)); }

INLINE vec vtanh(vec x)
{
	vec grown = moderate_expm1(2 * at_most(magnitude(x), 10));
	return (vec)((ivec)(grown / (grown + 2)) | ((ivec)x & SIGN_BIT));
}

/* Returns erf(x) as tanh(x P(x^2)), with the numpy engine's polynomial P (reference/elementwise.py). */
INLINE vec verf(vec x)
{
	vec s = x * x;
	vec series = (1.41996541e-07f * s - 5.67041012e-06f) * s + 8.76462417e-05f;
	series = (((series * s - 6.19801840e-04f) * s - 1.91817397e-04f) * s + 1.02769052e-01f) * s + 1.12837927f;
	return vtanh(series * x);
}

/* Writes x as 2^n m with m near 1; ln m is 2 atanh((m - 1) / (m + 1)). */
INLINE vec vlog(vec x)
{
	ivec tiny = x < 0x1p-126f, base = (ivec)splat((float)M_SQRT1_2);
	ivec bits = (ivec)magnitude(blend(tiny, x * 0x1p24f, x)) - base;
	vec n = from_integers((bits >> 23) - (tiny & 24)), m = (vec)((bits & 0x7fffff) + base);
	vec t = (m - 1) / (m + 1), s = t * t;
	vec series = (((s * (2.f / 9) + 2.f / 7) * s + 2.f / 5) * s + 2.f / 3) * s + 2;
	vec unusual = blend(x == 0, splat(-INFINITY), blend(x < 0, splat(NAN), x));
	return blend((x > 0) & (x < INFINITY), n * LN2_HIGH + (n * LN2_LOW + series * t), unusual);
}

/* Returns ln(1 + x). The last factor undoes the rounding of 1 + x. */
INLINE vec vlog1p(vec x)
{
	vec sum = x + 1;
	return blend((sum == 1) | (x == INFINITY), x, vlog(sum) * (x / (sum - 1)));
}

INLINE vec vpow(vec x, vec power)
{
	for (int i = 0; i < LANES; i++)
		x[i] = powf(x[i], power[i]);
	return x;
}

/* Returns x^0.75, the usual power in local response normalisation. */
INLINE vec pow_three_quarters(vec x)
{
	vec root = vsqrt(x);
	return blend(x == -INFINITY, -x, root * vsqrt(root));
}
