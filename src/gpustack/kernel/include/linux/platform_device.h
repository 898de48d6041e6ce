#pragma once

#include <linux/device.h>
#include <linux/io.h>
#include <linux/of.h>

#define IORESOURCE_MEM 0x200

struct resource;

struct platform_device {
	const char *name;
	struct device dev;
};

struct platform_driver {
	int (*probe)(struct platform_device *pdev);
	int (*remove)(struct platform_device *pdev);
	struct device_driver driver;
};

/* Probes at once, and returns the probe's result. */
int platform_driver_register(struct platform_driver *driver);
void platform_driver_unregister(struct platform_driver *driver);

#define module_platform_driver(driver)                       \
	int init_module(void)                                \
	{                                                    \
		return platform_driver_register(&(driver));  \
	}                                                    \
	void cleanup_module(void)                            \
	{                                                    \
		platform_driver_unregister(&(driver));       \
	}

#define to_platform_device(device) container_of(device, struct platform_device, dev)
#define platform_set_drvdata(pdev, data) ((void)((pdev)->dev.driver_data = (data)))
#define platform_get_drvdata(pdev) ((pdev)->dev.driver_data)

/* Resource 0 is the GPU's register window. There is one device, so `pdev` may be NULL. */
void __iomem *devm_platform_ioremap_resource(struct platform_device *pdev, unsigned int index);
int platform_get_irq_byname(struct platform_device *pdev, const char *name);
int platform_get_irq(struct platform_device *pdev, unsigned int index);

/* A resource is its mapping, so a driver can only hand it on. */
static inline struct resource *platform_get_resource(struct platform_device *pdev, unsigned int type,
						     unsigned int index)
{
	return type == IORESOURCE_MEM && !index ? devm_platform_ioremap_resource(pdev, 0) : NULL;
}

static inline void __iomem *devm_ioremap_resource(struct device *dev, struct resource *resource)
{
	return resource ?: ERR_PTR(-EINVAL);
}
