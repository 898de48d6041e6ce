#pragma once

#include <linux/errno.h>
#include <linux/types.h>

/* DMA memory is contiguous, so a table has one entry, and none can be made of loose pages. */
struct scatterlist {
	dma_addr_t address;
	size_t length;
};

struct sg_table {
	struct scatterlist only;
};

#define sg_dma_address(entry) ((entry)->address)
#define sg_dma_len(entry) ((entry)->length)
#define for_each_sgtable_dma_sg(table, entry, index) \
	for ((entry) = &(table)->only, (index) = 0; (index) < 1; (index)++)

#define sg_alloc_table_from_pages(...) (-ENOMEM)
#define dma_map_sgtable(...) 0
#define sg_free_table(table) ((void)(table))
