/* Opens the file that has been received. Nothing is decompressed until its signature and its signer are verified. */
#include "internal.h"

#define LATEST_VERSION 2
#define HEADER_SIZE 16
#define SIGNATURE_SIZE 64

static bool altered(struct grt_replayer *r, const char *evidence)
{
	return grt_fail(r, GRT_REFUSED, "the recording was altered or cut short: %s; get a fresh copy, or a new one",
			evidence);
}

static bool unusable(struct grt_replayer *r, const char *cause)
{
	return grt_fail(r, GRT_REFUSED, "the recording is signed but unusable: its body %s; get a new one", cause);
}

static bool expand(struct grt_replayer *r, struct reader frame)
{
	uint64_t size;
	void *workspace;
	u8 *body;

	if (!grt_zstd_size(frame.at, size_of(frame), &size))
		return unusable(r, "is not one zstd frame that declares its size");
	if (size > MAX_BODY)
		return unusable(r, "expands to more than 48 MiB");
	workspace = grt_allocate(r, GRT_ZSTD_WORKSPACE);
	body = grt_allocate_high(r, size, 1);
	if (!workspace || !body)
		return false;
	if (!grt_zstd_expand(body, size, frame.at, size_of(frame), workspace))
		return unusable(r, "is damaged");
	r->m.body = body;
	r->m.in = (struct reader){ body, body + size, false };
	return true;
}

/* Leaves the body at the arena's high end, and frees the file. Gives the file's version and its signer's code. */
bool grt_open_file(struct grt_replayer *r, u32 *version, u8 measurement[32])
{
	struct reader file = { r->m.file, r->m.file + r->m.file_size, false }, signed_part = file, chain;
	u32 chain_size;

	if (!grt_accept(&file, BYTES("GRT-REC\n")))
		return grt_fail(r, GRT_MALFORMED, "this is not a grt recording; check the file's name");
	if (r->m.file_size < HEADER_SIZE + SIGNATURE_SIZE || r->m.file_size > MAX_FILE)
		return altered(r, "its size is impossible");
	copy_bytes(version, grt_take(&file, 4).at, 4);
	copy_bytes(&chain_size, grt_take(&file, 4).at, 4);
	if (*version > LATEST_VERSION)
		return grt_fail(r, GRT_MALFORMED, "the recording is from a later release (version %u; this one reads "
				"up to %u); upgrade grt", *version, LATEST_VERSION);
	file.end -= SIGNATURE_SIZE;
	signed_part.end = file.end;
	chain = grt_take(&file, chain_size);
	if (chain.bad || chain_size > MAX_CHAIN)
		return altered(r, "its signer's certificates are cut off");
	if (!grt_appraise(r, chain, signed_part, measurement))
		return altered(r, "its signature does not match"); /* unless appraising has noted another cause */
	if (!expand(r, file))
		return false;
	r->low = r->floor;
	return true;
}
