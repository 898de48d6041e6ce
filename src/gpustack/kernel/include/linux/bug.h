#pragma once

#include <linux/printk.h>

void panic(const char *format, ...) __attribute__((noreturn, format(printf, 1, 2)));

#define WARN(condition, ...) ((condition) ? (pr_warn(__VA_ARGS__), 1) : 0)
#define WARN_ON(condition) WARN(condition, "%s: %s\n", __func__, #condition)
#define WARN_ON_ONCE(condition) WARN_ON(condition)
#define WARN_ONCE WARN
#define BUG() panic("a bug in %s", __func__)
#define BUG_ON(condition) ((condition) ? BUG() : (void)0)
#define BUILD_BUG_ON(condition) ((void)sizeof(struct { _Static_assert(!(condition), #condition); }))
