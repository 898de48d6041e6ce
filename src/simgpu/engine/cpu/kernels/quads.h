/* Dot products of bytes. A quad is four neighbouring bytes of one row, in one 32-bit lane, so a vector of quads
 * serves LANES rows at once and nothing is ever summed across lanes. Every form here is exact. */
#pragma once
#include <stdbool.h>

#include "vector.h"

#if LANES == 16 && defined(__AVX512VNNI__)
#define QUADS_VNNI
#elif LANES == 16 && defined(__AVX512BW__)
#define QUADS_X86(name) _mm512_##name
typedef __m512i x86_vec;
#elif LANES == 8 && defined(__AVX2__)
#include <immintrin.h>
#define QUADS_X86(name) _mm256_##name
typedef __m256i x86_vec;
#elif LANES == 4 && defined(__aarch64__)
#include <arm_neon.h>
#define QUADS_NEON
#endif

typedef uvec unaligned_uvec __attribute__((aligned(1), may_alias));
typedef int32_t signed_quad __attribute__((may_alias));

INLINE uvec load_quads(const uint8_t *from) { return *(const unaligned_uvec *)from; }

/* `dot_quads` takes each code of `bits` bits as this much less than it is, where the processor has no product
 * for a whole unsigned byte. */
INLINE int code_bias(const int bits)
{
#if defined(QUADS_X86) || defined(QUADS_NEON)
	return bits == 8 ? 128 : 0;
#else
	return 0 * bits;
#endif
}

#ifdef QUADS_X86
/* Returns a with the sign of each of b's bytes multiplied in. Where b is 0, either result will do. */
INLINE x86_vec times_signs(x86_vec a, x86_vec b)
{
#if LANES == 16
	return _mm512_mask_sub_epi8(a, _mm512_movepi8_mask(b), _mm512_setzero_si512(), a);
#else
	return _mm256_sign_epi8(a, b);
#endif
}
#endif

/* Returns, for each lane, the sum of the products of `count` quads of unsigned codes with as many quads of
 * inputs. All lanes share the inputs, which lie from -127 to 127. */
INLINE ivec dot_quads(const uvec *codes, const signed_quad *inputs, const int count, const int bits)
{
	ivec sums = {0};
#if defined(QUADS_VNNI)
	UNROLLED for (int i = 0; i < count; i++)
		sums = (ivec)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)codes[i], _mm512_set1_epi32(inputs[i]));
#elif defined(QUADS_X86)
	/* Pairs of products are added in 16 bits for as long as that cannot overflow. */
	const int together = bits <= 4 ? 8 : bits == 5 ? 4 : bits == 6 ? 2 : 1;
	x86_vec pairs = {0};
	UNROLLED for (int i = 0; i < count; i++) {
		x86_vec code = (x86_vec)codes[i], input = QUADS_X86(set1_epi32)(inputs[i]);
		if (bits == 8) {
			code = (x86_vec)(codes[i] ^ 0x80808080);
			input = times_signs(input, code), code = QUADS_X86(abs_epi8)(code);
		}
		x86_vec products = QUADS_X86(maddubs_epi16)(code, input);
		pairs = i % together ? QUADS_X86(add_epi16)(pairs, products) : products;
		if ((i + 1) % together == 0 || i + 1 == count)
			sums += (ivec)QUADS_X86(madd_epi16)(pairs, QUADS_X86(set1_epi16)(1));
	}
#elif defined(QUADS_NEON) && defined(__ARM_FEATURE_DOTPROD)
	UNROLLED for (int i = 0; i < count; i++) {
		int8x16_t code = (int8x16_t)(bits == 8 ? codes[i] ^ 0x80808080 : codes[i]);
		sums = (ivec)vdotq_s32((int32x4_t)sums, code, (int8x16_t)vdupq_n_s32(inputs[i]));
	}
#elif defined(QUADS_NEON)
	int32x4_t low = {0}, high = {0};
	UNROLLED for (int i = 0; i < count; i++) {
		int8x16_t code = (int8x16_t)(bits == 8 ? codes[i] ^ 0x80808080 : codes[i]);
		int8x16_t input = (int8x16_t)vdupq_n_s32(inputs[i]);
		low = vpadalq_s16(low, vmull_s8(vget_low_s8(code), vget_low_s8(input)));
		high = vpadalq_s16(high, vmull_high_s8(code, input));
	}
	sums = (ivec)vpaddq_s32(low, high);
#else
	(void)bits;
	for (int i = 0; i < count; i++)
		UNROLLED for (int shift = 0; shift < 32; shift += 8)
			sums += (ivec)(codes[i] >> shift & 255) * (int8_t)((uint32_t)inputs[i] >> shift);
#endif
	return sums;
}
