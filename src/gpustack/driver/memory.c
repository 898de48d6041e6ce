/* Allocates and frees regions. A region is contiguous DMA memory, mapped at a GPU address of its own. */
#include <linux/slab.h>

#include "mali.h"

#define FIRST_ADDRESS BIT_ULL(32) /* a pointer that was cut to 32 bits faults */

static u64 address_limit(const struct mali_device *mali)
{
	u32 bits = MMU_FEATURES_VA_BITS(mali->features.mmu);

	return BIT_ULL(bits < MALI_SPACE_BITS ? bits : MALI_SPACE_BITS);
}

/* Picks the first address that fits, with a guard page after it. Returns the link to insert at, or NULL. */
static struct mali_region **place(struct mali_device *mali, struct mali_region *region)
{
	u64 alignment = region->size >= MALI_BLOCK_SIZE ? MALI_BLOCK_SIZE : PAGE_SIZE;
	struct mali_region **link = &mali->mmu.regions;
	u64 address = FIRST_ADDRESS;

	while (*link && address + region->size + PAGE_SIZE > (*link)->gpu_address) {
		address = ALIGN((*link)->gpu_address + (*link)->size + PAGE_SIZE, alignment);
		link = &(*link)->next;
	}
	region->gpu_address = address;
	return address + region->size <= address_limit(mali) ? link : NULL;
}

static int remove_region(struct mali_device *mali, struct mali_region **link)
{
	struct mali_region *region = *link;
	int error;

	*link = region->next;
	mali_table_unmap(mali, region);
	error = mali_mmu_flush(mali, region, AS_COMMAND_FLUSH_MEM);
	dma_free_attrs(mali->dev, region->size, region->cookie, region->dma_address, region->dma_attrs);
	kfree(region);
	return error;
}

int mali_memory_allocate(struct mali_device *mali, struct mali_allocation *request)
{
	struct mali_region *region, **link;
	u64 flags = request->flags;
	int error;

	if (!request->size || (flags && flags != MALI_MEM_CODE && flags != MALI_MEM_COMMANDS))
		return -EINVAL;
	if (request->size > address_limit(mali))
		return -ENOMEM;
	region = kzalloc(sizeof(*region), GFP_KERNEL);
	if (!region)
		return -ENOMEM;
	region->size = ALIGN(request->size, PAGE_SIZE);
	region->dma_attrs = DMA_ATTR_NO_KERNEL_MAPPING;
	if (flags & MALI_MEM_COMMANDS)
		region->dma_attrs |= DMA_ATTR_WRITE_COMBINE;
	link = place(mali, region);
	if (link)
		region->cookie = dma_alloc_attrs(mali->dev, region->size, &region->dma_address, GFP_KERNEL,
						 region->dma_attrs);
	if (!region->cookie) {
		kfree(region);
		return -ENOMEM;
	}
	region->next = *link;
	*link = region;

	error = mali_table_map(mali, region, flags);
	if (!error)
		error = mali_mmu_flush(mali, region, AS_COMMAND_FLUSH_PT);
	if (error) {
		remove_region(mali, link);
		return error;
	}
	request->gpu_address = region->gpu_address;
	request->dma_address = region->dma_address;
	return 0;
}

int mali_memory_free(struct mali_device *mali, u64 gpu_address)
{
	struct mali_region **link = &mali->mmu.regions;

	while (*link && (*link)->gpu_address != gpu_address)
		link = &(*link)->next;
	return *link ? remove_region(mali, link) : -EINVAL;
}
