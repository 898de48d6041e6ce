/* Defines what grt_board.h asks for, by calling the functions that in_c.py stores here. */
#include "grt_board.h"

#define PROCEDURE(name, parameters, ...) \
	void (*hook_##name) parameters;  \
	void name parameters { hook_##name(__VA_ARGS__); }
#define FUNCTION(type, name, parameters, ...) \
	type (*hook_##name) parameters;       \
	type name parameters { return hook_##name(__VA_ARGS__); }
#ifdef OWN_LIBRARIES /* A port's files define these, so their hooks are never called. */
#define LIBRARY(type, name, parameters, ...) type (*hook_##name) parameters;
#else
#define LIBRARY FUNCTION
#endif

typedef const uint8_t *in;
typedef uint8_t *out;

PROCEDURE(grt_board_lock, (bool a), a)
PROCEDURE(grt_board_reset, (void))
PROCEDURE(grt_board_scrub, (void))
FUNCTION(uint32_t, grt_board_read, (uint32_t a), a)
PROCEDURE(grt_board_write, (uint32_t a, uint32_t b), a, b)
PROCEDURE(grt_board_delay, (uint32_t a), a)
FUNCTION(uint32_t, grt_board_wait_for_interrupt, (uint32_t a), a)
FUNCTION(out, grt_board_map, (uint64_t a, uint64_t b), a, b)
PROCEDURE(grt_board_flush, (uint64_t a, uint64_t b), a, b)
FUNCTION(bool, grt_board_random, (out a, size_t b), a, b)
LIBRARY(bool, grt_sha256, (uint8_t a[32], in b, size_t c), a, b, c)
LIBRARY(bool, grt_sha512, (uint8_t a[64], in b, size_t c), a, b, c)
LIBRARY(bool, grt_hkdf_sha512, (out a, size_t b, const uint8_t c[32], in d, size_t e, in f, size_t g), a, b, c, d, e, f, g)
LIBRARY(bool, grt_ed25519_verify, (const uint8_t a[64], in b, size_t c, const uint8_t d[32]), a, b, c, d)
LIBRARY(bool, grt_gcm_encrypt, (const uint8_t a[32], in b, size_t c, out d, size_t e, uint8_t f[16]), a, b, c, d, e, f)
LIBRARY(bool, grt_gcm_decrypt, (const uint8_t a[32], in b, size_t c, out d, size_t e, const uint8_t f[16]), a, b, c, d, e, f)
LIBRARY(bool, grt_zstd_size, (in a, size_t b, uint64_t *c), a, b, c)
LIBRARY(bool, grt_zstd_expand, (out a, size_t b, in c, size_t d, void *e), a, b, c, d, e)

#ifdef __SANITIZE_ADDRESS__
/*
 * The sanitizer cannot see an overflow from one part of the arena into the next. So, by the linker's --wrap, each part
 * is accounted for in the arena and then comes from malloc, at its exact size.
 */
#include <stdlib.h>

void *__real_grt_allocate(void *replayer, unsigned long long size);

static void *parts[4096];
static size_t part_count;

void *__wrap_grt_allocate(void *replayer, unsigned long long size)
{
	if (!__real_grt_allocate(replayer, size))
		return NULL;
	if (part_count == sizeof(parts) / sizeof(*parts))
		abort();
	return parts[part_count++] = calloc(1, size);
}

void free_parts(void)
{
	while (part_count)
		free(parts[--part_count]);
}
#else
void free_parts(void)
{
}
#endif
