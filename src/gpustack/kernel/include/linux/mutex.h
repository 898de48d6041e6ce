#pragma once

#include <linux/wait.h>

struct mutex {
	struct task_struct *owner;
	wait_queue_head_t waiters;
};

#define DEFINE_MUTEX(name) struct mutex name = { NULL }

void mutex_init(struct mutex *lock);
void mutex_lock(struct mutex *lock);
void mutex_unlock(struct mutex *lock);
