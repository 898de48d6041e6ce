#pragma once

#include <linux/io.h>

static inline u64 lo_hi_readq(const volatile void __iomem *address)
{
	u64 low = readl(address);

	return (u64)readl(address + 4) << 32 | low;
}

static inline void lo_hi_writeq(u64 value, volatile void __iomem *address)
{
	writel(value, address);
	writel(value >> 32, address + 4);
}

#define readq lo_hi_readq
#define writeq lo_hi_writeq
