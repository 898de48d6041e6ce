/*
 * The interface of grt's pseudo-TA, for a client of GlobalPlatform's TEE Client API. Each command stands for the function
 * of grt_replay.h that has its name. All take the same four parameters, and a buffer that one does not use may be empty:
 *
 *   0  value, in and out   `numbers`. Afterwards a is an enum grt_status, and b counts the bytes put in `data`
 *   1  value, in           `transfer` in a
 *   2  memory, in          `arguments`, of at most GRT_PTA_MAX_ARGUMENTS bytes
 *   3  memory, in and out  `data`
 *
 * An offset has its low half in a. The result is TEE_SUCCESS whatever the status, TEE_ERROR_BAD_PARAMETERS if nothing was
 * done, or TEE_ERROR_BUSY while another session holds the GPU. Closing a session unloads its model.
 */
#ifndef PTA_GRT_H
#define PTA_GRT_H

#define GRT_PTA_UUID { 0x5d1f7c62, 0x93ab, 0x4e07, { 0xb1, 0x4c, 0x67, 0x72, 0x74, 0x2e, 0x8a, 0x35 } }

#define GRT_PTA_MAX_ARGUMENTS (256 * 1024)

enum grt_pta_command {
	GRT_PTA_REASON, /* data: receives the text */
	GRT_PTA_UNLOAD,
	GRT_PTA_RECEIVE, /* numbers: the offset. data: a piece of the file */
	GRT_PTA_OPEN,
	GRT_PTA_LOAD, /* arguments: the skeleton's hash, and then any seal id */
	GRT_PTA_UNSEAL, /* data: a chunk */
	GRT_PTA_SET_UP,
	GRT_PTA_COPY, /* numbers: the offset. arguments: the tensors. data: the bytes */
	GRT_PTA_SET_SHAPES, /* arguments: the words */
	GRT_PTA_SEED, /* arguments: the run's number, and then any seed */
	GRT_PTA_RUN, /* numbers: start and stop. arguments: the feedback */
	GRT_PTA_OUTPUT_SHAPES, /* data: receives the words */
	GRT_PTA_FAILED_CHECK, /* data: receives the cells */
	GRT_PTA_BEGIN_SEALING, /* arguments: the skeleton's hash. data: receives the seal id */
	GRT_PTA_SEAL, /* data: a chunk and then room for GRT_SEAL_OVERHEAD bytes; receives the result */
};

#endif
