/* Dot products of bytes. A quad is four neighbouring bytes of one row, in one 32-bit lane, so a vector of quads
 * serves LANES rows at once and nothing is ever summed across lanes. Every form here is exact. */
#pragma once
#include <stdbool.h>

#include "vector.h"

#if LANES == 16 && defined(__AVX512VNNI__)
#include <immintrin.h>
#define QUADS_VNNI
#elif LANES == 16 && defined(__AVX512BW__)
#include <immintrin.h>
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

/* These move one byte for each lane. Asked for that in one step, GCC converts lane by lane. */
typedef uint8_t lane_bytes __attribute__((vector_size(LANES), aligned(1), may_alias));
typedef uint16_t lane_shorts __attribute__((vector_size(2 * LANES)));

INLINE ivec load_bytes(const uint8_t *from)
{
	lane_bytes bytes = *(const lane_bytes *)from;
#ifdef QUADS_NEON
	return (ivec)vmovl_u16(vget_low_u16(vmovl_u8((uint8x8_t)vdup_n_u32((uint32_t)bytes))));
#else
	return __builtin_convertvector(__builtin_convertvector(bytes, lane_shorts), ivec);
#endif
}

INLINE void store_bytes(uint8_t *to, ivec values)
{
#ifdef QUADS_NEON
	uint8x16_t bytes = vqtbl1q_u8((uint8x16_t)values, (uint8x16_t){0, 4, 8, 12});
	*(lane_bytes *)to = (lane_bytes)((uvec)bytes)[0];
#else
	*(lane_bytes *)to = __builtin_convertvector(__builtin_convertvector(values, lane_shorts), lane_bytes);
#endif
}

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
#elif defined(QUADS_NEON)
INLINE int8x16_t signed_codes(uvec codes, const int bits) { return (int8x16_t)(bits == 8 ? codes ^ 0x80808080 : codes); }
#endif

/* Returns, for each lane, the sum of the products of `count` quads of unsigned codes with as many quads of
 * inputs. All lanes share the inputs, which lie from -127 to 127. `count` is a multiple of 4. */
INLINE ivec dot_quads(const uvec *codes, const signed_quad *inputs, const int count, const int bits)
{
	ivec sums = {0};
	(void)bits;
#if defined(QUADS_VNNI)
	__m512i chains[2] = {0}; /* Each product waits about five cycles for the one before it in its chain. */
	UNROLLED for (int i = 0; i < count; i++)
		chains[i % 2] = _mm512_dpbusd_epi32(chains[i % 2], (__m512i)codes[i], _mm512_set1_epi32(inputs[i]));
	sums = (ivec)chains[0] + (ivec)chains[1];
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
	UNROLLED for (int i = 0; i < count; i += 4) {
		int8x16_t four = vld1q_s8((const int8_t *)(inputs + i));
		sums = (ivec)vdotq_laneq_s32((int32x4_t)sums, signed_codes(codes[i], bits), four, 0);
		sums = (ivec)vdotq_laneq_s32((int32x4_t)sums, signed_codes(codes[i + 1], bits), four, 1);
		sums = (ivec)vdotq_laneq_s32((int32x4_t)sums, signed_codes(codes[i + 2], bits), four, 2);
		sums = (ivec)vdotq_laneq_s32((int32x4_t)sums, signed_codes(codes[i + 3], bits), four, 3);
	}
#elif defined(QUADS_NEON)
	/* Products are added in 16 bits for as long as that cannot overflow. */
	const int together = bits <= 5 ? 8 : bits == 6 ? 4 : 2;
	int32x4_t low = {0}, high = {0};
	int16x8_t first = {0}, second = {0};
	int32x4x4_t four;
	UNROLLED for (int i = 0; i < count; i++) {
		if (i % 4 == 0)
			four = vld4q_dup_s32(inputs + i);
		int8x16_t code = signed_codes(codes[i], bits), input = (int8x16_t)four.val[i % 4];
		int8x8_t low_code = vget_low_s8(code), low_input = vget_low_s8(input);
		first = i % together ? vmlal_s8(first, low_code, low_input) : vmull_s8(low_code, low_input);
		second = i % together ? vmlal_high_s8(second, code, input) : vmull_high_s8(code, input);
		if ((i + 1) % together == 0 || i + 1 == count) {
			low = i < together ? vpaddlq_s16(first) : vpadalq_s16(low, first);
			high = i < together ? vpaddlq_s16(second) : vpadalq_s16(high, second);
		}
	}
	sums = (ivec)vpaddq_s32(low, high);
#else
	for (int i = 0; i < count; i++)
		UNROLLED for (int shift = 0; shift < 32; shift += 8)
			sums += (ivec)(codes[i] >> shift & 255) * (int8_t)((uint32_t)inputs[i] >> shift);
#endif
	return sums;
}

#ifdef QUADS_X86
enum { BYTE_ROWS = 8, STAGED_ROWS = 2 };

/* Stores what `dot_quads` gives for codes of 8 bits, for each of up to BYTE_ROWS rows of inputs. Both steps are in
 * bytes. Several rows take each instruction together, and the empty statements keep the compiler to that order. */
INLINE void dot_bytes_with_rows(ivec *sums, const uint8_t *codes, const int code_step, const signed_quad *inputs,
				const int row_step, const int count, const int rows)
{
#define STAGE(result, value)                                                              \
	UNROLLED for (int row = first; row < min_of(first + STAGED_ROWS, rows); row++) {  \
		result[row] = (ivec)(value);                                              \
		__asm__ volatile("" : "+v"(result[row]));                                 \
	}
	UNROLLED for (int i = 0; i < count; i++) {
		__asm__ volatile("" ::: "memory"); /* Otherwise inputs are kept for the next vector, and spill. */
		x86_vec code = (x86_vec)(load_quads(codes + i * code_step) ^ 0x80808080);
		x86_vec size = QUADS_X86(abs_epi8)(code);
		ivec terms[BYTE_ROWS];
		UNROLLED for (int first = 0; first < rows; first += STAGED_ROWS) {
			STAGE(terms, times_signs(QUADS_X86(set1_epi32)(inputs[row * row_step / 4 + i]), code))
			STAGE(terms, QUADS_X86(maddubs_epi16)(size, (x86_vec)terms[row]))
			STAGE(terms, QUADS_X86(madd_epi16)((x86_vec)terms[row], QUADS_X86(set1_epi16)(1)))
			STAGE(sums, i ? sums[row] + terms[row] : terms[row])
		}
	}
}
#endif
