/*
 * Sends a rewritten driver's register accesses, polling loops, barriers and demands for a value out of C.
 * bridge.py receives them, and passes them to a RegisterPort.
 */

static _Bool queued_since_barrier;

static grt_word ask(enum request request, grt_site site, grt_word a, grt_word b, grt_word c)
{
	return host_call(request, site, a, b, c, 0, 0);
}

/* Sends a request that carries an encoded expression. */
static grt_word ask_about(enum request request, grt_site site, grt_value value, grt_word offset)
{
	static grt_word encoded[MAX_ENCODED_WORDS];
	grt_word *end = grt_encode(encoded, value);

	return ask(request, site, (grt_address)encoded, end - encoded, offset);
}

const void *grt_register_at(grt_word offset)
{
	return host_register_address(offset);
}

grt_value grt_read(grt_site site, const volatile void *address)
{
	if (grt_exploring)
		return grt_poll_read(host_register_offset(address));
	queued_since_barrier = 1;
	return grt_slot(ask(ASK_READ, site, host_register_offset(address), 0, 0), 32);
}

void grt_write(grt_site site, const volatile void *address, grt_value value)
{
	value = grt_cast(site, 32, value);
	queued_since_barrier = 1;
	if (value.tag)
		ask_about(ASK_WRITE, site, value, host_register_offset(address));
	else
		ask(ASK_WRITE_WORD, site, host_register_offset(address), value.word, 0);
}

/* The buffer may be read as a string, so it gets numbers and not symbols. */
void grt_read_block(grt_site site, const volatile void *address, unsigned int stride, void *to, grt_word size)
{
	for (grt_word word = 0; word < size / 4; word++) {
		grt_value value = grt_read(site, (const volatile char *)address + word * stride);

		grt_store(site, 32, (char *)to + 4 * word, grt_concrete(grt_force(site, value)));
	}
}

void grt_write_block(grt_site site, const volatile void *address, unsigned int stride, void *from, grt_word size)
{
	for (grt_word word = 0; word < size / 4; word++) {
		grt_value value = grt_load(site, 32, (char *)from + 4 * word);

		grt_write(site, (const volatile char *)address + word * stride, value);
	}
}

/*
 * Stops the driver at an access that a recording has no action for. Accesses of 32 bits could not stand in for
 * it, since a device may act on the width. A path that is only being explored may never be taken.
 */
void grt_require_width(const char *place, unsigned int bits)
{
	if (bits == 32)
		return;
	if (grt_exploring)
		grt_abandon_poll();
	panic("%s: this access has %u bits, and the GPU's registers have 32", place, bits);
}

void grt_unreachable(const char *place)
{
	if (grt_exploring)
		grt_abandon_poll();
	panic("%s: this assertion should have failed the driver's build", place);
}

grt_word grt_ask_value(grt_site site, grt_value value)
{
	return ask_about(ASK_FORCE, site, value, 0);
}

void grt_ask_poll(grt_site site, const grt_word *begin, const grt_word *end, grt_word *slots)
{
	queued_since_barrier = 1;
	ask(ASK_POLL, site, (grt_address)begin, end - begin, (grt_address)slots);
}

/* A force does not count as a barrier: the port may know the value and keep its queue. */
void grt_barrier(grt_site site)
{
	if (queued_since_barrier)
		ask(ASK_BARRIER, site, 0, 0, 0);
	queued_since_barrier = 0;
}
