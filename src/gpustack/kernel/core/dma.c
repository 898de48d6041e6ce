/* Linux's DMA API, for memory that the GPU can reach. The machine (machine.py) does the allocating. */
#include <linux/dma-mapping.h>

#include "internal.h"

#define UNMAPPED_COOKIE ((void *)16)

static u64 physical_base, physical_size;
static uintptr_t cpu_base;
static bool device_owns_memory;

void dma_init(u64 base, u64 size, uintptr_t cpu_address)
{
	physical_base = base;
	physical_size = size;
	cpu_base = cpu_address;
}

bool host_is_dma(const void *address)
{
	return (uintptr_t)address - cpu_base < physical_size;
}

static void check_cpu_owns_memory(const char *what)
{
	if (device_owns_memory)
		panic("DMA memory is %s while the device owns it", what);
}

void *dma_alloc_attrs(struct device *dev, size_t size, dma_addr_t *handle, gfp_t flags, unsigned long attrs)
{
	bool mapped = !(attrs & DMA_ATTR_NO_KERNEL_MAPPING);
	u64 address;

	check_cpu_owns_memory("allocated");
	address = host_request(HOST_DMA_ALLOCATE, size, mapped, !!(attrs & DMA_ATTR_WRITE_COMBINE));
	if (address == HOST_FAILED)
		return NULL;
	*handle = address;
	return mapped ? (void *)(cpu_base + (uintptr_t)(address - physical_base)) : UNMAPPED_COOKIE;
}

void dma_free_attrs(struct device *dev, size_t size, void *cpu_address, dma_addr_t handle,
		    unsigned long attrs)
{
	check_cpu_owns_memory("freed");
	if (host_request(HOST_DMA_FREE, handle, 0, 0) == HOST_FAILED)
		panic("DMA memory at %#llx is freed, but was not allocated", handle);
}

void dma_sync_single_for_device(struct device *dev, dma_addr_t handle, size_t size,
				enum dma_data_direction direction)
{
	check_cpu_owns_memory("handed over");
	device_owns_memory = true;
	host_request(HOST_DMA_TO_DEVICE, 0, 0, 0);
}

void dma_sync_single_for_cpu(struct device *dev, dma_addr_t handle, size_t size,
			     enum dma_data_direction direction)
{
	if (!device_owns_memory)
		panic("DMA memory is taken back while the CPU owns it");
	device_owns_memory = false;
	host_request(HOST_DMA_TO_CPU, 0, 0, 0);
}
