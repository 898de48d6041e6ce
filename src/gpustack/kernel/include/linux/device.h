#pragma once

#include <linux/kernel.h>
#include <linux/ktime.h>
#include <linux/slab.h>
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
};

/* There is one device, so a message need not name it. */
#define dev_err(dev, ...) ((void)(dev), pr_err(__VA_ARGS__))
#define dev_warn(dev, ...) ((void)(dev), pr_warn(__VA_ARGS__))
#define dev_info(dev, ...) ((void)(dev), pr_info(__VA_ARGS__))
#define dev_dbg(dev, ...) ((void)(dev), pr_debug(__VA_ARGS__))
#define dev_WARN(...) dev_warn(__VA_ARGS__)
#define dev_info_once(dev, ...)                     \
	do {                                        \
		static bool __said;                 \
		if (!__said)                        \
			dev_info(dev, __VA_ARGS__); \
		__said = true;                      \
	} while (0)

/* The memory lasts until the kernel halts. */
#define devm_kzalloc(dev, size, flags) ((void)(dev), kzalloc(size, flags))

#ifndef KBUILD_MODNAME
#define KBUILD_MODNAME "driver"
#endif
