#pragma once

#include <linux/types.h>

#define NSEC_PER_USEC 1000L
#define NSEC_PER_MSEC 1000000L
#define USEC_PER_MSEC 1000L

typedef s64 ktime_t;

/* Each call takes a microsecond, so that a loop which only watches the clock ends. */
ktime_t ktime_get(void);

#define ktime_add_us(time, microseconds) ((ktime_t)((time) + (microseconds) * NSEC_PER_USEC))
#define ktime_to_us(time) ((time) / NSEC_PER_USEC)
