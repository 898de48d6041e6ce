/*
 * A SIGSEGV handler that tells the shim when the driver touches a protected page of GPU memory. The shim
 * then unprotects the page, and the access is retried. trapped_memory.py sets the protection.
 */
#define _GNU_SOURCE
#include <signal.h>
#include <stddef.h>
#include <stdint.h>

#define TRAP_OP 64

uint64_t host_call(uint32_t op, uint64_t a, uint64_t b, uint64_t c, uint64_t d, uint64_t e, uint64_t f);

static uintptr_t watched;
static size_t watched_size;
static struct sigaction previous;

void grt_trap_remove(void)
{
	sigaction(SIGSEGV, &previous, NULL);
}

static void on_fault(int number, siginfo_t *info, void *context)
{
	uintptr_t offset = (uintptr_t)info->si_addr - watched;

	(void)number;
	(void)context;
	if (offset < watched_size)
		host_call(TRAP_OP, offset, 0, 0, 0, 0, 0);
	else
		grt_trap_remove(); /* a real crash: the access faults again, without this handler */
}

void grt_trap_install(uintptr_t address, size_t size)
{
	/* After a stray access the handler never returns, so it must not leave the signal blocked. */
	struct sigaction action = { .sa_sigaction = on_fault, .sa_flags = SA_SIGINFO | SA_NODEFER };

	watched = address;
	watched_size = size;
	sigaction(SIGSEGV, &action, &previous);
}
