/*
 * Verifies and replays grt's recordings, as docs/formats.md specifies them. It is freestanding C11, keeps all its
 * state in the arena that it is given, and reaches the machine only through grt_board.h.
 *
 * The order of calls is grt_receive, grt_open, grt_load, the weights, grt_set_up, and then any number of runs.
 * From grt_receive until grt_unload the GPU is locked.
 *
 * An argument named `shared` may lie in memory that the normal world changes meanwhile: each of its bytes is copied
 * once, and only the copy is looked at. Every other argument must be the caller's own. No number is trusted.
 */
#ifndef GRT_REPLAY_H
#define GRT_REPLAY_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* An arena of this size holds any recording within the format's limits. A smaller one refuses the largest. */
#define GRT_FULL_ARENA ((size_t)256 << 20)

#define GRT_HASH_DIGITS 64 /* of a skeleton's hash, in hex */
#define GRT_SEAL_ID_SIZE 16
#define GRT_MAX_CHUNK (1 << 20) /* of weights that are sealed together */
#define GRT_SEAL_OVERHEAD 60

enum grt_status {
	GRT_OK,
	/* These leave the model loaded, and its state as it was. */
	GRT_BAD_INDEX, /* the run met an index that is out of range */
	GRT_BAD_SHAPE,
	GRT_CHECK_FAILED, /* the run met a size that is out of range; see grt_failed_check */
	/* These unload it. */
	GRT_MALFORMED, /* a file is of another kind, unreadable, from a later release or too large for this device */
	GRT_REFUSED, /* a file was altered, or is untrusted, unsafe or for another device */
	GRT_DIVERGED, /* the GPU has not answered as recorded */
	GRT_MISUSE, /* a call is out of turn, or has an argument that is out of range */
};

enum grt_transfer { GRT_PUT_WEIGHTS, GRT_PUT_INPUTS, GRT_GET_INPUTS, GRT_GET_OUTPUTS };

/* An output that becomes an input of the next run. */
struct grt_feedback {
	uint32_t output, input;
};

struct grt_replayer;

/*
 * Returns an idle replayer, or NULL if the provisioning record is unreadable or the arena too small. That record holds
 * the device's identity and policy, and is copied. The arena is aligned to 16 bytes, and neither the normal world nor
 * the GPU may reach it. It must therefore lie outside the GPU's memory, which the last two arguments give.
 */
struct grt_replayer *grt_start(void *arena, size_t arena_size, const uint8_t *provisioning, size_t provisioning_size,
			       uint64_t memory_base, uint64_t memory_size);

/* Says, in printable ASCII, why the last call has failed and what to do about it. */
const char *grt_reason(const struct grt_replayer *replayer);

/* Replays any teardown, resets, scrubs and unlocks the GPU, and wipes the arena's secrets. */
void grt_unload(struct grt_replayer *replayer);
/* Returns whether it holds neither the GPU nor weights that are being sealed. */
bool grt_is_idle(const struct grt_replayer *replayer);

/* Takes the next piece of a recording's file. Offset 0 starts anew: it unloads, and locks, resets and scrubs the GPU. */
enum grt_status grt_receive(struct grt_replayer *replayer, uint64_t offset, const void *shared, size_t size);
/* Verifies the file that has been received. */
enum grt_status grt_open(struct grt_replayer *replayer);

/* Prepares for the weights of the skeleton with this hash. They are sealed if `seal_id` is not NULL. */
enum grt_status grt_load(struct grt_replayer *replayer, const char skeleton_hash[GRT_HASH_DIGITS],
			 const uint8_t *seal_id);
/* Takes the next chunk of sealed weights. */
enum grt_status grt_unseal(struct grt_replayer *replayer, const void *shared, size_t size);
/* Replays the set-up. Sealed weights must be complete. */
enum grt_status grt_set_up(struct grt_replayer *replayer);

/*
 * Copies to or from `offset` in the listed tensors, as if they lay end to end with their present shapes. For weights,
 * `count` is 0 and stands for all of them. Outputs can be read only after a run has ended an entry point.
 */
enum grt_status grt_copy(struct grt_replayer *replayer, enum grt_transfer transfer, const uint32_t *tensors,
			 size_t count, uint64_t offset, void *shared, size_t size);

/* Sets all or none of some inputs' shapes. For each, `words` has its index, its rank and then its sizes. */
enum grt_status grt_set_shapes(struct grt_replayer *replayer, const int64_t *words, size_t count);
/* Makes the next run draw the random numbers of run number `run`, after this seed unless it is NULL. */
enum grt_status grt_seed(struct grt_replayer *replayer, const uint64_t *seed, uint64_t run);

/*
 * Replays layers from `start`, which begins an entry point or is where the last run stopped, up to `stop`. If that ends
 * an entry point, the outputs in `feedback` are then copied to their inputs: all of them, or on a failure none.
 */
enum grt_status grt_run(struct grt_replayer *replayer, uint32_t start, uint32_t stop,
			const struct grt_feedback *feedback, size_t count);

/* Gives the rank and then the sizes of each output of the last run. `count` is the room before, and the use after. */
enum grt_status grt_output_shapes(struct grt_replayer *replayer, int64_t *words, size_t *count);
/* Gives the size table's first four cells, after GRT_CHECK_FAILED. */
void grt_failed_check(const struct grt_replayer *replayer, int64_t cells[4]);

/* Unloads, and begins to seal the weights of one skeleton under a new id. */
enum grt_status grt_begin_sealing(struct grt_replayer *replayer, const char skeleton_hash[GRT_HASH_DIGITS],
				  uint8_t seal_id[GRT_SEAL_ID_SIZE]);
/* Seals the next 1 to GRT_MAX_CHUNK bytes. The result replaces them, and is GRT_SEAL_OVERHEAD bytes longer. */
enum grt_status grt_seal(struct grt_replayer *replayer, void *shared, size_t size);

#endif
