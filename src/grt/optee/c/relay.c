/*
 * The client in the guest's Linux. It takes the host's requests from a mailbox, and passes them to the pseudo-TA through
 * GlobalPlatform's client API. It is not trusted. grt/optee/guest.py is the mailbox's other end.
 */
#include <err.h>
#include <fcntl.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <tee_client_api.h>
#include <unistd.h>

#include "pta_grt.h"
#include "qemu_layout.h"

#define MAX_DATA (2 << 20)
#define SHELL 0xffffffff /* in place of a command: runs the script in `arguments`, with `data` as its input */

struct mailbox {
	uint32_t command, a, b, transfer, argument_size, data_size;
	uint32_t given; /* how many bytes of `data` the host has filled */
	uint32_t result;
	uint8_t arguments[GRT_PTA_MAX_ARGUMENTS], data[MAX_DATA];
};

static TEEC_Context context;
static TEEC_Session session;
static TEEC_SharedMemory arguments = { .size = GRT_PTA_MAX_ARGUMENTS, .flags = TEEC_MEM_INPUT };
static TEEC_SharedMemory data = { .size = MAX_DATA, .flags = TEEC_MEM_INPUT | TEEC_MEM_OUTPUT };

static void *map_physical(off_t address, size_t size)
{
	int file = open("/dev/mem", O_RDWR | O_CLOEXEC);
	void *mapped = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, file, address);

	if (mapped == MAP_FAILED)
		err(EXIT_FAILURE, "cannot map %#lx", address);
	close(file);
	return mapped;
}

static void invoke(struct mailbox *mailbox)
{
	TEEC_Operation operation = {
		.paramTypes = TEEC_PARAM_TYPES(TEEC_VALUE_INOUT, TEEC_VALUE_INPUT, TEEC_MEMREF_PARTIAL_INPUT,
					       TEEC_MEMREF_PARTIAL_INOUT),
		.params = { { .value = { mailbox->a, mailbox->b } },
			    { .value = { mailbox->transfer } },
			    { .memref = { &arguments, mailbox->argument_size } },
			    { .memref = { &data, mailbox->data_size } } },
	};

	mailbox->result = TEEC_InvokeCommand(&session, mailbox->command, &operation, NULL);
	mailbox->a = operation.params[0].value.a;
	mailbox->b = mailbox->result ? 0 : operation.params[0].value.b;
}

/* Leaves the script's exit status in `a`, and its output in `data`. */
static void run_script(struct mailbox *mailbox)
{
	int input = open("/input", O_RDWR | O_CREAT | O_TRUNC | O_CLOEXEC, 0600);
	int output = open("/output", O_RDWR | O_CREAT | O_TRUNC | O_CLOEXEC, 0600);
	char *script = strndup(arguments.buffer, mailbox->argument_size);
	int status;

	if (!script || output < 0 || pwrite(input, data.buffer, mailbox->given, 0) != mailbox->given)
		err(EXIT_FAILURE, "cannot prepare a script");
	if (!vfork()) {
		dup2(input, STDIN_FILENO);
		dup2(output, STDOUT_FILENO);
		dup2(output, STDERR_FILENO);
		execl("/bin/sh", "sh", "-c", script, NULL);
		_exit(127);
	}
	if (wait(&status) < 0)
		err(EXIT_FAILURE, "cannot run a script");
	mailbox->a = WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
	mailbox->b = pread(output, data.buffer, MAX_DATA, 0);
	mailbox->result = TEEC_SUCCESS;
	close(input);
	close(output);
	free(script);
}

int main(void)
{
	static const TEEC_UUID uuid = GRT_PTA_UUID;
	struct mailbox *mailbox = map_physical(MAILBOX_BASE, sizeof(*mailbox));
	volatile uint32_t *doorbell = map_physical(DOORBELL_BASE, sizeof(*doorbell));
	TEEC_Result result;

	if ((result = TEEC_InitializeContext(NULL, &context)) ||
	    (result = TEEC_OpenSession(&context, &session, &uuid, TEEC_LOGIN_PUBLIC, NULL, NULL, NULL)) ||
	    (result = TEEC_AllocateSharedMemory(&context, &arguments)) ||
	    (result = TEEC_AllocateSharedMemory(&context, &data)))
		errx(EXIT_FAILURE, "cannot open the pseudo-TA: error %#x", result);
	for (;;) {
		__sync_synchronize();
		(void)*doorbell;
		__sync_synchronize();
		memcpy(arguments.buffer, mailbox->arguments, mailbox->argument_size);
		memcpy(data.buffer, mailbox->data, mailbox->given);
		if (mailbox->command == SHELL)
			run_script(mailbox);
		else
			invoke(mailbox);
		memcpy(mailbox->data, data.buffer, mailbox->b);
	}
}
