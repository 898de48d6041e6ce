/* Allocates and frees buffers of contiguous DMA memory, and has panfrost map them. */
#include <linux/sizes.h>

#include "glue.h"

struct buffer {
	struct panfrost_gem_object object;
	struct panfrost_gem_mapping mapping;
	void *cookie;
	unsigned long dma_attrs;
};

#define dma_address_of(buffer) sg_dma_address(&(buffer)->object.base.table.only)
#define size_of(buffer) sg_dma_len(&(buffer)->object.base.table.only)

static void destroy(struct kref *count)
{
	struct buffer *buffer = container_of(count, struct buffer, mapping.refcount);

	if (buffer->mapping.active)
		panfrost_mmu_unmap(&buffer->mapping);
	drm_mm_remove_node(&buffer->mapping.mmnode);
	if (buffer->cookie)
		dma_free_attrs(buffer->mapping.mmu->pfdev->dev, size_of(buffer), buffer->cookie,
			       dma_address_of(buffer), buffer->dma_attrs);
	kfree(buffer);
}

void panfrost_gem_mapping_put(struct panfrost_gem_mapping *mapping)
{
	if (mapping)
		kref_put(&mapping->refcount, destroy);
}

/* panfrost does not say when a page table could not be allocated. Each serves 2 MiB. */
static bool is_mapped(struct io_pgtable_ops *tables, u64 start, u64 size)
{
	for (u64 address = start; address < start + size; address = ALIGN(address + 1, SZ_2M))
		if (!tables->iova_to_phys(tables, address))
			return false;
	return true;
}

int glue_allocate(struct glue *glue, struct mali_allocation *request)
{
	struct panfrost_mmu *mmu = glue->user.mmu;
	u64 flags = request->flags, size = ALIGN(request->size, PAGE_SIZE);
	bool is_code = flags == MALI_MEM_CODE;
	struct buffer *buffer;

	if (!request->size || (flags && !is_code && flags != MALI_MEM_COMMANDS))
		return -EINVAL;
	buffer = size ? kzalloc(sizeof(*buffer), GFP_KERNEL) : NULL;
	if (!buffer)
		return -ENOMEM;
	if (drm_mm_insert_node_generic(&mmu->mm, &buffer->mapping.mmnode, size >> PAGE_SHIFT,
				       size < SZ_2M ? 1 : SZ_2M >> PAGE_SHIFT, is_code ? 0 : PANFROST_BO_NOEXEC)) {
		kfree(buffer);
		return -ENOMEM;
	}
	kref_init(&buffer->mapping.refcount);
	buffer->mapping.obj = &buffer->object;
	buffer->mapping.mmu = mmu;
	buffer->object.base.base = (struct drm_gem_object){ .dev = &glue->drm, .size = size };
	buffer->object.noexec = !is_code;
	size_of(buffer) = size;
	buffer->dma_attrs = DMA_ATTR_NO_KERNEL_MAPPING | (flags == MALI_MEM_COMMANDS ? DMA_ATTR_WRITE_COMBINE : 0);
	buffer->cookie = dma_alloc_attrs(glue->gpu.dev, size, &dma_address_of(buffer), GFP_KERNEL, buffer->dma_attrs);

	request->gpu_address = buffer->mapping.mmnode.start << PAGE_SHIFT;
	request->dma_address = dma_address_of(buffer);
	if (buffer->cookie && !panfrost_mmu_map(&buffer->mapping) &&
	    is_mapped(mmu->pgtbl_ops, request->gpu_address, size))
		return 0;
	panfrost_gem_mapping_put(&buffer->mapping);
	return -ENOMEM;
}

int glue_free(struct glue *glue, u64 gpu_address)
{
	struct drm_mm_node *node;

	drm_mm_for_each_node(node, &glue->user.mmu->mm) {
		if (node->start << PAGE_SHIFT == gpu_address) {
			panfrost_gem_mapping_put(drm_mm_node_to_panfrost_mapping(node));
			return 0;
		}
	}
	return -EINVAL;
}

void glue_free_all(struct glue *glue)
{
	struct drm_mm_node *node, *next;

	list_for_each_entry_safe(node, next, &glue->user.mmu->mm.nodes, link)
		panfrost_gem_mapping_put(drm_mm_node_to_panfrost_mapping(node));
}
