#pragma once

#include <linux/kernel.h>

u32 readl(const volatile void __iomem *address);
u32 readl_relaxed(const volatile void __iomem *address);
u32 __raw_readl(const volatile void __iomem *address);
void writel(u32 value, volatile void __iomem *address);
void writel_relaxed(u32 value, volatile void __iomem *address);
void __raw_writel(u32 value, volatile void __iomem *address);

#define ioread32(address) readl(address)
#define iowrite32(value, address) writel(value, address)

/* Only the rewriter implements these. Registers have 32 bits, so any other access stops the driver. */
u8 readb(const volatile void __iomem *address);
u16 readw(const volatile void __iomem *address);
u64 readq(const volatile void __iomem *address);
void writeb(u8 value, volatile void __iomem *address);
void writew(u16 value, volatile void __iomem *address);
void writeq(u64 value, volatile void __iomem *address);
void memcpy_fromio(void *to, const volatile void __iomem *from, size_t size);
void memcpy_toio(volatile void __iomem *to, const void *from, size_t size);
