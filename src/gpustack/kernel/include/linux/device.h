#pragma once

#include <linux/kernel.h>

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
