#pragma once

#include <linux/types.h>

u32 readl(const volatile void __iomem *address);
u32 readl_relaxed(const volatile void __iomem *address);
void writel(u32 value, volatile void __iomem *address);
void writel_relaxed(u32 value, volatile void __iomem *address);
