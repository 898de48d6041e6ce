/*
 * What the replayer's files share. A failure is noted in the replayer, and the first one of a call is the one that
 * is reported. The comment at the head of each file says what it is for.
 */
#ifndef GRT_INTERNAL_H
#define GRT_INTERNAL_H

#include "grt_board.h"
#include "grt_replay.h"

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "stored numbers are copied without swapping their bytes");

typedef uint8_t u8;
typedef uint32_t u32;
typedef unsigned long long u64;
typedef long long s64;

#define copy_bytes __builtin_memcpy
#define zero_bytes(to, size) __builtin_memset(to, 0, size)
#define same_bytes(a, b, size) (__builtin_memcmp(a, b, size) == 0)
#define lesser(a, b) ((a) < (b) ? (a) : (b))
#define BYTES(literal) literal, sizeof(literal) - 1 /* as a pointer and a size, without the final zero */
#define FORMAT(index) __attribute__((format(printf, index, index + 1)))

#define MAX_BODY (48u << 20)
#define MAX_CHAIN (16u << 10)
#define MAX_FILE (16 + MAX_CHAIN + MAX_BODY + MAX_BODY / 256 + 64 + 64) /* with zstd's worst case */
#define MAX_RANK 12
#define MAX_OPERATIONS 63 /* in an expression, which then has 127 nodes */
#define MAX_POLL_STEPS 4096
#define MAX_POLL_DEPTH 32
#define POLL_BUDGET (1 << 19)
#define GPU_PAGE 4096
#define LEVELS 4
#define ID_SIZE 20
#define CELL_SIZE 8
#define FIRST_SIZE 6 /* the first cell of the size table that holds one */

enum { GPU_IRQ = 0x20, JOB_IRQ = 0x1000, MMU_IRQ = 0x2000, IRQ_CLEAR = 0x4, IRQ_MASK = 0x8, IRQ_STATUS = 0xc };
enum { GPU_COMMAND = 0x30, SOFT_RESET = 1, HARD_RESET = 2, CLEAN_CACHES = 7, CLEAN_AND_INVALIDATE = 8 };
enum { JS_BASE = 0x1800, JS_SIZE = 0x80, JOB_SLOTS = 3, JS_COMMAND = 0x20, JS_STATUS = 0x24, JS_COMMAND_NEXT = 0x60 };
enum { AS_BASE = 0x2400, AS_SIZE = 0x40, SPACES = 8, AS_COMMAND = 0x18, AS_STATUS = 0x28, AS_TRANSCFG = 0x30 };

enum tag { SLOT, OPERATION, READ, WRITE, DELAY, WAIT, EXPECT, ASSIGN, LEAVE, BRANCH, POLL, WRITE_MEMORY };
enum operation { ADD, SUB, MUL, AND, OR, XOR, SHL, SHR, SAR, EQ, NE, LTU, LTS, SEXT };
#define OPERATORS "add sub mul and or xor shl shr sar eq ne ltu lts sext"

enum stage { IDLE, SEALING, RECEIVING, OPENED, LOADING, READY };

/* Bytes that are read from the front. After a read has failed it is `bad` and empty, and every read gives 0. */
struct reader {
	const u8 *at, *end;
	bool bad;
};

/* An authority, with its list of revocations. */
struct root {
	struct reader key, subject, revoked_ids, revoked_measurements;
	s64 list_issued; /* negative if there is no list */
};

/* The provisioning record. Its lists stay as they are stored, in the arena's copy. */
struct device {
	struct reader id, sku, secret, generation_key, denied_ids, denied_measurements, measurements;
	struct root *roots;
	bool has_aarch64_tables, accepts_endorsed;
	s64 time, max_list_age; /* The age is negative if no list is required. */
	u64 root_count, generation, minimum_version[4], memory_base, memory_size;
};

struct tensor {
	u64 address, capacity, size; /* in bytes; `size` is that of the present shape */
	s64 axes[MAX_RANK]; /* -n stands for the size in cell n */
	s64 shape[MAX_RANK];
	u32 rank;
	u8 dtype, item_size;
	bool has_shape, is_fed;
};

struct segment {
	u32 offset : 30; /* in the body */
	u32 begins_entry : 1; /* the teardown counts as beginning one, since the last ends there */
	u32 begins_empty_entry : 1;
};

/* All that belongs to one recording, or to one sealing. Unloading zeroes it. */
struct model {
	u8 *file;
	size_t file_size;
	const u8 *body;
	struct reader in; /* the place in the body that is being verified or replayed */
	bool settled, sealed, has_outputs;
	struct reader skeleton_hash;
	struct tensor *weights, *inputs, *outputs, *status, *table; /* in one array, in this order */
	u32 weight_count, input_count, output_count;
	struct segment *segments; /* the set-up, the layers and the teardown */
	u32 layer_count, layers_done;

	u32 segment, action; /* these three name the present place in an error */
	struct reader label;

	struct slot *slots;
	u32 slot_count;
	u64 spare_slot;

	u64 scopes[MAX_POLL_DEPTH + 2], scope_count;
	u32 transtab[SPACES][2], transcfg[SPACES];
	u8 *roles, *blocks[LEVELS];
	u32 table_count;

	s64 steps_left;
	u32 unfinished_slots;
	u64 assigned[MAX_POLL_STEPS];
	struct {
		u64 left;
		u8 operation;
		bool has_left;
	} pending[MAX_OPERATIONS];

	s64 *cells, (*ranges)[2], failed_check[4];
	u64 seed, run;

	struct chunk *chunk;
	u8 secret[32], key[32];
	char seal_hash[GRT_HASH_DIGITS], seal_id[2 * GRT_SEAL_ID_SIZE];
	u64 sealed_bytes;
};

struct grt_replayer {
	struct device device;
	enum stage stage;
	enum grt_status status;
	size_t reason_size;
	char reason[640];
	/* The arena is used from both ends: from `floor` up to `low`, and from `ceiling` down to `high`. */
	u8 *floor, *low, *high, *ceiling;
	_Alignas(16) struct model m; /* so that what follows the replayer is aligned too */
};

static inline size_t size_of(struct reader bytes)
{
	return (size_t)(bytes.end - bytes.at);
}

static inline bool is_hex_digit(int digit)
{
	return (digit >= '0' && digit <= '9') || (digit >= 'a' && digit <= 'f');
}

/* Returns the low `bits` bits of a word, sign-extended. */
static inline u64 extend_sign(u64 word, u32 bits)
{
	u64 sign = 1ull << (bits - 1);

	return (word & (sign - 1)) - (word & sign);
}

/* Returns whether this is either word of a power domain's PWRON or PWROFF. */
static inline bool is_power_switch(u64 reg)
{
	return (reg & ~0x74ull) == 0x180 && (reg & 0x30) != 0x30;
}

/* memory.c */
void *grt_allocate(struct grt_replayer *r, u64 size);
void *grt_allocate_high(struct grt_replayer *r, u64 size, size_t alignment);
bool grt_has_room(struct grt_replayer *r, u64 size);
bool grt_require_secure(struct grt_replayer *r, const char *what, u64 address, u64 size);
void grt_write_memory(u64 address, const void *data, u64 size);
u64 *grt_read_slot(struct grt_replayer *r);
void grt_clear_slots(struct grt_replayer *r);

/* reasons.c; the functions that note a failure return false. */
size_t grt_format(char *text, size_t room, const char *format, ...) FORMAT(3);
void grt_hex(char *digits, const u8 *bytes, size_t size);
bool grt_fail(struct grt_replayer *r, enum grt_status status, const char *format, ...) FORMAT(3);
bool grt_unsafe(struct grt_replayer *r, const char *format, ...) FORMAT(2);
bool grt_diverged(struct grt_replayer *r, const char *format, ...) FORMAT(2);

/* reader.c */
struct reader grt_take(struct reader *in, u64 size);
u64 grt_take_number(struct reader *in, size_t size);
bool grt_accept(struct reader *in, const void *bytes, size_t size);
bool grt_expect(struct reader *in, const void *bytes, size_t size);
bool grt_equals(struct reader a, const void *bytes, size_t size);
bool grt_require(struct reader *in, bool condition);
bool grt_read_nil(struct reader *in);
bool grt_read_bool(struct reader *in);
u64 grt_read_word(struct reader *in);
u64 grt_read_unsigned(struct reader *in);
s64 grt_read_signed(struct reader *in);
struct reader grt_read_bytes(struct reader *in);
struct reader grt_read_text(struct reader *in);
u32 grt_read_name(struct reader *in, const char *names);
bool grt_is_array(const struct reader *in);
u32 grt_read_array(struct reader *in);
u32 grt_read_tuple(struct reader *in, u32 least, u32 most);
u32 grt_read_map(struct reader *in);
void grt_skip(struct reader *in, u64 count);

/* The other files, in the order in which a recording meets them. */
bool grt_open_file(struct grt_replayer *r, u32 *version, u8 measurement[32]);
bool grt_appraise(struct grt_replayer *r, struct reader chain, struct reader signed_part, u8 measurement[32]);
bool grt_is_endorsed(struct grt_replayer *r, struct reader saved, const char *measurement, const u8 root_key[32]);
bool grt_verify_body(struct grt_replayer *r, u32 version, const u8 measurement[32]);
u32 grt_enter_segment(struct grt_replayer *r, u32 number, u32 *items);
void grt_check_actions(struct grt_replayer *r, u32 count);
bool grt_prepare_tables(struct grt_replayer *r);
void grt_add_table(struct grt_replayer *r, u64 page, bool aarch64, u32 level);
void grt_check_memory_write(struct grt_replayer *r, u64 address, struct reader data);
bool grt_holds_table(const struct grt_replayer *r, u64 address, u64 size);
bool grt_play(struct grt_replayer *r, u32 segment);
void grt_settled_write(struct grt_replayer *r, u32 reg, u32 value);
u32 grt_settled_wait(struct grt_replayer *r, u32 timeout_us);
void grt_read_size_table(struct grt_replayer *r);
bool grt_check_shape(struct grt_replayer *r, u32 input, const s64 *shape, u64 rank, bool is_state);
void grt_set_shape(struct tensor *tensor, const s64 *shape);
bool grt_fill_size_table(struct grt_replayer *r);
bool grt_read_output_shapes(struct grt_replayer *r);
bool grt_open_chunk(struct grt_replayer *r, const void *shared, size_t size, struct reader *plain);
bool grt_seal_chunk(struct grt_replayer *r, void *shared, size_t size);

#endif
