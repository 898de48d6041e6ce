/* Converts rows between single precision and the floats of 16 bits. Neither function touches an element past
 * `count`. */
#include "halves.h"

INLINE void widen_as(float *to, const half *from, const int type, int64_t step, int64_t count)
{
	int64_t i = 0;
	if (step == 1)
		for (; i + LANES <= count; i += LANES)
			store(to + i, load_as(from + i, type));
	for (; i < count; i += LANES) {
		vec value = gather_as(from + i * step, type, step, count - i);
		for (int64_t lane = 0; lane < min_of(count - i, LANES); lane++)
			to[i + lane] = value[lane];
	}
}

void widen_halves(float *to, const half *from, int64_t type, int64_t step, int64_t count)
{
	if (type == HALF)
		widen_as(to, from, HALF, step, count);
	else
		widen_as(to, from, BFLOAT, step, count);
}

INLINE hvec narrowed(vec value, const int type) { return type == HALF ? to_halves(value) : to_bfloats(value); }

INLINE void narrow_as(half *to, const float *from, const int type, int64_t step, int64_t count)
{
	int64_t i = 0;
	if (step == 1)
		for (; i + LANES <= count; i += LANES)
			*(unaligned_hvec *)(to + i) = narrowed(load(from + i), type);
	for (; i < count; i += LANES) {
		hvec halves = narrowed(gather(from + i, 1, count - i), type);
		for (int64_t lane = 0; lane < min_of(count - i, LANES); lane++)
			to[(i + lane) * step] = halves[lane];
	}
}

void narrow_floats(half *to, const float *from, int64_t type, int64_t step, int64_t count)
{
	if (type == HALF)
		narrow_as(to, from, HALF, step, count);
	else
		narrow_as(to, from, BFLOAT, step, count);
}
