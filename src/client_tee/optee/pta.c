/*
 * The pseudo-TA, through which Linux calls the replayer. It knows OP-TEE, but no board.
 *
 * OP-TEE lets one call at a time into it. Linux can change the two buffers during a call, so `arguments` is copied before
 * anything looks at it, and `data` goes only to those parameters of the replayer that are named `shared`.
 */
#include <kernel/pseudo_ta.h>
#include <string.h>

#include "board.h"
#include "grt_replay.h"
#include "pta_grt.h"

struct call {
	uint32_t a, b, transfer;
	size_t argument_size, data_size;
	void *data;
	size_t returned; /* how many bytes of `data` hold a result */
	enum grt_status status;
};

static struct grt_replayer *replayer;
static uintptr_t sessions_opened, owner;

static union {
	char hash[GRT_HASH_DIGITS];
	uint8_t bytes[GRT_PTA_MAX_ARGUMENTS];
	uint32_t tensors[GRT_PTA_MAX_ARGUMENTS / sizeof(uint32_t)];
	uint64_t numbers[GRT_PTA_MAX_ARGUMENTS / sizeof(uint64_t)];
	int64_t words[GRT_PTA_MAX_ARGUMENTS / sizeof(int64_t)];
	struct grt_feedback feedback[GRT_PTA_MAX_ARGUMENTS / sizeof(struct grt_feedback)];
} own;

/* Copies a result to the caller, if it has left room. */
static bool give(struct call *call, const void *result, size_t size)
{
	if (size > call->data_size)
		return false;
	if (size)
		memcpy(call->data, result, size);
	call->returned = size;
	return true;
}

/* Returns false if the buffers' sizes do not suit the command. */
static bool carry_out(uint32_t command, struct call *call)
{
	uint64_t offset = (uint64_t)call->b << 32 | call->a;
	size_t size = call->argument_size, count = 0;
	uint8_t seal_id[GRT_SEAL_ID_SIZE] = { 0 };

	switch (command) {
	case GRT_PTA_REASON:
		return give(call, grt_reason(replayer), strlen(grt_reason(replayer)));
	case GRT_PTA_UNLOAD:
		grt_unload(replayer);
		return true;
	case GRT_PTA_RECEIVE:
		call->status = grt_receive(replayer, offset, call->data, call->data_size);
		return true;
	case GRT_PTA_OPEN:
		call->status = grt_open(replayer);
		return true;
	case GRT_PTA_LOAD:
		if (size != GRT_HASH_DIGITS && size != GRT_HASH_DIGITS + GRT_SEAL_ID_SIZE)
			return false;
		call->status = grt_load(replayer, own.hash, size > GRT_HASH_DIGITS ? own.bytes + GRT_HASH_DIGITS : NULL);
		return true;
	case GRT_PTA_UNSEAL:
		call->status = grt_unseal(replayer, call->data, call->data_size);
		return true;
	case GRT_PTA_SET_UP:
		call->status = grt_set_up(replayer);
		return true;
	case GRT_PTA_COPY:
		if (size % sizeof(*own.tensors) || call->transfer > GRT_GET_OUTPUTS)
			return false;
		call->status = grt_copy(replayer, call->transfer, own.tensors, size / sizeof(*own.tensors), offset,
					call->data, call->data_size);
		if (call->status == GRT_OK && call->transfer >= GRT_GET_INPUTS)
			call->returned = call->data_size;
		return true;
	case GRT_PTA_SET_SHAPES:
		if (size % sizeof(*own.words))
			return false;
		call->status = grt_set_shapes(replayer, own.words, size / sizeof(*own.words));
		return true;
	case GRT_PTA_SEED:
		if (size != sizeof(*own.numbers) && size != 2 * sizeof(*own.numbers))
			return false;
		call->status = grt_seed(replayer, size > sizeof(*own.numbers) ? &own.numbers[1] : NULL, own.numbers[0]);
		return true;
	case GRT_PTA_RUN:
		if (size % sizeof(*own.feedback))
			return false;
		call->status = grt_run(replayer, call->a, call->b, own.feedback, size / sizeof(*own.feedback));
		return true;
	case GRT_PTA_OUTPUT_SHAPES:
		count = ARRAY_SIZE(own.words);
		call->status = grt_output_shapes(replayer, own.words, &count);
		return call->status != GRT_OK || give(call, own.words, count * sizeof(*own.words));
	case GRT_PTA_FAILED_CHECK:
		grt_failed_check(replayer, own.words);
		return give(call, own.words, 4 * sizeof(*own.words));
	case GRT_PTA_BEGIN_SEALING:
		if (size != GRT_HASH_DIGITS || call->data_size < sizeof(seal_id))
			return false;
		call->status = grt_begin_sealing(replayer, own.hash, seal_id);
		return call->status != GRT_OK || give(call, seal_id, sizeof(seal_id));
	case GRT_PTA_SEAL:
		if (call->data_size < GRT_SEAL_OVERHEAD)
			return false;
		call->status = grt_seal(replayer, call->data, call->data_size - GRT_SEAL_OVERHEAD);
		if (call->status == GRT_OK)
			call->returned = call->data_size;
		return true;
	default:
		return false;
	}
}

static TEE_Result invoke(void *session, uint32_t command, uint32_t types, TEE_Param parameters[TEE_NUM_PARAMS])
{
	struct call call = { .status = GRT_OK };

	if (types != TEE_PARAM_TYPES(TEE_PARAM_TYPE_VALUE_INOUT, TEE_PARAM_TYPE_VALUE_INPUT,
				     TEE_PARAM_TYPE_MEMREF_INPUT, TEE_PARAM_TYPE_MEMREF_INOUT))
		return TEE_ERROR_BAD_PARAMETERS;
	call.a = parameters[0].value.a;
	call.b = parameters[0].value.b;
	call.transfer = parameters[1].value.a;
	call.argument_size = parameters[2].memref.size;
	call.data = parameters[3].memref.buffer;
	call.data_size = parameters[3].memref.size;
	if (call.argument_size > sizeof(own) || (call.argument_size && !parameters[2].memref.buffer) ||
	    (call.data_size && !call.data))
		return TEE_ERROR_BAD_PARAMETERS;
	if (owner != (uintptr_t)session && !grt_is_idle(replayer))
		return TEE_ERROR_BUSY;
	owner = (uintptr_t)session;
	if (call.argument_size)
		memcpy(&own, parameters[2].memref.buffer, call.argument_size);
	if (!carry_out(command, &call))
		return TEE_ERROR_BAD_PARAMETERS;
	parameters[0].value.a = call.status;
	parameters[0].value.b = call.returned;
	return TEE_SUCCESS;
}

static TEE_Result open_session(uint32_t types __unused, TEE_Param parameters[TEE_NUM_PARAMS] __unused, void **session)
{
	if (!replayer)
		replayer = board_start_replayer();
	*session = (void *)++sessions_opened;
	return replayer ? TEE_SUCCESS : TEE_ERROR_BAD_STATE;
}

/* Linux's driver also closes the sessions of a client that has died. */
static void close_session(void *session)
{
	if (owner == (uintptr_t)session)
		grt_unload(replayer);
}

pseudo_ta_register(.uuid = GRT_PTA_UUID, .name = "grt", .flags = PTA_DEFAULT_FLAGS,
		   .open_session_entry_point = open_session, .close_session_entry_point = close_session,
		   .invoke_command_entry_point = invoke);
