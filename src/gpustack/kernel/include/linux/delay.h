#pragma once

#include <linux/jiffies.h>
#include <linux/kernel.h>

/* A delay lasts whole microseconds, and lets no other thread run: not even one that "sleeps". */
void ndelay(unsigned long nanoseconds);
void udelay(unsigned long microseconds);
void usleep_range(unsigned long least_us, unsigned long most_us); /* takes the least */
void msleep(unsigned int milliseconds);

#define mdelay(milliseconds) udelay((milliseconds) * USEC_PER_MSEC)
#define fsleep(microseconds) udelay(microseconds)
