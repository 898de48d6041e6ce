#pragma once

#include <linux/device.h>

/* Power stays on from probe to removal, so a device is always awake and in use. */
static inline int __pm_awake(struct device *dev)
{
	return 1;
}

#define pm_runtime_active(dev) __pm_awake(dev)
#define pm_runtime_get_if_in_use(dev) __pm_awake(dev)
#define pm_runtime_get_sync(dev) __pm_awake(dev)
#define pm_runtime_get_noresume(dev) ((void)(dev))
#define pm_runtime_mark_last_busy(dev) ((void)(dev))
#define pm_runtime_put(dev) __already_so(dev)
#define pm_runtime_put_sync(dev) __already_so(dev)
#define pm_runtime_put_sync_autosuspend(dev) __already_so(dev)
#define pm_runtime_put_autosuspend(dev) __already_so(dev)
#define pm_runtime_put_noidle(dev) ((void)(dev))
#define pm_runtime_resume_and_get(dev) __already_so(dev)
#define pm_runtime_set_active(dev) __already_so(dev)
#define pm_runtime_set_suspended(dev) __already_so(dev)
#define devm_pm_runtime_enable(dev) __already_so(dev)
#define pm_runtime_enable(dev) ((void)(dev))
#define pm_runtime_disable(dev) ((void)(dev))
#define pm_runtime_use_autosuspend(dev) ((void)(dev))
#define pm_runtime_dont_use_autosuspend(dev) ((void)(dev))
#define pm_runtime_set_autosuspend_delay(dev, milliseconds) ((void)(dev), (void)(milliseconds))

/* For a driver's table of operations. */
#define pm_runtime_force_suspend __pm_awake
#define pm_runtime_force_resume __pm_awake
