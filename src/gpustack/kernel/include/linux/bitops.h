#pragma once

#include <linux/bits.h>
#include <linux/types.h>

int ffs(int word); /* the C library supplies it */

#define __ffs(word) ((unsigned long)__builtin_ctzl(word))
#define __fls(word) (63UL - __builtin_clzl(word))
#define ffz(word) __ffs(~(unsigned long)(word))
#define hweight32(word) ((unsigned int)__builtin_popcount(word))
#define hweight64(word) ((unsigned long)__builtin_popcountll(word))
#define ilog2(number) (63 - __builtin_clzll(number))
#define const_ilog2(number) ilog2(number)

static inline int fls64(u64 word)
{
	return word ? ilog2(word) + 1 : 0;
}

#define fls(word) fls64((u32)(word))

static inline bool test_bit(unsigned long number, const unsigned long *words)
{
	return words[number >> 6] >> (number & 63) & 1;
}

static inline void set_bit(unsigned long number, unsigned long *words)
{
	words[number >> 6] |= BIT(number & 63);
}

static inline void clear_bit(unsigned long number, unsigned long *words)
{
	words[number >> 6] &= ~BIT(number & 63);
}

#define __set_bit set_bit
#define __clear_bit clear_bit
#define for_each_set_bit(number, words, count)             \
	for ((number) = 0; (number) < (count); (number)++) \
		if (!test_bit(number, words)) {            \
		} else
