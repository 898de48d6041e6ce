#pragma once

#include <linux/device.h>

/* The device has no reset line: a driver that needs one is refused it, and one that can do without gets NULL. */
struct reset_control;

#define __no_reset(dev, result) ((void)(dev), (struct reset_control *)(result))
#define devm_reset_control_get(dev, name) __no_reset(dev, ERR_PTR(-ENOENT))
#define devm_reset_control_get_exclusive devm_reset_control_get
#define devm_reset_control_get_shared devm_reset_control_get
#define devm_reset_control_get_optional(dev, name) __no_reset(dev, NULL)
#define devm_reset_control_get_optional_exclusive devm_reset_control_get_optional
#define devm_reset_control_get_optional_shared devm_reset_control_get_optional
#define devm_reset_control_array_get_optional_exclusive(dev) __no_reset(dev, NULL)

#define reset_control_assert(line) __already_so(line)
#define reset_control_deassert(line) __already_so(line)
#define reset_control_reset(line) __already_so(line)
