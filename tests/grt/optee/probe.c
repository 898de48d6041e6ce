/* What root in the guest's Linux tries against the secure world. Its input is a recording, and it prints what happened. */
#define _GNU_SOURCE
#include <elf.h>
#include <err.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <tee_client_api.h>
#include <unistd.h>

#include "grt_replay.h"
#include "pta_grt.h"

#define TYPES TEEC_PARAM_TYPES(TEEC_VALUE_INOUT, TEEC_VALUE_INPUT, TEEC_MEMREF_PARTIAL_INPUT, TEEC_MEMREF_PARTIAL_INOUT)

static TEEC_Context context;
static TEEC_Session session;
static TEEC_SharedMemory arguments = { .size = 2 * GRT_PTA_MAX_ARGUMENTS, .flags = TEEC_MEM_INPUT };
static TEEC_SharedMemory data = { .size = 2 << 20, .flags = TEEC_MEM_INPUT | TEEC_MEM_OUTPUT };
static uint8_t recording[1 << 20];
static size_t recording_size;
static const char *skeleton_hash;

/* Returns GlobalPlatform's error, or else the replayer's status. */
static uint32_t call(uint32_t command, uint32_t a, uint32_t b, uint32_t transfer, size_t argument_size, size_t data_size)
{
	TEEC_Operation operation = { .paramTypes = TYPES,
				     .params = { { .value = { a, b } },
						 { .value = { transfer } },
						 { .memref = { &arguments, argument_size } },
						 { .memref = { &data, data_size } } } };

	return TEEC_InvokeCommand(&session, command, &operation, NULL) ?: operation.params[0].value.a;
}

static uint32_t receive(void)
{
	memcpy(data.buffer, recording, recording_size);
	return call(GRT_PTA_RECEIVE, 0, 0, 0, 0, recording_size);
}

static uint32_t open_and_set_up(void)
{
	memcpy(arguments.buffer, skeleton_hash, GRT_HASH_DIGITS);
	return call(GRT_PTA_OPEN, 0, 0, 0, 0, 0) ?: call(GRT_PTA_LOAD, 0, 0, 0, GRT_HASH_DIGITS, 0) ?:
						    call(GRT_PTA_SET_UP, 0, 0, 0, 0, 0);
}

/* Loads a model, puts bytes in its weights, and stays until it is killed. */
static void hold(void)
{
	uint32_t status = receive() ?: call(GRT_PTA_OPEN, 0, 0, 0, 0, 0);

	memcpy(arguments.buffer, skeleton_hash, GRT_HASH_DIGITS);
	memset(data.buffer, 0x5a, 64);
	status = status ?: call(GRT_PTA_LOAD, 0, 0, 0, GRT_HASH_DIGITS, 0);
	printf("%#x\n", status ?: call(GRT_PTA_COPY, 0, 0, GRT_PUT_WEIGHTS, 0, 64));
	fflush(stdout);
	pause();
}

static volatile int racing = 1;

static void *flip_bits(void *unused)
{
	while (racing) {
		((volatile uint8_t *)data.buffer)[rand() % recording_size] ^= 1 << rand() % 8;
		usleep(rand() % 2000);
	}
	return NULL;
}

/* The first line is for a file that is wrecked once it has been passed, and the others for one that changes at any time. */
static void race(void)
{
	uint32_t status = receive();
	pthread_t thread;

	memset(data.buffer, 0xff, recording_size);
	printf("%u\n", status ?: open_and_set_up() ?: call(GRT_PTA_RUN, 0, 1, 0, 0, 0));
	pthread_create(&thread, NULL, flip_bits, NULL);
	/* A flip seldom falls between the file's copy and its call, so this goes on until one has. */
	for (int round = 0, refused = 0; round < 60 || (!refused && round < 1500); round++) {
		status = receive() ?: open_and_set_up() ?: call(GRT_PTA_RUN, 0, 1, 0, 0, 0);
		refused |= status == GRT_REFUSED;
		printf("%u\n", status);
	}
	racing = 0;
	pthread_join(thread, NULL);
}

static uint32_t awkward(uint32_t most)
{
	static const uint32_t values[] = { 0, 0, 0, 1, 1, 2, 3, 4, 8, 16, 60, 64, 80, 4096, 1 << 20, 0x7fffffff, 0xffffffff };
	uint32_t value = values[rand() % (sizeof(values) / sizeof(*values))];

	return value > most ? most : value;
}

/* Prints the answers to four calls of the wrong form, and then to many with awkward numbers on a loaded model. */
static void misuse(void)
{
	TEEC_Operation values = { .paramTypes = TEEC_PARAM_TYPES(TEEC_VALUE_INOUT, TEEC_VALUE_INPUT, TEEC_VALUE_INPUT,
								 TEEC_VALUE_INOUT),
				  .params = { [3] = { .value = { 0x80000000, 4096 } } } };
	TEEC_Operation null = { .paramTypes = TEEC_PARAM_TYPES(TEEC_VALUE_INOUT, TEEC_VALUE_INPUT, TEEC_MEMREF_TEMP_INPUT,
							       TEEC_MEMREF_TEMP_INOUT),
				.params = { [3] = { .tmpref = { NULL, 4096 } } } };
	uint32_t status = GRT_MISUSE;

	printf("%#x\n", TEEC_InvokeCommand(&session, GRT_PTA_RECEIVE, &values, NULL));
	printf("%#x\n", TEEC_InvokeCommand(&session, GRT_PTA_RECEIVE, &null, NULL));
	printf("%#x\n", call(GRT_PTA_SET_SHAPES, 0, 0, 0, GRT_PTA_MAX_ARGUMENTS + 8, 0));
	printf("%#x\n", call(GRT_PTA_SEAL + 1, 0, 0, 0, 0, 0));
	for (int round = 0; round < 300; round++) {
		if (status != GRT_OK && status < TEEC_ERROR_GENERIC && (receive() || open_and_set_up()))
			errx(1, "the honest recording no longer loads");
		for (int word = 0; word < 32; word++)
			((uint32_t *)arguments.buffer)[word] = awkward(~0u);
		status = call(rand() % (GRT_PTA_SEAL + 1), awkward(~0u), awkward(~0u), rand() % 5,
			      awkward(arguments.size), awkward(data.size));
		printf("%#x\n", status);
	}
}

/* Counts a marker in all of Linux's RAM. It is given with its bits inverted, so that this search does not put it there. */
static void scan(const uint8_t *inverted, size_t size)
{
	static uint8_t block[(1 << 20) + 256];
	int core = open("/proc/kcore", O_RDONLY);
	size_t found = 0, searched = 0;
	Elf64_Ehdr header;
	Elf64_Phdr segment;

	if (pread(core, &header, sizeof(header), 0) < 0)
		err(1, "/proc/kcore");
	for (int number = 0; number < header.e_phnum; number++) {
		if (pread(core, &segment, sizeof(segment), header.e_phoff + number * sizeof(segment)) < 0)
			err(1, "/proc/kcore");
		for (size_t at = 0; segment.p_type == PT_LOAD && segment.p_paddr != ~0ul && at < segment.p_filesz; at += 1 << 20) {
			size_t left = segment.p_filesz - at;
			ssize_t got = pread(core, block, left < sizeof(block) ? left : sizeof(block), segment.p_offset + at);

			if (got < (ssize_t)size)
				err(1, "/proc/kcore");
			searched += got;
			for (uint8_t *next = block; (next = memchr(next, inverted[0] ^ 0xff, block + got - size - next)); next++) {
				size_t same = 0;

				while (same < size && (next[same] ^ inverted[same]) == 0xff)
					same++;
				found += same == size;
			}
		}
	}
	printf("%zu %zu\n", found, searched >> 20);
}

int main(int count, char **words)
{
	static const TEEC_UUID uuid = GRT_PTA_UUID;

	recording_size = fread(recording, 1, sizeof(recording), stdin);
	if (!strcmp(words[1], "scan")) {
		scan(recording, recording_size);
		return 0;
	}
	skeleton_hash = words[2];
	if (TEEC_InitializeContext(NULL, &context) || TEEC_OpenSession(&context, &session, &uuid, 0, NULL, NULL, NULL) ||
	    TEEC_AllocateSharedMemory(&context, &arguments) || TEEC_AllocateSharedMemory(&context, &data))
		errx(1, "cannot open the pseudo-TA");
	if (!strcmp(words[1], "hold"))
		hold();
	else if (!strcmp(words[1], "race"))
		race();
	else
		misuse();
	return 0;
}
