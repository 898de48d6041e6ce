/*
 * Builds legacy and AArch64 page tables: four levels of 512 entries, with 2 MiB blocks where possible.
 * The tree is mirrored in kernel memory, so the driver never has to read what the GPU can reach.
 */
#include <linux/slab.h>

#include "mali.h"

#define ENTRIES 512
#define BLOCK_LEVEL 2
#define PAGE_LEVEL 3
#define LEVEL_SHIFT(level) (39 - 9 * (level))

#define ENTRY_INVALID 0x0ull
#define ENTRY_BLOCK 0x1ull /* in the legacy format, a page too */
#define ENTRY_TABLE 0x3ull /* in the AArch64 format, a page too */
#define ENTRY_LEGACY_READ_ONLY 0x40ull
#define ENTRY_LEGACY_READ_WRITE 0xc0ull
#define ENTRY_AARCH64_READ_WRITE 0x40ull
#define ENTRY_AARCH64_READ_ONLY 0xc0ull
#define ENTRY_INNER_SHAREABLE 0x300ull
#define ENTRY_ACCESSED 0x400ull
#define ENTRY_EXECUTE_NEVER BIT_ULL(54)

struct mali_table {
	u64 *entries;
	dma_addr_t address;
	unsigned int used;
	bool is_leaf[ENTRIES];
	struct mali_table *children[ENTRIES];
};

struct mali_table *mali_table_create(struct mali_device *mali)
{
	struct mali_table *table = kzalloc(sizeof(*table), GFP_KERNEL);

	if (!table)
		return NULL;
	table->entries = dma_alloc_attrs(mali->dev, PAGE_SIZE, &table->address, GFP_KERNEL, 0);
	if (!table->entries) {
		kfree(table);
		return NULL;
	}
	return table;
}

/* Frees a table, which must be empty. */
void mali_table_destroy(struct mali_device *mali, struct mali_table *table)
{
	dma_free_attrs(mali->dev, PAGE_SIZE, table->entries, table->address, 0);
	kfree(table);
}

dma_addr_t mali_table_address(const struct mali_table *table)
{
	return table->address;
}

static unsigned int index_at(u64 address, int level)
{
	return (address >> LEVEL_SHIFT(level)) % ENTRIES;
}

static u64 leaf_bits(const struct mali_device *mali, u64 flags, int level)
{
	bool is_code = flags & MALI_MEM_CODE;
	u64 bits = is_code ? 0 : ENTRY_EXECUTE_NEVER;

	if (!(flags & (MALI_MEM_CODE | MALI_MEM_COMMANDS)))
		bits |= ENTRY_INNER_SHAREABLE;
	if (!(mali->traits & MALI_AARCH64_TABLES))
		return bits | ENTRY_BLOCK | (is_code ? ENTRY_LEGACY_READ_ONLY : ENTRY_LEGACY_READ_WRITE);
	bits |= ENTRY_ACCESSED | (level == PAGE_LEVEL ? ENTRY_TABLE : ENTRY_BLOCK);
	return bits | (is_code ? ENTRY_AARCH64_READ_ONLY : ENTRY_AARCH64_READ_WRITE);
}

/* Returns the table of that level on the way to `address`, and creates it if it is missing. */
static struct mali_table *table_for(struct mali_device *mali, u64 address, int wanted_level)
{
	u64 link_bits = ENTRY_TABLE | (mali->traits & MALI_AARCH64_TABLES ? ENTRY_ACCESSED : 0);
	struct mali_table *table = mali->mmu.root;
	int level;

	for (level = 0; level < wanted_level; level++) {
		unsigned int index = index_at(address, level);

		if (!table->children[index]) {
			struct mali_table *child = mali_table_create(mali);

			if (!child)
				return NULL;
			table->children[index] = child;
			table->entries[index] = child->address | link_bits;
			table->used++;
		}
		table = table->children[index];
	}
	return table;
}

/* Maps a region. On failure part of the region may be mapped, and the caller must unmap it. */
int mali_table_map(struct mali_device *mali, const struct mali_region *region, u64 flags)
{
	u64 offset = 0;

	while (offset < region->size) {
		u64 address = region->gpu_address + offset, physical = region->dma_address + offset;
		bool block_fits = IS_ALIGNED(address | physical, MALI_BLOCK_SIZE) &&
				  region->size - offset >= MALI_BLOCK_SIZE;
		int level = block_fits ? BLOCK_LEVEL : PAGE_LEVEL;
		unsigned int index = index_at(address, level);
		struct mali_table *table = table_for(mali, address, level);

		if (!table)
			return -ENOMEM;
		table->entries[index] = physical | leaf_bits(mali, flags, level);
		table->is_leaf[index] = true;
		table->used++;
		offset += BIT_ULL(LEVEL_SHIFT(level));
	}
	return 0;
}

/* Unmaps a range. A table is freed as soon as it is empty, so that a block can later take its place. */
static void unmap_range(struct mali_device *mali, struct mali_table *table, int level, u64 address, u64 end)
{
	while (address < end) {
		u64 entry_end = ALIGN(address + 1, BIT_ULL(LEVEL_SHIFT(level)));
		unsigned int index = index_at(address, level);
		struct mali_table *child = table->children[index];

		if (child)
			unmap_range(mali, child, level + 1, address, entry_end < end ? entry_end : end);
		if (child ? !child->used : table->is_leaf[index]) {
			table->entries[index] = ENTRY_INVALID;
			table->is_leaf[index] = false;
			table->children[index] = NULL;
			table->used--;
			if (child)
				mali_table_destroy(mali, child);
		}
		address = entry_end;
	}
}

void mali_table_unmap(struct mali_device *mali, const struct mali_region *region)
{
	unmap_range(mali, mali->mmu.root, 0, region->gpu_address, region->gpu_address + region->size);
}
