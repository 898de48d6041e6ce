/* The library functions of grt_board.h, from OpenSSL 3 and zstd. Link it with -lcrypto -l:libzstd.so.1. */
#include <openssl/evp.h>
#include <openssl/kdf.h>

#include "grt_board.h"

/* Every Debian has zstd's library, but few have its header. */
unsigned long long ZSTD_getFrameContentSize(const void *frame, size_t size);
size_t ZSTD_findFrameCompressedSize(const void *frame, size_t size);
void *ZSTD_initStaticDCtx(void *workspace, size_t size);
size_t ZSTD_decompressDCtx(void *context, void *output, size_t room, const void *frame, size_t size);
#define ZSTD_CONTENTSIZE_ERROR (0ull - 2)

bool grt_sha256(uint8_t digest[32], const uint8_t *data, size_t size)
{
	return EVP_Digest(data, size, digest, NULL, EVP_sha256(), NULL);
}

bool grt_sha512(uint8_t digest[64], const uint8_t *data, size_t size)
{
	return EVP_Digest(data, size, digest, NULL, EVP_sha512(), NULL);
}

bool grt_hkdf_sha512(uint8_t *output, size_t output_size, const uint8_t secret[32], const uint8_t *salt,
		     size_t salt_size, const uint8_t *info, size_t info_size)
{
	EVP_PKEY_CTX *context = EVP_PKEY_CTX_new_id(EVP_PKEY_HKDF, NULL);
	bool done = context && EVP_PKEY_derive_init(context) > 0 &&
		    EVP_PKEY_CTX_set_hkdf_md(context, EVP_sha512()) > 0 &&
		    EVP_PKEY_CTX_set1_hkdf_key(context, secret, 32) > 0 &&
		    EVP_PKEY_CTX_set1_hkdf_salt(context, salt, (int)salt_size) > 0 &&
		    EVP_PKEY_CTX_add1_hkdf_info(context, info, (int)info_size) > 0 &&
		    EVP_PKEY_derive(context, output, &output_size) > 0;

	EVP_PKEY_CTX_free(context);
	return done;
}

bool grt_ed25519_verify(const uint8_t signature[64], const uint8_t *message, size_t size, const uint8_t key[32])
{
	EVP_PKEY *public_key = EVP_PKEY_new_raw_public_key(EVP_PKEY_ED25519, NULL, key, 32);
	EVP_MD_CTX *context = EVP_MD_CTX_new();
	bool valid = public_key && context && EVP_DigestVerifyInit(context, NULL, NULL, NULL, public_key) == 1 &&
		     EVP_DigestVerify(context, signature, 64, message, size) == 1;

	EVP_MD_CTX_free(context);
	EVP_PKEY_free(public_key);
	return valid;
}

static bool gcm(bool encrypts, const uint8_t *key, const uint8_t *header, size_t header_size, uint8_t *data,
		size_t size, void *tag)
{
	static const uint8_t nonce[12];
	EVP_CIPHER_CTX *context = EVP_CIPHER_CTX_new();
	int written;
	bool done = context && EVP_CipherInit_ex(context, EVP_aes_256_gcm(), NULL, key, nonce, encrypts) &&
		    EVP_CipherUpdate(context, NULL, &written, header, (int)header_size) &&
		    EVP_CipherUpdate(context, data, &written, data, (int)size) &&
		    (encrypts || EVP_CIPHER_CTX_ctrl(context, EVP_CTRL_GCM_SET_TAG, 16, tag)) &&
		    EVP_CipherFinal_ex(context, data + size, &written) > 0 &&
		    (!encrypts || EVP_CIPHER_CTX_ctrl(context, EVP_CTRL_GCM_GET_TAG, 16, tag));

	EVP_CIPHER_CTX_free(context);
	return done;
}

bool grt_gcm_encrypt(const uint8_t key[32], const uint8_t *header, size_t header_size, uint8_t *data, size_t size,
		     uint8_t tag[16])
{
	return gcm(true, key, header, header_size, data, size, tag);
}

bool grt_gcm_decrypt(const uint8_t key[32], const uint8_t *header, size_t header_size, uint8_t *data, size_t size,
		     const uint8_t tag[16])
{
	return gcm(false, key, header, header_size, data, size, (void *)tag);
}

bool grt_zstd_size(const uint8_t *frame, size_t frame_size, uint64_t *size)
{
	*size = ZSTD_getFrameContentSize(frame, frame_size);
	return *size < ZSTD_CONTENTSIZE_ERROR && ZSTD_findFrameCompressedSize(frame, frame_size) == frame_size;
}

bool grt_zstd_expand(uint8_t *output, size_t size, const uint8_t *frame, size_t frame_size, void *workspace)
{
	void *context = ZSTD_initStaticDCtx(workspace, GRT_ZSTD_WORKSPACE);

	return context && ZSTD_decompressDCtx(context, output, size, frame, frame_size) == size;
}
