/* The kernel's clock. It knows nothing of real time, so a slow link to the GPU trips no time-out. */
#include <linux/delay.h>
#include <linux/ktime.h>

#include "internal.h"

static u64 now_ns;

uint64_t host_clock_ns(void)
{
	return now_ns;
}

void host_clock_skip(uint64_t nanoseconds)
{
	now_ns += nanoseconds;
}

void clock_jump_to(u64 time_ns)
{
	now_ns = time_ns;
}

ktime_t ktime_get(void)
{
	now_ns += NSEC_PER_USEC;
	return now_ns;
}

void udelay(unsigned long microseconds)
{
	host_request(HOST_DELAY, microseconds, 0, 0);
	now_ns += microseconds * NSEC_PER_USEC;
}

void ndelay(unsigned long nanoseconds)
{
	udelay(DIV_ROUND_UP(nanoseconds, NSEC_PER_USEC));
}

void usleep_range(unsigned long least_us, unsigned long most_us)
{
	might_sleep();
	udelay(least_us);
}

void msleep(unsigned int milliseconds)
{
	might_sleep();
	udelay(milliseconds * USEC_PER_MSEC);
}
