#pragma once

#include <linux/delay.h>
#include <linux/errno.h>
#include <linux/io.h>
#include <linux/ktime.h>

/*
 * Reads into `value` until `condition` holds, and gives 0; or -ETIMEDOUT once `timeout_us` have passed,
 * unless that is 0. The last read comes after the deadline, so a late thread reports no false time-out.
 */
#define __poll_timeout(read, address, value, condition, pause, timeout_us)        \
	({                                                                        \
		u64 __limit_us = (timeout_us);                                    \
		ktime_t __deadline = ktime_add_us(ktime_get(), __limit_us);       \
		for (;;) {                                                        \
			(value) = read(address);                                  \
			if (condition)                                            \
				break;                                            \
			if (__limit_us && ktime_get() > __deadline) {             \
				(value) = read(address);                          \
				break;                                            \
			}                                                         \
			pause;                                                    \
		}                                                                 \
		(condition) ? 0 : -ETIMEDOUT;                                     \
	})

#define readx_poll_timeout(read, address, value, condition, sleep_us, timeout_us) \
	__poll_timeout(read, address, value, condition,                           \
		       if (sleep_us) usleep_range((sleep_us) / 4 + 1, sleep_us), timeout_us)

#define readx_poll_timeout_atomic(read, address, value, condition, delay_us, timeout_us) \
	__poll_timeout(read, address, value, condition, if (delay_us) udelay(delay_us), timeout_us)

#define readl_poll_timeout(...) readx_poll_timeout(readl, __VA_ARGS__)
#define readl_poll_timeout_atomic(...) readx_poll_timeout_atomic(readl, __VA_ARGS__)
#define readl_relaxed_poll_timeout(...) readx_poll_timeout(readl_relaxed, __VA_ARGS__)
#define readl_relaxed_poll_timeout_atomic(...) readx_poll_timeout_atomic(readl_relaxed, __VA_ARGS__)
