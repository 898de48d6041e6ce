#pragma once

#include <linux/device.h>
#include <linux/iommu.h>

enum io_pgtable_fmt { ARM_MALI_LPAE };

struct iommu_flush_ops {
	void (*tlb_flush_all)(void *cookie);
	void (*tlb_flush_walk)(unsigned long address, size_t size, size_t granule, void *cookie);
};

struct io_pgtable_cfg {
	struct device *iommu_dev;
	const struct iommu_flush_ops *tlb;
	unsigned long pgsize_bitmap;
	unsigned int ias, oas; /* the bits of a virtual and of a physical address */
	bool coherent_walk;
	struct {
		u64 transtab, memattr;
	} arm_mali_lpae_cfg; /* out: what the MMU's registers must hold */
};

struct io_pgtable_ops {
	int (*map_pages)(struct io_pgtable_ops *ops, unsigned long address, phys_addr_t physical, size_t size,
			 size_t count, int rights, gfp_t flags, size_t *mapped);
	size_t (*unmap_pages)(struct io_pgtable_ops *ops, unsigned long address, size_t size, size_t count,
			      struct iommu_iotlb_gather *gather);
	phys_addr_t (*iova_to_phys)(struct io_pgtable_ops *ops, unsigned long address); /* 0 if unmapped */
};

struct io_pgtable_ops *alloc_io_pgtable_ops(enum io_pgtable_fmt format, struct io_pgtable_cfg *config,
					    void *cookie);
void free_io_pgtable_ops(struct io_pgtable_ops *ops);
