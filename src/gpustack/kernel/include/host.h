/* The seam between the kernel and the machine that hosts it. Drivers have no use for it. */
#pragma once

#include <linux/types.h>

#define HOST_FIRST_EXTENSION 32

/* Suspends the kernel until the host has answered. A signal handler on a kernel stack may call it too. */
uint64_t host_call(uint32_t op, uint64_t a, uint64_t b, uint64_t c, uint64_t d, uint64_t e, uint64_t f);

/* On the stack of any kernel thread, not only the current one. */
bool object_is_on_stack(const void *object);

bool host_is_dma(const void *address);

const void *host_register_address(uint64_t offset);

/* Panics unless the address is that of a register. */
uint32_t host_register_offset(const volatile void *address);

/* Unlike ktime_get, this leaves the clock where it is. */
uint64_t host_clock_ns(void);
