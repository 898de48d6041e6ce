/*
 * Page tables in Mali's legacy format: four levels, with pages of 4 KiB and blocks of 2 MiB.
 * Each table has a copy in kernel memory, so nothing is read back from what the GPU can reach.
 */
#include <linux/dma-mapping.h>
#include <linux/io-pgtable.h>
#include <linux/sizes.h>

#define ENTRIES 512
#define INDEX_BITS 9
#define ROOT_SHIFT 39
#define ADDRESS_BITS GENMASK_ULL(39, 12)

#define ENTRY_LEAF 0x1
#define ENTRY_TABLE 0x3
#define ENTRY_READABLE BIT_ULL(6)
#define ENTRY_WRITABLE BIT_ULL(7)
#define ENTRY_OUTER_SHAREABLE BIT_ULL(9)
#define ENTRY_EXECUTE_NEVER GENMASK_ULL(54, 53)

#define ROOT_WALKED_THROUGH_CACHE 0x7
#define MEMORY_ATTRIBUTES 0x888d88

struct table {
	u64 *shared;
	dma_addr_t address;
	unsigned int used;
	u64 entries[ENTRIES];
	struct table *children[ENTRIES];
};

struct space {
	struct io_pgtable_ops ops;
	struct io_pgtable_cfg config;
	void *cookie;
	struct table *root;
};

#define space_of(pointer) container_of(pointer, struct space, ops)
#define index_at(address, shift) ((address) >> (shift) & (ENTRIES - 1))

static struct table *create_table(struct space *space)
{
	struct table *table = kzalloc(sizeof(*table), GFP_KERNEL);

	if (!table)
		return NULL;
	table->shared = dma_alloc_attrs(space->config.iommu_dev, PAGE_SIZE, &table->address, GFP_KERNEL, 0);
	if (table->shared)
		return table;
	kfree(table);
	return NULL;
}

static void destroy_table(struct space *space, struct table *table)
{
	for (unsigned int index = 0; index < ENTRIES; index++)
		if (table->children[index])
			destroy_table(space, table->children[index]);
	dma_free_attrs(space->config.iommu_dev, PAGE_SIZE, table->shared, table->address, 0);
	kfree(table);
}

static void set_entry(struct table *table, unsigned int index, u64 entry, struct table *child)
{
	table->used += !!entry - !!table->entries[index];
	table->shared[index] = entry;
	table->entries[index] = entry;
	table->children[index] = child;
}

static int map_one(struct space *space, u64 address, size_t size, u64 leaf)
{
	struct table *table = space->root;

	for (int shift = ROOT_SHIFT;; shift -= INDEX_BITS) {
		unsigned int index = index_at(address, shift);
		struct table *child = table->children[index];
		bool arrived = size == BIT_ULL(shift);

		if (table->entries[index] && (arrived || !child))
			return -EEXIST;
		if (arrived) {
			set_entry(table, index, leaf, NULL);
			return 0;
		}
		if (!child) {
			child = create_table(space);
			if (!child)
				return -ENOMEM;
			set_entry(table, index, child->address | ENTRY_TABLE, child);
		}
		table = child;
	}
}

static int map_pages(struct io_pgtable_ops *ops, unsigned long address, phys_addr_t physical, size_t size,
		     size_t count, int rights, gfp_t flags, size_t *mapped)
{
	u64 bits = ENTRY_LEAF | ENTRY_OUTER_SHAREABLE | (rights & IOMMU_READ ? ENTRY_READABLE : 0) |
		   (rights & IOMMU_WRITE ? ENTRY_WRITABLE : 0) | (rights & IOMMU_NOEXEC ? ENTRY_EXECUTE_NEVER : 0);

	if ((size != SZ_4K && size != SZ_2M) || !IS_ALIGNED(address | physical, size))
		return -EINVAL;
	for (size_t offset = 0; offset < size * count; offset += size) {
		int error = map_one(space_of(ops), address + offset, size, (physical + offset) | bits);

		if (error)
			return error;
		*mapped += size;
	}
	return 0;
}

/* Unmaps whole entries only. A table left empty is freed, so that a block can later take its place. */
static size_t unmap_range(struct space *space, struct table *table, int shift, u64 address, u64 end)
{
	size_t span = BIT_ULL(shift), unmapped = 0;

	while (address < end) {
		unsigned int index = index_at(address, shift);
		struct table *child = table->children[index];
		u64 next = min(ALIGN(address + 1, span), end);

		if (child) {
			unmapped += unmap_range(space, child, shift - INDEX_BITS, address, next);
			if (!child->used) {
				set_entry(table, index, 0, NULL);
				space->config.tlb->tlb_flush_walk(address & -span, span, PAGE_SIZE, space->cookie);
				destroy_table(space, child);
			}
		} else if (table->entries[index] && next - address == span) {
			set_entry(table, index, 0, NULL);
			unmapped += span;
		}
		address = next;
	}
	return unmapped;
}

static size_t unmap_pages(struct io_pgtable_ops *ops, unsigned long address, size_t size, size_t count,
			  struct iommu_iotlb_gather *gather)
{
	return unmap_range(space_of(ops), space_of(ops)->root, ROOT_SHIFT, address, address + size * count);
}

static phys_addr_t translate(struct io_pgtable_ops *ops, unsigned long address)
{
	struct table *table = space_of(ops)->root;
	int shift = ROOT_SHIFT;
	u64 leaf;

	for (; table->children[index_at(address, shift)]; shift -= INDEX_BITS)
		table = table->children[index_at(address, shift)];
	leaf = table->entries[index_at(address, shift)];
	return leaf ? (leaf & ADDRESS_BITS) | (address & (BIT_ULL(shift) - 1)) : 0;
}

struct io_pgtable_ops *alloc_io_pgtable_ops(enum io_pgtable_fmt format, struct io_pgtable_cfg *config,
					    void *cookie)
{
	struct space *space;

	if (config->ias > ROOT_SHIFT + INDEX_BITS || config->oas > fls64(ADDRESS_BITS))
		return NULL;
	space = kzalloc(sizeof(*space), GFP_KERNEL);
	if (!space)
		return NULL;
	*space = (struct space){ { map_pages, unmap_pages, translate }, *config, cookie };
	space->root = create_table(space);
	if (!space->root) {
		kfree(space);
		return NULL;
	}
	config->arm_mali_lpae_cfg.transtab = space->root->address | ROOT_WALKED_THROUGH_CACHE;
	config->arm_mali_lpae_cfg.memattr = MEMORY_ATTRIBUTES;
	return &space->ops;
}

void free_io_pgtable_ops(struct io_pgtable_ops *ops)
{
	struct space *space = space_of(ops);

	space->config.tlb->tlb_flush_all(space->cookie);
	destroy_table(space, space->root);
	kfree(space);
}
