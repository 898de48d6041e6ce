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
#define pm_runtime_put(dev) ((void)(dev))
#define pm_runtime_put_autosuspend(dev) ((void)(dev))
#define pm_runtime_put_noidle(dev) ((void)(dev))
