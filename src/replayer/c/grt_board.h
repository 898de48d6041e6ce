/*
 * What the replayer needs of the machine that it runs on. A port defines these functions and no others.
 * docs/porting.md says how. The replayer calls them from one thread at a time.
 */
#ifndef GRT_BOARD_H
#define GRT_BOARD_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* The board. */

/* Takes the GPU's registers, memory and interrupts from the normal world, or gives them back. */
void grt_board_lock(bool locked);
/* Stops whatever the GPU is running, and returns its registers to their power-on values. */
void grt_board_reset(void);
/* Zeroes the GPU's memory, and any cache that could hold data from it. */
void grt_board_scrub(void);

uint32_t grt_board_read(uint32_t offset);
void grt_board_write(uint32_t offset, uint32_t value);
void grt_board_delay(uint32_t microseconds);
/* Returns the interrupt lines that are high (job 1, MMU 2, GPU 4), or 0 if none rose in time. */
uint32_t grt_board_wait_for_interrupt(uint32_t timeout_us);

/* Returns where the CPU sees a range of the GPU's memory, with all that the GPU has written there. */
uint8_t *grt_board_map(uint64_t address, uint64_t size);
/* Makes what the CPU has written to such a range visible to the GPU. */
void grt_board_flush(uint64_t address, uint64_t size);

/* Fills a buffer with secret random bytes. */
bool grt_board_random(uint8_t *buffer, size_t size);

/* Cryptography and decompression, which come from libraries. Each returns whether it succeeded. */

bool grt_sha256(uint8_t digest[32], const uint8_t *data, size_t size);
bool grt_sha512(uint8_t digest[64], const uint8_t *data, size_t size);
bool grt_hkdf_sha512(uint8_t *output, size_t output_size, const uint8_t secret[32], const uint8_t *salt,
		     size_t salt_size, const uint8_t *info, size_t info_size);
bool grt_ed25519_verify(const uint8_t signature[64], const uint8_t *message, size_t size, const uint8_t key[32]);

/* AES-256-GCM in place, with a nonce of 12 zero bytes: each key is used once. */
bool grt_gcm_encrypt(const uint8_t key[32], const uint8_t *header, size_t header_size, uint8_t *data, size_t size,
		     uint8_t tag[16]);
bool grt_gcm_decrypt(const uint8_t key[32], const uint8_t *header, size_t header_size, uint8_t *data, size_t size,
		     const uint8_t tag[16]);

/* The rest of the arena that zstd may use. It is aligned to 16 bytes. */
#define GRT_ZSTD_WORKSPACE (256 * 1024)

/* Fails unless `frame` is exactly one zstd frame, which declares its size. */
bool grt_zstd_size(const uint8_t *frame, size_t frame_size, uint64_t *size);
/* Fails unless the frame expands to exactly `size` bytes. */
bool grt_zstd_expand(uint8_t *output, size_t size, const uint8_t *frame, size_t frame_size, void *workspace);

#endif
