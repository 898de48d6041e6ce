/*
 * Tracks which integers in a rewritten driver's memory are symbolic, that is, depend on register reads
 * whose values are not known yet.
 *
 * Such an integer's bytes mean nothing until it is settled: its value is forced and written to them. So
 * only memory whose every use is seen may hold one: the driver's globals, and what it has allocated. A
 * stack frame dies unseen, and the GPU and the host read their memory unseen.
 *
 * Host addresses differ from run to run, so the order of forces never depends on them.
 */

enum { NULL_PAGE_SIZE = 4096 };

struct range {
	grt_address start, end;
	grt_tag tag;
};

/* The ranges are sorted and disjoint. */
struct table {
	struct range *ranges;
	grt_size count, capacity;
};

static struct table symbols, allocations;
static unsigned int guards; /* the pieces of code, on all threads, that are running as written */

extern const char __ehdr_start[] __attribute__((visibility("hidden")));
extern const char _end[] __attribute__((visibility("hidden")));

__attribute__((destructor)) static void release_tables(void)
{
	free(symbols.ranges);
	free(allocations.ranges);
}

static grt_size first_ending_after(const struct table *table, grt_address address)
{
	grt_size low = 0, high = table->count;

	while (low < high) {
		grt_size middle = (low + high) / 2;

		if (table->ranges[middle].end > address)
			high = middle;
		else
			low = middle + 1;
	}
	return low;
}

static struct range *first_overlap(const struct table *table, grt_address start, grt_address end)
{
	grt_size at = first_ending_after(table, start);

	return at < table->count && start < end && table->ranges[at].start < end ? &table->ranges[at] : 0;
}

static void insert(struct table *table, struct range range)
{
	grt_size at = first_ending_after(table, range.start);

	if (table->count == table->capacity) {
		table->capacity = 2 * table->capacity + 64;
		table->ranges = grt_resize(table->ranges, table->capacity * sizeof(range));
	}
	__builtin_memmove(&table->ranges[at + 1], &table->ranges[at], (table->count++ - at) * sizeof(range));
	table->ranges[at] = range;
}

static void drop(struct table *table, struct range *range)
{
	__builtin_memmove(range, range + 1, (&table->ranges[--table->count] - range) * sizeof(*range));
}

/* Forces a symbol and writes its value to memory, except for the bytes from `keep_start` to `keep_end`. */
static void write_back(grt_site site, const struct range *symbol, grt_address keep_start, grt_address keep_end)
{
	grt_word word = grt_force(site, (grt_value){ .tag = symbol->tag });

	for (grt_address at = symbol->start; at < symbol->end; at++, word >>= 8)
		if (at < keep_start || at >= keep_end)
			*(unsigned char *)at = word;
}

/* Settles every symbol in a range, so that ordinary C can read it. Returns the address. */
void *grt_settle(grt_site site, const volatile void *address, grt_word size)
{
	grt_address start = (grt_address)address;
	struct range *symbol;

	/* The GPU may change its memory during a poll, and a path being explored may be impossible. */
	if (grt_exploring && (start < NULL_PAGE_SIZE || host_is_dma((const void *)start)))
		grt_abandon_poll();
	while ((symbol = first_overlap(&symbols, start, start + size))) {
		write_back(site, symbol, 0, 0);
		drop(&symbols, symbol);
	}
	return (void *)start;
}

/* Drops the symbols in a range that is overwritten just before or just after this call. */
void *grt_forget(grt_site site, const volatile void *address, grt_word size)
{
	grt_address start = (grt_address)address, end = start + size;
	struct range *symbol;

	while ((symbol = first_overlap(&symbols, start, end))) {
		if (symbol->start < start || symbol->end > end)
			write_back(site, symbol, start, end);
		drop(&symbols, symbol);
	}
	return (void *)start;
}

static int by_age(const void *a, const void *b)
{
	grt_tag first = ((const struct range *)a)->tag, second = ((const struct range *)b)->tag;

	return (first > second) - (first < second);
}

/* Settles every symbol in memory, the oldest first. */
void grt_settle_all(grt_site site)
{
	if (!symbols.count)
		return;
	qsort(symbols.ranges, symbols.count, sizeof(*symbols.ranges), by_age);
	for (grt_size at = 0; at < symbols.count; at++)
		write_back(site, &symbols.ranges[at], 0, 0);
	symbols.count = 0;
}

/*
 * Announces code that was not rewritten. It may call the driver's functions, or sleep while they run, and
 * then read what they stored. An explored loop calls such code only if it is pure, and needs no guard.
 */
_Bool grt_begin_guard(grt_site site)
{
	if (grt_exploring)
		return 0;
	guards++;
	grt_call(site, 0);
	return 1;
}

void grt_end_guard(const _Bool *guarded)
{
	guards -= *guarded;
}

static grt_size size_in_bytes(grt_type type)
{
	return ((type < 0 ? -type : type) + 7) / 8;
}

grt_value grt_load(grt_site site, grt_type type, const volatile void *address)
{
	grt_address start = (grt_address)address, size = size_in_bytes(type);
	const struct range *symbol = first_overlap(&symbols, start, start + size);
	grt_value value = { 0 };

	if (symbol && symbol->start == start && symbol->end == start + size)
		value.tag = symbol->tag;
	else
		__builtin_memcpy(&value.word, grt_settle(site, address, size), size);
	return grt_cast(site, type, value);
}

static _Bool may_hold_symbol(grt_address start, grt_size size)
{
	if (guards)
		return 0;
	/* Bytes are read as strings, by kernel calls that are trusted not to look at anything else. */
	if (size == 1 || object_is_on_stack((const void *)start) || host_is_dma((const void *)start))
		return 0;
	return (start >= (grt_address)__ehdr_start && start < (grt_address)_end) ||
	       first_overlap(&allocations, start, start + size);
}

grt_value grt_store(grt_site site, grt_type type, const volatile void *address, grt_value value)
{
	grt_address start = (grt_address)address, size = size_in_bytes(type);

	value = grt_current(value);
	if (value.tag && !may_hold_symbol(start, size))
		value = grt_concrete(grt_force(site, value));
	__builtin_memcpy(grt_forget(site, address, size), &value.word, size);
	if (value.tag)
		insert(&symbols, (struct range){ start, start + size, value.tag });
	return value;
}

/* Registers a new block of the driver's heap, which may then hold symbols. Returns the address. */
void *grt_allocated(void *address, grt_word size)
{
	grt_address start = (grt_address)address;
	struct range *stale;

	if (!address || !size)
		return address;
	/* The kernel frees some of the driver's memory itself. */
	while ((stale = first_overlap(&allocations, start, start + size)))
		drop(&allocations, stale);
	while ((stale = first_overlap(&symbols, start, start + size)))
		drop(&symbols, stale);
	insert(&allocations, (struct range){ start, start + size, 0 });
	return address;
}

void grt_freeing(grt_site site, const volatile void *address)
{
	grt_address start = (grt_address)address;
	struct range *block = first_overlap(&allocations, start, start + 1);

	if (block) {
		grt_forget(site, (void *)block->start, block->end - block->start);
		drop(&allocations, block);
	}
}
