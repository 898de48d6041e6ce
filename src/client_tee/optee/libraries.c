/*
 * The replayer's cryptography and decompression, from OP-TEE, libsodium and zstd.
 *
 * OP-TEE's own Ed25519 copies the message to its heap, which is far smaller than a recording may be. So that one is libsodium's.
 */
#define ZSTD_STATIC_LINKING_ONLY
#include <crypto/crypto.h>
#include <crypto_hash_sha512.h>
#include <crypto_sign_ed25519.h>
#include <kernel/panic.h>
#include <stdlib.h>
#include <string.h>
#include <string_ext.h>
#include <tee/tee_cryp_hkdf.h>
#include <tee/tee_cryp_utl.h>
#include <utee_defines.h>
#include <utils.h>
#include <zstd.h>

#include "grt_board.h"

#define KEY_SIZE 32
#define TAG_SIZE 16

static const uint8_t nonce[12];

bool grt_sha256(uint8_t digest[32], const uint8_t *data, size_t size)
{
	return !tee_hash_createdigest(TEE_ALG_SHA256, data, size, digest, TEE_SHA256_HASH_SIZE);
}

bool grt_sha512(uint8_t digest[64], const uint8_t *data, size_t size)
{
	return !crypto_hash_sha512(digest, data, size);
}

bool grt_hkdf_sha512(uint8_t *output, size_t output_size, const uint8_t secret[32], const uint8_t *salt,
		     size_t salt_size, const uint8_t *info, size_t info_size)
{
	return !tee_cryp_hkdf(TEE_MAIN_ALGO_SHA512, secret, KEY_SIZE, salt, salt_size, info, info_size, output,
			      output_size);
}

bool grt_ed25519_verify(const uint8_t signature[64], const uint8_t *message, size_t size, const uint8_t key[32])
{
	return !crypto_sign_ed25519_verify_detached(signature, message, size, key);
}

/* One of the tags is NULL: `new_tag` to decrypt, and `tag` to encrypt. */
static bool gcm(const uint8_t *key, const uint8_t *header, size_t header_size, uint8_t *data, size_t size,
		const uint8_t *tag, uint8_t *new_tag)
{
	static uint8_t source[16384];
	TEE_OperationMode mode = new_tag ? TEE_MODE_ENCRYPT : TEE_MODE_DECRYPT;
	size_t room = 0, tag_size = TAG_SIZE;
	void *context = NULL;
	TEE_Result error = crypto_authenc_alloc_ctx(&context, TEE_ALG_AES_GCM);

	if (error)
		return false;
	error = crypto_authenc_init(context, mode, key, KEY_SIZE, nonce, sizeof(nonce), TAG_SIZE, header_size, size);
	if (!error)
		error = crypto_authenc_update_aad(context, mode, header, header_size);
	/* In place, OP-TEE's code for Arm's AES instructions would hash the last of an odd number of blocks too late. */
	for (size_t done = 0; !error && done < size; done += room) {
		room = MIN(size - done, sizeof(source));
		memcpy(source, data + done, room);
		error = crypto_authenc_update_payload(context, mode, source, room, data + done, &room);
	}
	memzero_explicit(source, sizeof(source));
	if (!error && new_tag)
		error = crypto_authenc_enc_final(context, source, 0, source, &room, new_tag, &tag_size);
	else if (!error)
		error = crypto_authenc_dec_final(context, source, 0, source, &room, tag, tag_size);
	crypto_authenc_final(context);
	/* OP-TEE would leave the key's schedule on its heap, so this overwrites it with that of a key of zeros. */
	crypto_authenc_init(context, mode, source, KEY_SIZE, nonce, sizeof(nonce), TAG_SIZE, 0, 0);
	crypto_authenc_final(context);
	crypto_authenc_free_ctx(context);
	return !error;
}

bool grt_gcm_encrypt(const uint8_t key[32], const uint8_t *header, size_t header_size, uint8_t *data, size_t size,
		     uint8_t tag[16])
{
	return gcm(key, header, header_size, data, size, NULL, tag);
}

bool grt_gcm_decrypt(const uint8_t key[32], const uint8_t *header, size_t header_size, uint8_t *data, size_t size,
		     const uint8_t tag[16])
{
	return gcm(key, header, header_size, data, size, tag, NULL);
}

bool grt_zstd_size(const uint8_t *frame, size_t frame_size, uint64_t *size)
{
	*size = ZSTD_getFrameContentSize(frame, frame_size);
	return *size < ZSTD_CONTENTSIZE_ERROR && ZSTD_findFrameCompressedSize(frame, frame_size) == frame_size;
}

bool grt_zstd_expand(uint8_t *output, size_t size, const uint8_t *frame, size_t frame_size, void *workspace)
{
	ZSTD_DCtx *context = ZSTD_initStaticDCtx(workspace, GRT_ZSTD_WORKSPACE);

	return context && ZSTD_decompressDCtx(context, output, size, frame, frame_size) == size;
}

/* libsodium's files that define these three need an operating system. */
void sodium_memzero(void *const start, const size_t size)
{
	memzero_explicit(start, size);
}

int sodium_memcmp(const void *const first, const void *const second, size_t size)
{
	return consttime_memcmp(first, second, size) ? -1 : 0;
}

int sodium_is_zero(const unsigned char *bytes, const size_t size)
{
	unsigned char bits = 0;

	for (size_t at = 0; at < size; at++)
		bits |= bytes[at];
	return !bits;
}

void abort(void)
{
	panic();
}
