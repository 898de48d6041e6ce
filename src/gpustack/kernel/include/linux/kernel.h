#pragma once

#include <linux/bitops.h>
#include <linux/bug.h>
#include <linux/compiler.h>
#include <linux/err.h>
#include <linux/minmax.h>
#include <linux/printk.h>
#include <linux/types.h>

#define U32_MAX (~0U)
#define U64_MAX (~0ULL)
#ifndef UINT_MAX
#define UINT_MAX U32_MAX
#endif
#ifndef INT_MAX
#define INT_MAX __INT_MAX__
#endif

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

/* Panics where the current thread may not sleep. */
void might_sleep(void);
#define might_sleep_if(condition) ((condition) ? might_sleep() : (void)0)
