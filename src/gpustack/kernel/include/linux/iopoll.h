#pragma once

#include <linux/delay.h>
#include <linux/errno.h>
#include <linux/io.h>
#include <linux/ktime.h>

/*
 * Reads into `value` until `condition` holds, and returns 0; or -ETIMEDOUT once `timeout_us` have passed,
 * unless that is 0. The last read comes after the deadline, so a late thread reports no false time-out.
 */
#define __poll_timeout(reading, value, condition, pause, timeout_us, pause_first) \
	({                                                                        \
		u64 __limit_us = (timeout_us);                                    \
		ktime_t __deadline = ktime_add_us(ktime_get(), __limit_us);       \
		if (pause_first)                                                  \
			pause;                                                    \
		for (;;) {                                                        \
			(value) = reading;                                        \
			if (condition)                                            \
				break;                                            \
			if (__limit_us && ktime_get() > __deadline) {             \
				(value) = reading;                                \
				break;                                            \
			}                                                         \
			pause;                                                    \
		}                                                                 \
		(condition) ? 0 : -ETIMEDOUT;                                     \
	})

#define read_poll_timeout(read, value, condition, sleep_us, timeout_us, sleep_first, ...) \
	__poll_timeout(read(__VA_ARGS__), value, condition,                               \
		       if (sleep_us) usleep_range((sleep_us) / 4 + 1, sleep_us), timeout_us, sleep_first)

#define read_poll_timeout_atomic(read, value, condition, delay_us, timeout_us, delay_first, ...) \
	__poll_timeout(read(__VA_ARGS__), value, condition, if (delay_us) udelay(delay_us), timeout_us, delay_first)

#define readx_poll_timeout(read, address, ...) read_poll_timeout(read, __VA_ARGS__, false, address)
#define readx_poll_timeout_atomic(read, address, ...) read_poll_timeout_atomic(read, __VA_ARGS__, false, address)

#define readl_poll_timeout(...) readx_poll_timeout(readl, __VA_ARGS__)
#define readl_poll_timeout_atomic(...) readx_poll_timeout_atomic(readl, __VA_ARGS__)
#define readl_relaxed_poll_timeout(...) readx_poll_timeout(readl_relaxed, __VA_ARGS__)
#define readl_relaxed_poll_timeout_atomic(...) readx_poll_timeout_atomic(readl_relaxed, __VA_ARGS__)

/* Registers have 32 bits, so these stop the driver, and say why. */
#define readb_poll_timeout(...) readx_poll_timeout(readb, __VA_ARGS__)
#define readb_poll_timeout_atomic(...) readx_poll_timeout_atomic(readb, __VA_ARGS__)
#define readw_poll_timeout(...) readx_poll_timeout(readw, __VA_ARGS__)
#define readw_poll_timeout_atomic(...) readx_poll_timeout_atomic(readw, __VA_ARGS__)

/* These need <linux/io-64-nonatomic-lo-hi.h>. */
#define readq_poll_timeout(...) readx_poll_timeout(readq, __VA_ARGS__)
#define readq_poll_timeout_atomic(...) readx_poll_timeout_atomic(readq, __VA_ARGS__)
