/*
 * Checks that the page tables keep the GPU inside secure memory. A page that is ever a table is never writable by the
 * GPU, so the actions alone decide its contents. The rules hold over all time, since a TLB may keep any entry.
 *
 * The GPU's own memory, which is locked and scrubbed, serves as the model of what the set-up writes.
 */
#include "internal.h"

#define MAX_TABLES 16384
#define ENTRY_SIZE 8
#define VALID 1
#define POINTS_TO_TABLE 2
#define WRITE_PERMISSION (1 << 7) /* allows writes in the legacy format, and forbids them in AArch64 */
#define OUTPUT_ADDRESS ((1ull << 48) - GPU_PAGE) /* wider than any SKU's, so that no stray bit goes unseen */

enum { WRITABLE = 1, HOLDS_TABLE = 2 };

static u32 shift_of(u32 level)
{
	return 39 - 9 * level;
}

static u64 index_of(const struct grt_replayer *r, u64 address, u32 level)
{
	return (address >> shift_of(level)) - (r->device.memory_base >> shift_of(level));
}

/* Returns what is known of the aligned block that an entry at this level would map. */
static u8 *block_of(const struct grt_replayer *r, u64 address, u32 level)
{
	return &r->m.blocks[level][index_of(r, address, level)];
}

/* Returns a bit for each format and level at which a page has been a table. */
static u8 *roles_of(const struct grt_replayer *r, u64 address)
{
	return &r->m.roles[index_of(r, address, LEVELS - 1)];
}

bool grt_prepare_tables(struct grt_replayer *r)
{
	u64 last = r->device.memory_base + r->device.memory_size - 1;

	for (u32 level = 0; level < LEVELS; level++)
		r->m.blocks[level] = grt_allocate(r, index_of(r, last, level) + 1);
	r->m.roles = grt_allocate(r, r->device.memory_size / GPU_PAGE);
	return r->m.roles && r->m.blocks[0] && r->m.blocks[1] && r->m.blocks[2] && r->m.blocks[3];
}

static void check_entries(struct grt_replayer *r, const u8 *entries, size_t size, bool aarch64, u32 level)
{
	u64 span = 1ull << shift_of(level), entry, address;

	for (size_t at = 0; at < size && r->status == GRT_OK; at += ENTRY_SIZE) {
		copy_bytes(&entry, entries + at, ENTRY_SIZE);
		address = entry & OUTPUT_ADDRESS;
		if (!(entry & VALID))
			continue;
		if (entry & POINTS_TO_TABLE && level < LEVELS - 1) {
			grt_add_table(r, address, aarch64, level + 1);
		} else if (grt_require_secure(r, "mapped memory", address & -span, span) &&
			   aarch64 == !(entry & WRITE_PERMISSION)) {
			if (*block_of(r, address, level) & HOLDS_TABLE)
				grt_unsafe(r, "a page table near 0x%llx is writable by the GPU", address);
			*block_of(r, address, level) |= WRITABLE;
		}
	}
}

/* Marks a page as a table, and checks its entries and all the tables beneath it. */
void grt_add_table(struct grt_replayer *r, u64 page, bool aarch64, u32 level)
{
	u8 role = (u8)(1 << (aarch64 * LEVELS + level));

	if (!grt_require_secure(r, "a page table", page, GPU_PAGE) || *roles_of(r, page) & role)
		return;
	if (r->m.segment > 0 || (!*roles_of(r, page) && ++r->m.table_count > MAX_TABLES))
		grt_unsafe(r, "the page table at 0x%llx comes after the set-up, or is one too many", page);
	for (u32 above = 0; above < LEVELS; above++) {
		if (*block_of(r, page, above) & WRITABLE)
			grt_unsafe(r, "the page table at 0x%llx is writable by the GPU", page);
		*block_of(r, page, above) |= HOLDS_TABLE;
	}
	*roles_of(r, page) |= role;
	if (r->status == GRT_OK)
		check_entries(r, grt_board_map(page, GPU_PAGE), GPU_PAGE, aarch64, level);
}

void grt_check_memory_write(struct grt_replayer *r, u64 address, struct reader data)
{
	grt_require_secure(r, "a write", address, size_of(data));
	while (size_of(data) && r->status == GRT_OK) {
		size_t size = lesser(size_of(data), GPU_PAGE - address % GPU_PAGE);
		const u8 *piece = grt_take(&data, size).at;
		u8 roles = *roles_of(r, address);

		if (r->m.segment == 0) /* Later no page becomes a table, so nothing is read back. */
			grt_write_memory(address, piece, size);
		/* With whole entries only, each is safe or not by itself, in whatever order the layers run. */
		if (roles && (address % ENTRY_SIZE || size % ENTRY_SIZE))
			grt_unsafe(r, "a write at 0x%llx changes part of a page-table entry", address);
		for (u32 role = 0; roles >> role; role++)
			if (roles >> role & 1)
				check_entries(r, piece, size, role >= LEVELS, role % LEVELS);
		address += size;
	}
}

bool grt_holds_table(const struct grt_replayer *r, u64 address, u64 size)
{
	for (u64 page = address - address % GPU_PAGE; page < address + size; page += GPU_PAGE)
		if (*roles_of(r, page))
			return true;
	return false;
}
