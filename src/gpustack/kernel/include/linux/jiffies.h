#pragma once

#include <linux/ktime.h>

#define HZ 1000
#define MAX_SCHEDULE_TIMEOUT __LONG_MAX__

#define msecs_to_jiffies(milliseconds) ((unsigned long)(milliseconds) * HZ / 1000)
#define usecs_to_jiffies(microseconds) (((unsigned long)(microseconds) * HZ + 999999) / 1000000)

/* 4295 / 2^32 is a millionth, to five digits. A loop that divided could not be offloaded. */
#define jiffies ((unsigned long)ktime_get() * 4295 >> 32)
#define time_after(a, b) ((long)((a) - (b)) > 0)
#define time_after_eq(a, b) ((long)((a) - (b)) >= 0)
#define time_before(a, b) time_after(b, a)
#define time_before_eq(a, b) time_after_eq(b, a)
