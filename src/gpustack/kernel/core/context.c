/* Switches among the threads' stacks, and to the machine (machine.py), which calls the kernel_* functions. */
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <ucontext.h>

#include "internal.h"

#define STACK_SIZE (1 << 20) /* room for signal frames, and for drivers built with instrumentation */
#define GUARD_SIZE (1 << 16) /* the largest page size of any host */
#define MAX_ARGUMENTS 6

typedef uint64_t (*entry_point)(uint64_t, uint64_t, uint64_t, uint64_t, uint64_t, uint64_t);

uint64_t kernel_mailbox[MAX_ARGUMENTS];
enum thread_id current_id = CALLER_THREAD;

static char stacks[THREAD_COUNT][2 * GUARD_SIZE + STACK_SIZE];
static ucontext_t contexts[THREAD_COUNT], host_context;
static bool running;
static uint32_t host_op;
static uint64_t host_answer;
static entry_point call_function;
static uint64_t call_arguments[MAX_ARGUMENTS];

uint64_t host_call(uint32_t op, uint64_t a, uint64_t b, uint64_t c, uint64_t d, uint64_t e, uint64_t f)
{
	if (!running) {
		fputs("host_call from outside the kernel's threads: use MiniKernel.call\n", stderr);
		abort();
	}
	host_op = op;
	kernel_mailbox[0] = a;
	kernel_mailbox[1] = b;
	kernel_mailbox[2] = c;
	kernel_mailbox[3] = d;
	kernel_mailbox[4] = e;
	kernel_mailbox[5] = f;
	swapcontext(&contexts[current_id], &host_context);
	return host_answer;
}

/* Runs the kernel until its next host call, and returns that call's operation. */
uint32_t kernel_resume(uint64_t answer)
{
	host_answer = answer;
	running = true;
	swapcontext(&host_context, &contexts[current_id]);
	running = false;
	return host_op;
}

void context_switch(enum thread_id next)
{
	enum thread_id previous = current_id;

	current_id = next;
	if (next != previous)
		swapcontext(&contexts[previous], &contexts[next]);
}

bool object_is_on_stack(const void *object)
{
	return (uintptr_t)object - (uintptr_t)stacks < sizeof(stacks);
}

void kernel_prepare_call(entry_point function, const uint64_t *arguments)
{
	call_function = function;
	for (int i = 0; i < MAX_ARGUMENTS; i++)
		call_arguments[i] = arguments[i];
}

static void caller_thread(void)
{
	for (;;) {
		const uint64_t *with = call_arguments;
		uint64_t result = call_function(with[0], with[1], with[2], with[3], with[4], with[5]);

		check_no_spinlocks("a call");
		yield_to_others();
		host_request(HOST_RETURN, result, 0, 0);
	}
}

static bool create_thread(enum thread_id id, void (*body)(void))
{
	char *guard = (char *)ALIGN((uintptr_t)stacks[id], GUARD_SIZE);
	ucontext_t *context = &contexts[id];

	if (mprotect(guard, GUARD_SIZE, PROT_NONE) || getcontext(context))
		return false;
	context->uc_stack.ss_sp = guard + GUARD_SIZE;
	context->uc_stack.ss_size = STACK_SIZE;
	makecontext(context, body, 0);
	return true;
}

int kernel_boot(uint64_t window_size, uint64_t dma_base, uint64_t dma_size, uint64_t dma_cpu_address)
{
	io_init(window_size);
	dma_init(dma_base, dma_size, dma_cpu_address);
	scheduler_init();
	return create_thread(INTERRUPT_THREAD, interrupt_thread) && create_thread(WORK_THREAD, work_thread) &&
	       create_thread(CALLER_THREAD, caller_thread);
}

void kernel_halt(void)
{
	slab_free_all();
}
