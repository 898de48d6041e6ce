#pragma once

#include <linux/device.h>

/* The device's clocks run from boot at one rate, so a handle need not say which it is. */
struct clk;

#define __CLK_RATE_HZ 1000000000UL

static inline struct clk *devm_clk_get(struct device *dev, const char *name)
{
	return (struct clk *)dev;
}

#define devm_clk_get_optional devm_clk_get
#define devm_clk_get_enabled devm_clk_get
#define devm_clk_get_optional_enabled devm_clk_get
#define clk_get devm_clk_get

#define clk_get_rate(clock) ((void)(clock), __CLK_RATE_HZ)
#define clk_prepare(clock) __already_so(clock)
#define clk_enable(clock) __already_so(clock)
#define clk_prepare_enable(clock) __already_so(clock)
#define clk_disable(clock) ((void)(clock))
#define clk_unprepare(clock) ((void)(clock))
#define clk_disable_unprepare(clock) ((void)(clock))
#define clk_put(clock) ((void)(clock))
