#pragma once

#include <linux/jiffies.h>
#include <linux/kernel.h>

typedef struct wait_queue_head {
	unsigned int sleepers; /* a bit per thread */
} wait_queue_head_t;

#define DECLARE_WAIT_QUEUE_HEAD(name) wait_queue_head_t name = { 0 }

void init_waitqueue_head(wait_queue_head_t *queue);
void wake_up(wait_queue_head_t *queue);

/* Returns the jiffies that are left. */
long __wait_sleep(wait_queue_head_t *queue, long timeout);
void __wait_finish(void);

/* Returns 0 if the condition is still false after `timeout` jiffies, or else the jiffies left, at least 1. */
#define wait_event_timeout(queue, condition, timeout)            \
	({                                                       \
		long __left = (timeout);                         \
		bool __met = (condition);                        \
		while (!__met && __left > 0) {                   \
			__left = __wait_sleep(&(queue), __left); \
			__met = (condition);                     \
		}                                                \
		__wait_finish();                                 \
		__met ? (__left > 0 ? __left : 1) : 0;           \
	})

#define wait_event(queue, condition) ((void)wait_event_timeout(queue, condition, MAX_SCHEDULE_TIMEOUT))
