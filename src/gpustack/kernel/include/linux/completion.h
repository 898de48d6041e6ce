#pragma once

#include <linux/wait.h>

struct completion {
	unsigned int unclaimed;
	wait_queue_head_t waiters;
};

#define init_completion(event) ((void)(*(event) = (struct completion){ 0 }))
#define reinit_completion(event) ((void)((event)->unclaimed = 0))
#define wait_for_completion(event) ((void)wait_for_completion_timeout(event, MAX_SCHEDULE_TIMEOUT))

static inline void complete(struct completion *event)
{
	event->unclaimed++;
	wake_up(&event->waiters);
}

static inline unsigned long wait_for_completion_timeout(struct completion *event, unsigned long timeout)
{
	long left = wait_event_timeout(event->waiters, event->unclaimed, timeout);

	if (left)
		event->unclaimed--;
	return left;
}
