/*
 * Seals and opens chunks of weights, in the arena. A chunk's key depends on the skeleton, the seal's id and the chunk's
 * offset, so the host can neither load weights under another skeleton, nor mix in chunks of its own, nor reorder them.
 */
#include "internal.h"

#define MAGIC "GRT-SLD\n"
#define VERSION 2 /* Generation 0 is written as version 1, which has no other. */
#define HEADER_SIZE offsetof(struct chunk, data)

struct chunk {
	char magic[8];
	uint16_t version, generation;
	u8 salt[32], data[]; /* The data ends with its tag. */
};

/* Encrypts or decrypts `size` bytes of data in `m.chunk`. */
static bool apply_cipher(struct grt_replayer *r, size_t size, bool encrypts)
{
	struct model *m = &r->m;
	struct chunk *chunk = m->chunk;
	char info[160];
	size_t info_size = grt_format(info, sizeof(info), "grt sealed data: weights %.*s %.*s %llu", GRT_HASH_DIGITS,
				      m->seal_hash, (int)sizeof(m->seal_id), m->seal_id, m->sealed_bytes);
	bool done = true;

	/* Each generation's key is the hash of the next one's, except that generation 0 has the sealing secret. */
	copy_bytes(m->secret, chunk->generation ? r->device.generation_key.at : r->device.secret.at, 32);
	for (u64 later = r->device.generation; done && chunk->generation && later > chunk->generation; later--) {
		done = grt_sha256(m->key, m->secret, 32);
		copy_bytes(m->secret, m->key, 32);
	}
	done = done && grt_hkdf_sha512(m->key, 32, m->secret, chunk->salt, sizeof(chunk->salt), (u8 *)info, info_size) &&
	       (encrypts ? grt_gcm_encrypt(m->key, (u8 *)chunk, HEADER_SIZE, chunk->data, size, chunk->data + size) :
			   grt_gcm_decrypt(m->key, (u8 *)chunk, HEADER_SIZE, chunk->data, size, chunk->data + size));
	zero_bytes(m->secret, sizeof(m->secret));
	zero_bytes(m->key, sizeof(m->key));
	return done;
}

bool grt_seal_chunk(struct grt_replayer *r, void *shared, size_t size)
{
	struct chunk *chunk = r->m.chunk;

	if (size < 1 || size > GRT_MAX_CHUNK)
		return grt_fail(r, GRT_MISUSE, "a chunk of weights must have from 1 byte to 1 MiB");
	*chunk = (struct chunk){ MAGIC, r->device.generation ? VERSION : 1, (uint16_t)r->device.generation, { 0 } };
	copy_bytes(chunk->data, shared, size);
	if (!grt_board_random(chunk->salt, sizeof(chunk->salt)) || !apply_cipher(r, size, true))
		return grt_fail(r, GRT_REFUSED, "the TEE could not encrypt the weights; restart it");
	copy_bytes(shared, chunk, size + GRT_SEAL_OVERHEAD);
	r->m.sealed_bytes += size;
	return true;
}

bool grt_open_chunk(struct grt_replayer *r, const void *shared, size_t size, struct reader *plain)
{
	size_t copied = lesser(size, GRT_MAX_CHUNK + GRT_SEAL_OVERHEAD);
	struct chunk *chunk = r->m.chunk;

	if (size < HEADER_SIZE || !same_bytes(copy_bytes(chunk, shared, copied), MAGIC, sizeof(chunk->magic)))
		return grt_fail(r, GRT_MALFORMED, "these are not sealed weights from grt; check the file's name");
	if (chunk->version > VERSION)
		return grt_fail(r, GRT_MALFORMED, "the weights were sealed by a later release; upgrade grt");
	if (chunk->generation > r->device.generation)
		return grt_fail(r, GRT_REFUSED, "the weights were sealed by code of generation %u, and this code's is "
				"%llu; go back to the newer grt, or if this is the newer, `grt trust add` its update "
				"certificate", chunk->generation, r->device.generation);
	if (size <= GRT_SEAL_OVERHEAD || size != copied || !apply_cipher(r, size - GRT_SEAL_OVERHEAD, false))
		return grt_fail(r, GRT_REFUSED, "the weights were altered, or sealed on another device, in another "
				"mode or for another model; if grt was upgraded here, give its update certificate to "
				"`grt trust add`");
	*plain = (struct reader){ chunk->data, chunk->data + size - GRT_SEAL_OVERHEAD, false };
	return true;
}
