/*
 * Seals and opens chunks of weights, in the arena. A chunk's key depends on the skeleton, the seal's id and the chunk's
 * offset, so the host can neither load weights under another skeleton, nor mix in chunks of its own, nor reorder them.
 */
#include "internal.h"

#define MAGIC "GRT-SLD\n"
#define VERSION 1
#define SALT_OFFSET 12
#define SALT_SIZE 32
#define HEADER_SIZE (SALT_OFFSET + SALT_SIZE)

/* Encrypts or decrypts the `size` bytes that follow the header in `m.chunk`. */
static bool apply_cipher(struct grt_replayer *r, size_t size, bool encrypts)
{
	struct model *m = &r->m;
	char id[2 * GRT_SEAL_ID_SIZE + 1] = "", info[160];
	u8 *data = m->chunk + HEADER_SIZE;
	size_t info_size;
	bool done;

	grt_hex(id, m->seal_id, GRT_SEAL_ID_SIZE);
	info_size = grt_format(info, sizeof(info), "grt sealed data: weights %.*s %s %llu", GRT_HASH_DIGITS,
			       m->seal_hash, id, m->sealed_bytes);
	done = grt_hkdf_sha512(m->key, sizeof(m->key), r->device.secret.at, m->chunk + SALT_OFFSET, SALT_SIZE,
			       (const u8 *)info, info_size) &&
	       (encrypts ? grt_gcm_encrypt(m->key, m->chunk, HEADER_SIZE, data, size, data + size) :
			   grt_gcm_decrypt(m->key, m->chunk, HEADER_SIZE, data, size, data + size));
	zero_bytes(m->key, sizeof(m->key));
	return done;
}

bool grt_seal_chunk(struct grt_replayer *r, void *shared, size_t size)
{
	const u32 version = VERSION;
	u8 *chunk = r->m.chunk;

	if (size < 1 || size > GRT_MAX_CHUNK)
		return grt_fail(r, GRT_MISUSE, "a chunk of weights must have from 1 byte to 1 MiB");
	copy_bytes(chunk, MAGIC, sizeof(MAGIC) - 1);
	copy_bytes(chunk + SALT_OFFSET - sizeof(version), &version, sizeof(version));
	copy_bytes(chunk + HEADER_SIZE, shared, size);
	if (!grt_board_random(chunk + SALT_OFFSET, SALT_SIZE) || !apply_cipher(r, size, true))
		return grt_fail(r, GRT_REFUSED, "the TEE could not encrypt the weights; restart it");
	copy_bytes(shared, chunk, size + GRT_SEAL_OVERHEAD);
	r->m.sealed_bytes += size;
	return true;
}

bool grt_open_chunk(struct grt_replayer *r, const void *shared, size_t size, struct reader *plain)
{
	size_t copied = lesser(size, GRT_MAX_CHUNK + GRT_SEAL_OVERHEAD);
	u8 *chunk = r->m.chunk;
	u32 version;

	if (size < HEADER_SIZE || !same_bytes(copy_bytes(chunk, shared, copied), MAGIC, sizeof(MAGIC) - 1))
		return grt_fail(r, GRT_MALFORMED, "these are not sealed weights from grt; check the file's name");
	copy_bytes(&version, chunk + SALT_OFFSET - sizeof(version), sizeof(version));
	if (version > VERSION)
		return grt_fail(r, GRT_MALFORMED, "the weights were sealed by a later release; upgrade grt");
	if (size <= GRT_SEAL_OVERHEAD || size != copied || !apply_cipher(r, size - GRT_SEAL_OVERHEAD, false))
		return grt_fail(r, GRT_REFUSED, "the weights were altered, or sealed on another device, in another "
				"mode or for another model; if grt was upgraded here, give its update certificate to "
				"`grt trust add`");
	*plain = (struct reader){ chunk + HEADER_SIZE, chunk + HEADER_SIZE + size - GRT_SEAL_OVERHEAD, false };
	return true;
}
