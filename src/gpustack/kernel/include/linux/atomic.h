#pragma once

#include <linux/types.h>

/* No thread is ever preempted, so plain arithmetic is atomic. */
typedef struct {
	int counter;
} atomic_t;

#define ATOMIC_INIT(value) { (value) }
#define atomic_read(atomic) (+(atomic)->counter)
#define atomic_set(atomic, value) ((void)((atomic)->counter = (value)))
#define atomic_add_return(amount, atomic) ((atomic)->counter += (amount))
#define atomic_inc_return(atomic) atomic_add_return(1, atomic)
#define atomic_dec_return(atomic) atomic_add_return(-1, atomic)
#define atomic_add(amount, atomic) ((void)atomic_add_return(amount, atomic))
#define atomic_sub(amount, atomic) atomic_add(-(amount), atomic)
#define atomic_inc(atomic) atomic_add(1, atomic)
#define atomic_dec(atomic) atomic_add(-1, atomic)
#define atomic_dec_and_test(atomic) (!atomic_dec_return(atomic))

static inline int atomic_cmpxchg(atomic_t *atomic, int expected, int wanted)
{
	int found = atomic->counter;

	if (found == expected)
		atomic->counter = wanted;
	return found;
}
