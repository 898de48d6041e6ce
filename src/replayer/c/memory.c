/* Hands out the arena, keeps the values of slots in it, and writes to the GPU's memory. */
#include "internal.h"

#define MAX_SLOTS (1u << 22)

/*
 * Slots have any numbers, so they are kept in a digital search tree: each bit of a number picks the next child.
 * Unlike a hash table it has no slow case for a hostile recording to find. Node n is the nth below `m.slots`.
 */
struct slot {
	u64 value;
	u32 number, children[2];
};

bool grt_has_room(struct grt_replayer *r, u64 size)
{
	return size <= (size_t)(r->high - r->low) ||
	       grt_fail(r, GRT_MALFORMED, "the recording is too large for this device's TEE; record a smaller model");
}

/* Returns zeroed memory that is aligned to 16 bytes, or NULL. */
void *grt_allocate(struct grt_replayer *r, u64 size)
{
	u8 *start = r->low;

	size = (size + 15) & ~15ull;
	if (!grt_has_room(r, size))
		return NULL;
	r->low += size;
	return zero_bytes(start, size);
}

/* Returns memory just below the last that this returned, or NULL. It is not zeroed. */
void *grt_allocate_high(struct grt_replayer *r, u64 size, size_t alignment)
{
	size += ((uintptr_t)r->high - size) % alignment;
	if (!grt_has_room(r, size))
		return NULL;
	r->high -= size;
	return r->high;
}

/* Reads a slot's number from the body, and returns the place of its value, which is 0 at first. */
u64 *grt_read_slot(struct grt_replayer *r)
{
	struct model *m = &r->m;
	s64 number = grt_read_signed(&m->in);
	u32 root = m->slot_count ? 1 : 0, *link = &root;
	struct slot *slot;

	if (!grt_require(&m->in, number >= INT32_MIN && number <= INT32_MAX) || r->status != GRT_OK)
		return &m->spare_slot;
	for (u32 bits = (u32)number; *link; bits >>= 1) {
		slot = m->slots - *link;
		if (slot->number == (u32)number)
			return &slot->value;
		link = &slot->children[bits & 1];
	}
	if (m->slot_count == MAX_SLOTS) {
		grt_unsafe(r, "it fills more than %u slots", MAX_SLOTS);
		return &m->spare_slot;
	}
	slot = grt_allocate_high(r, sizeof(*slot), _Alignof(struct slot));
	if (!slot)
		return &m->spare_slot;
	*slot = (struct slot){ .number = (u32)number };
	*link = ++m->slot_count;
	m->slots = slot + m->slot_count;
	return &slot->value;
}

void grt_clear_slots(struct grt_replayer *r)
{
	for (u32 node = 1; node <= r->m.slot_count; node++)
		(r->m.slots - node)->value = 0;
}

bool grt_require_secure(struct grt_replayer *r, const char *what, u64 address, u64 size)
{
	u64 base = r->device.memory_base, total = r->device.memory_size;

	return (address >= base && size <= total && address - base <= total - size) ||
	       grt_unsafe(r, "%s at 0x%llx lies outside secure memory", what, address);
}

void grt_write_memory(u64 address, const void *data, u64 size)
{
	if (!size)
		return;
	copy_bytes(grt_board_map(address, size), data, size);
	grt_board_flush(address, size);
}
