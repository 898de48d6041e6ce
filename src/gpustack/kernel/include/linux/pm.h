#pragma once

struct device;

/* Power stays on, so none of these is ever called. */
struct dev_pm_ops {
	int (*suspend)(struct device *dev), (*resume)(struct device *dev);
	int (*runtime_suspend)(struct device *dev), (*runtime_resume)(struct device *dev);
	int (*runtime_idle)(struct device *dev);
};

#define SYSTEM_SLEEP_PM_OPS(down, up) .suspend = (down), .resume = (up),
#define RUNTIME_PM_OPS(down, up, idle) .runtime_suspend = (down), .runtime_resume = (up), .runtime_idle = (idle),
#define SET_SYSTEM_SLEEP_PM_OPS SYSTEM_SLEEP_PM_OPS
#define SET_RUNTIME_PM_OPS RUNTIME_PM_OPS
#define SIMPLE_DEV_PM_OPS(name, down, up) const struct dev_pm_ops name = { SYSTEM_SLEEP_PM_OPS(down, up) }
#define DEFINE_SIMPLE_DEV_PM_OPS SIMPLE_DEV_PM_OPS
#define pm_ptr(operations) (operations)
#define pm_sleep_ptr(operations) (operations)
