#pragma once

#include <linux/device.h>

struct of_device_id {
	const char *compatible;
	const void *data;
};

bool of_property_read_bool(const struct device_node *node, const char *name);

/* Leaves `value` alone on failure. */
int of_property_read_u32(const struct device_node *node, const char *name, u32 *value);

/* Returns the index of `string` in a list of strings, or a negative error. */
int of_property_match_string(const struct device_node *node, const char *name, const char *string);

#define of_match_ptr(table) (table)
#define of_device_is_compatible(node, name) (of_property_match_string(node, "compatible", name) >= 0)

/* Returns the `data` of the entry by which the driver is bound. */
const void *of_device_get_match_data(const struct device *dev);
#define device_get_match_data of_device_get_match_data
