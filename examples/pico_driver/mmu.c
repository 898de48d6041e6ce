/* Maps each buffer at its own physical address. A table, once made, lasts until the driver is unloaded. */
#include "pico.h"

#define ADDRESS_BITS 48
#define BLOCK_LEVEL 2
#define PAGE_LEVEL 3
#define SPAN(level) BIT_ULL(39 - 9 * (level)) /* of one entry */
#define INDEX(address, level) ((address) / SPAN(level) % 512)

#define ENTRY_BLOCK 0x1ull /* in the legacy format, a page too */
#define ENTRY_TABLE 0x3ull /* in the AArch64 format, a page too */
#define ENTRY_READ 0x40ull
#define ENTRY_WRITE_BIT 0x80ull /* allows writes in the legacy format, and forbids them in AArch64 */
#define ENTRY_ACCESSED 0x400ull
#define ENTRY_EXECUTE_NEVER BIT_ULL(54)

#define TRANSCFG_AARCH64_4K 0x6
#define TRANSTAB_LEGACY_WALK 0x7
#define MEMATTR_CACHED 0x88

struct table {
	struct list_head link;
	int level;
	u64 start; /* of the addresses that it translates */
	u64 *entries;
	dma_addr_t dma;
};

static u64 table_start(u64 address, int level)
{
	return address & ~(512 * SPAN(level) - 1);
}

static struct table *find_table(struct pico *pico, u64 address, int level)
{
	struct table *table;

	list_for_each_entry(table, &pico->tables, link)
		if (table->level == level && table->start == table_start(address, level))
			return table;
	return NULL;
}

/* Returns the table of this level for an address, and makes it and those above it if need be. */
static struct table *get_table(struct pico *pico, u64 address, int level)
{
	struct table *table = find_table(pico, address, level), *parent = NULL;

	if (table)
		return table;
	if (level && !(parent = get_table(pico, address, level - 1)))
		return NULL;
	table = kzalloc(sizeof(*table), GFP_KERNEL);
	if (table)
		table->entries = dma_alloc_attrs(pico->dev, PAGE_SIZE, &table->dma, GFP_KERNEL, 0);
	if (!table || !table->entries) {
		kfree(table);
		return NULL;
	}
	table->level = level;
	table->start = table_start(address, level);
	list_add(&table->link, &pico->tables);
	if (parent)
		parent->entries[INDEX(address, level - 1)] = table->dma | ENTRY_TABLE;
	return table;
}

void pico_free_tables(struct pico *pico)
{
	struct table *table, *next;

	list_for_each_entry_safe(table, next, &pico->tables, link) {
		list_del(&table->link);
		dma_free_attrs(pico->dev, PAGE_SIZE, table->entries, table->dma, 0);
		kfree(table);
	}
}

static int command(struct pico *pico, u32 code)
{
	void __iomem *space = pico->regs + AS(pico->space, 0);
	u32 status;

	writel(code, space + AS_COMMAND);
	return readl_poll_timeout(space + AS_STATUS, status, !(status & AS_STATUS_ACTIVE), POLL_US,
				  POLL_TIMEOUT_US);
}

static int flush_everything(struct pico *pico)
{
	int error;

	pico_write64(pico, AS(pico->space, AS_LOCKADDR), ADDRESS_BITS - 1);
	error = command(pico, AS_COMMAND_LOCK);
	return error ? error : command(pico, AS_COMMAND_FLUSH_MEM);
}

int pico_mmu_enable(struct pico *pico)
{
	struct table *root = get_table(pico, 0, 0);

	if (!root)
		return -ENOMEM;
	if (pico->aarch64_tables)
		pico_write64(pico, AS(pico->space, AS_TRANSCFG), TRANSCFG_AARCH64_4K);
	pico_write64(pico, AS(pico->space, AS_TRANSTAB), root->dma | (pico->aarch64_tables ? 0 : TRANSTAB_LEGACY_WALK));
	pico_write64(pico, AS(pico->space, AS_MEMATTR), MEMATTR_CACHED);
	return command(pico, AS_COMMAND_UPDATE);
}

static u64 leaf_bits(const struct pico *pico, int level, bool is_code)
{
	u64 bits = ENTRY_READ | (is_code ? 0 : ENTRY_EXECUTE_NEVER);

	if (!pico->aarch64_tables)
		return bits | ENTRY_BLOCK | (is_code ? 0 : ENTRY_WRITE_BIT);
	bits |= ENTRY_ACCESSED | (level == PAGE_LEVEL ? ENTRY_TABLE : ENTRY_BLOCK);
	return bits | (is_code ? ENTRY_WRITE_BIT : 0);
}

/* A block is used where it fits, unless a table of pages is already in its place. */
static int leaf_level(struct pico *pico, u64 address, u64 end)
{
	bool fits = IS_ALIGNED(address, SPAN(BLOCK_LEVEL)) && end - address >= SPAN(BLOCK_LEVEL);

	return fits && !find_table(pico, address, PAGE_LEVEL) ? BLOCK_LEVEL : PAGE_LEVEL;
}

/* On failure a part of the range may be mapped, and the caller must unmap it. */
int pico_map(struct pico *pico, u64 address, u64 size, bool is_code)
{
	u64 end = address + size;

	while (address < end) {
		int level = leaf_level(pico, address, end);
		struct table *table = get_table(pico, address, level);

		if (!table)
			return -ENOMEM;
		table->entries[INDEX(address, level)] = address | leaf_bits(pico, level, is_code);
		address += SPAN(level);
	}
	return flush_everything(pico);
}

int pico_unmap(struct pico *pico, u64 address, u64 size)
{
	u64 end = address + size;

	while (address < end) {
		int level = leaf_level(pico, address, end);
		struct table *table = find_table(pico, address, level);

		if (table)
			table->entries[INDEX(address, level)] = 0;
		address += SPAN(level);
	}
	return flush_everything(pico);
}
