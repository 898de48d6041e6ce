#pragma once

#include <linux/device.h>
#include <linux/slab.h>

#define DMA_ATTR_WRITE_COMBINE (1UL << 2)
#define DMA_ATTR_NO_KERNEL_MAPPING (1UL << 4)

/* All DMA memory is in one range, which the device was built to reach. */
#define DMA_BIT_MASK(bits) GENMASK_ULL((bits) - 1, 0)
#define dma_set_mask_and_coherent(dev, mask) ((void)(mask), 0)
#define dma_set_max_seg_size(dev, size) ((void)(size))

enum dma_data_direction { DMA_BIDIRECTIONAL, DMA_TO_DEVICE, DMA_FROM_DEVICE };

/*
 * Returns zeroed, physically contiguous memory, aligned to 2 MiB if it is that large, or NULL if there is
 * no room. With DMA_ATTR_NO_KERNEL_MAPPING the result is only a cookie for dma_free_attrs.
 */
void *dma_alloc_attrs(struct device *dev, size_t size, dma_addr_t *handle, gfp_t flags, unsigned long attrs);
void dma_free_attrs(struct device *dev, size_t size, void *cpu_address, dma_addr_t handle,
		    unsigned long attrs);

/* These hand over all DMA memory, whatever range they name, and must alternate. */
void dma_sync_single_for_device(struct device *dev, dma_addr_t handle, size_t size,
				enum dma_data_direction direction);
void dma_sync_single_for_cpu(struct device *dev, dma_addr_t handle, size_t size,
			     enum dma_data_direction direction);
