#pragma once

#include <linux/atomic.h>
#include <linux/kernel.h>
#include <linux/ktime.h>
#include <linux/mutex.h>
#include <linux/pm.h>
#include <linux/slab.h>
#include <linux/spinlock.h>
#include <linux/string.h>

struct device_node;
struct of_device_id;

struct device {
	struct device_node *of_node;
	void *driver_data;
};

struct device_driver {
	const char *name;
	const struct of_device_id *of_match_table;
	const struct dev_pm_ops *pm;
	void *owner;
};

#define __DEVICE_NAME "gpu"

#define dev_get_drvdata(dev) ((dev)->driver_data)
#define dev_set_drvdata(dev, data) ((void)((dev)->driver_data = (data)))
#define dev_name(dev) ((void)(dev), __DEVICE_NAME)
#define dev_driver_string(dev) ((void)(dev), KBUILD_MODNAME)
#define dev_of_node(dev) ((dev)->of_node)

/* Returns success for a request that is always satisfied here, such as enabling a clock. */
static inline int __already_so(const void *subject)
{
	return 0;
}

/* There is one device, so a message need not name it. */
#define dev_err(dev, ...) ((void)(dev), pr_err(__VA_ARGS__))
#define dev_warn(dev, ...) ((void)(dev), pr_warn(__VA_ARGS__))
#define dev_info(dev, ...) ((void)(dev), pr_info(__VA_ARGS__))
#define dev_dbg(dev, ...) ((void)(dev), pr_debug(__VA_ARGS__))
#define dev_WARN(...) dev_warn(__VA_ARGS__)
#define dev_crit dev_err
#define dev_notice dev_info
#define dev_err_ratelimited dev_err
#define dev_warn_ratelimited dev_warn
#define dev_err_probe(dev, error, ...) (dev_err(dev, __VA_ARGS__), (int)(error))
#define dev_info_once(dev, ...)                     \
	do {                                        \
		static bool __said;                 \
		if (!__said)                        \
			dev_info(dev, __VA_ARGS__); \
		__said = true;                      \
	} while (0)

/* The memory lasts until the kernel halts. */
#define devm_kzalloc(dev, size, flags) ((void)(dev), kzalloc(size, flags))
#define devm_kmalloc devm_kzalloc
#define devm_kcalloc(dev, count, size, flags) ((void)(dev), kcalloc(count, size, flags))

#ifndef KBUILD_MODNAME
#define KBUILD_MODNAME "driver"
#endif
