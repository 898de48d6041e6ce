/* The instructions of AVX-512 that the kernels name without a header. Each runs as its form for AVX2, on each
 * half of the vectors. */
#pragma once

#define HALVES_OF(value)                                                               \
	union {                                                                        \
		__typeof__(+(value)) whole;                                            \
		float __attribute__((vector_size(sizeof(value) / 2))) parts[2];        \
	}

#define ASM_ON_HALVES(instruction, output, input)                                      \
	do {                                                                           \
		HALVES_OF(input) given = {input};                                      \
		HALVES_OF(output) to;                                                  \
		for (int i = 0; i < 2; i++)                                            \
			__asm__(instruction : "=v"(to.parts[i]) : "v"(given.parts[i]));\
		output = to.whole;                                                     \
	} while (0)

#define BUILTIN_ON_HALVES(builtin, a, b, mask)                                         \
	({                                                                             \
		_Static_assert(mask == 0xffff, "no lane may be masked");               \
		HALVES_OF(a) x = {a}, y = {b};                                         \
		for (int i = 0; i < 2; i++)                                            \
			x.parts[i] = builtin(x.parts[i], y.parts[i]);                  \
		x.whole;                                                               \
	})
#define simulated_maxps(a, b, others, mask, rounding) BUILTIN_ON_HALVES(__builtin_ia32_maxps256, a, b, mask)
#define simulated_minps(a, b, others, mask, rounding) BUILTIN_ON_HALVES(__builtin_ia32_minps256, a, b, mask)
