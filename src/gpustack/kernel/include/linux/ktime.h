#pragma once

#include <linux/types.h>

#define NSEC_PER_USEC 1000L
#define NSEC_PER_MSEC 1000000L
#define USEC_PER_MSEC 1000L
#define MSEC_PER_SEC 1000L
#define USEC_PER_SEC 1000000L
#define NSEC_PER_SEC 1000000000L

typedef s64 ktime_t;

/* Each call takes a microsecond, so that a loop which only watches the clock ends. */
ktime_t ktime_get(void);

#define ktime_add_us(time, microseconds) ((ktime_t)((time) + (microseconds) * NSEC_PER_USEC))
#define ktime_to_us(time) ((time) / NSEC_PER_USEC)
#define ktime_get_ns() ((u64)ktime_get())
#define ktime_get_raw() ktime_get()
#define ktime_get_raw_ns() ktime_get_ns()
#define ktime_add_ms(time, milliseconds) ((ktime_t)((time) + (milliseconds) * NSEC_PER_MSEC))
#define ktime_add_ns(time, nanoseconds) ((ktime_t)((time) + (nanoseconds)))
#define ktime_sub(later, earlier) ((later) - (earlier))
#define ktime_after(a, b) ((a) > (b))
#define ktime_before(a, b) ((a) < (b))

static inline int ktime_compare(ktime_t a, ktime_t b)
{
	return (a > b) - (a < b);
}
