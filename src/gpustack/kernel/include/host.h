/* The interface between the kernel and its host, which here means machine.py. Drivers do not use it. */
#pragma once

#include <linux/types.h>

#define HOST_FIRST_EXTENSION 32

/* Suspends the kernel until the host has answered. A signal handler on a kernel stack may call it too. */
uint64_t host_call(uint32_t op, uint64_t a, uint64_t b, uint64_t c, uint64_t d, uint64_t e, uint64_t f);

/* Returns whether the object is on the stack of any kernel thread, not only the current one. */
bool object_is_on_stack(const void *object);

bool host_is_dma(const void *address);

const void *host_register_address(uint64_t offset);

/* Returns the offset of the register at this address, and panics if there is none. */
uint32_t host_register_offset(const volatile void *address);

/* Returns the time. Unlike ktime_get, it does not advance the clock. */
uint64_t host_clock_ns(void);

/* Advances the clock by time that the GPU has already seen pass. */
void host_clock_skip(uint64_t nanoseconds);
