/* Maps the GPU's registers for the driver, and passes each access on to the machine (machine.py). */
#include <linux/err.h>
#include <linux/io.h>
#include <linux/platform_device.h>

#include "internal.h"

/* This is the same in every run, and beyond user space, so that only the accessors can reach a register. */
#define WINDOW_ADDRESS 0xffff800010000000UL

static u64 window_size;

void io_init(u64 size)
{
	window_size = size;
}

void __iomem *devm_platform_ioremap_resource(struct platform_device *pdev, unsigned int index)
{
	return index ? ERR_PTR(-EINVAL) : (void __iomem *)WINDOW_ADDRESS;
}

const void *host_register_address(uint64_t offset)
{
	return (const void *)(WINDOW_ADDRESS + offset);
}

uint32_t host_register_offset(const volatile void *address)
{
	uintptr_t offset = (uintptr_t)address - WINDOW_ADDRESS;

	if (offset >= window_size || !IS_ALIGNED(offset, sizeof(u32)))
		panic("there is no register at offset %#lx of the GPU's window", offset);
	return offset;
}

u32 readl(const volatile void __iomem *address)
{
	return host_request(HOST_READ, host_register_offset(address), 0, 0);
}

void writel(u32 value, volatile void __iomem *address)
{
	host_request(HOST_WRITE, host_register_offset(address), value, 0);
}

u32 readl_relaxed(const volatile void __iomem *address)
{
	return readl(address);
}

void writel_relaxed(u32 value, volatile void __iomem *address)
{
	writel(value, address);
}

u32 __raw_readl(const volatile void __iomem *address) __attribute__((alias("readl")));
void __raw_writel(u32 value, volatile void __iomem *address) __attribute__((alias("writel")));
