#pragma once

#include <linux/errno.h>
#include <linux/printk.h>
#include <linux/types.h>

#define BIT(n) (1UL << (n))
#define BIT_ULL(n) (1ULL << (n))
#define GENMASK(high, low) ((~0UL >> (63 - (high))) & (~0UL << (low)))
#define lower_32_bits(value) ((u32)(value))
#define upper_32_bits(value) ((u32)((u64)(value) >> 32))

#define ALIGN(value, alignment) (((value) + ((alignment) - 1)) & ~((__typeof__(value))(alignment) - 1))
#define IS_ALIGNED(value, alignment) (((value) & ((alignment) - 1)) == 0)
#define DIV_ROUND_UP(value, divisor) (((value) + (divisor) - 1) / (divisor))
#define ARRAY_SIZE(array) (sizeof(array) / sizeof((array)[0]))

#ifndef offsetof
#define offsetof(type, member) __builtin_offsetof(type, member)
#endif
#define container_of(pointer, type, member) ((type *)((char *)(pointer) - offsetof(type, member)))

#define PAGE_SHIFT 12
#define PAGE_SIZE (1UL << PAGE_SHIFT)

void panic(const char *format, ...) __attribute__((noreturn, format(printf, 1, 2)));

/* Panics where the current thread may not sleep. */
void might_sleep(void);
