/* Linux's platform bus, with the GPU as its one device: reads the device tree, and binds the driver. */
#include <linux/of.h>
#include <linux/platform_device.h>
#include <linux/string.h>

#include "internal.h"

#define LONGEST_PROPERTY 256

static struct platform_device device = { .name = __DEVICE_NAME };
static struct platform_driver *bound_driver;
static const struct of_device_id *match;

/* Returns the property's whole length, even if less of it fits. */
static int read_property(const char *name, void *buffer, size_t capacity)
{
	u64 length = host_request(HOST_PROPERTY, name, buffer, capacity);

	return length == HOST_FAILED ? -EINVAL : (int)length;
}

bool of_property_read_bool(const struct device_node *node, const char *name)
{
	char unused;

	return read_property(name, &unused, 0) >= 0;
}

int of_property_read_u32(const struct device_node *node, const char *name, u32 *value)
{
	u32 cell;
	int length = read_property(name, &cell, sizeof(cell));

	if (length != sizeof(cell))
		return length < 0 ? length : -EOVERFLOW;
	*value = cell;
	return 0;
}

int of_property_match_string(const struct device_node *node, const char *name, const char *string)
{
	char list[LONGEST_PROPERTY + 1] = "";
	int length = read_property(name, list, LONGEST_PROPERTY);

	if (length < 0 || length > LONGEST_PROPERTY)
		return length < 0 ? length : -EOVERFLOW;
	for (int offset = 0, index = 0; offset < length; offset += strlen(list + offset) + 1, index++)
		if (!strcmp(list + offset, string))
			return index;
	return -ENOENT;
}

int platform_get_irq_byname(struct platform_device *pdev, const char *name)
{
	int line = of_property_match_string(NULL, "interrupt-names", name);

	return line < 0 ? -ENXIO : line + 1;
}

int platform_get_irq(struct platform_device *pdev, unsigned int index)
{
	char names[LONGEST_PROPERTY];
	int length = read_property("interrupt-names", names, sizeof(names));
	unsigned int count = 0;

	for (int offset = 0; offset < min(length, LONGEST_PROPERTY); offset++)
		count += !names[offset];
	return index < count ? (int)index + 1 : -ENXIO;
}

/* A device lists its most specific name first. */
static const struct of_device_id *best_match(const struct of_device_id *id)
{
	const struct of_device_id *best = NULL;
	int best_rank = INT_MAX;

	for (; id && id->compatible; id++) {
		int rank = of_property_match_string(NULL, "compatible", id->compatible);

		if (rank >= 0 && rank < best_rank) {
			best = id;
			best_rank = rank;
		}
	}
	return best;
}

const void *of_device_get_match_data(const struct device *dev)
{
	return match ? match->data : NULL;
}

int platform_driver_register(struct platform_driver *driver)
{
	int error;

	if (bound_driver)
		return -EBUSY;
	match = best_match(driver->driver.of_match_table);
	if (!match)
		return -ENODEV;
	error = driver->probe(&device);
	if (error)
		interrupts_free_managed();
	else
		bound_driver = driver;
	return error;
}

void platform_driver_unregister(struct platform_driver *driver)
{
	if (driver != bound_driver)
		return;
	if (driver->remove)
		driver->remove(&device);
	interrupts_free_managed();
	bound_driver = NULL;
}
