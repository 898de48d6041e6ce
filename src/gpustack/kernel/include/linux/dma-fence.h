#pragma once

#include <linux/kref.h>
#include <linux/spinlock.h>
#include <linux/wait.h>

/* An event that happens once. It must come first in its allocation, which its last reference frees. */
struct dma_fence {
	struct kref refcount;
	wait_queue_head_t waiters;
	bool happened;
	int error;
};

struct dma_fence_ops {
	const char *(*get_driver_name)(struct dma_fence *fence);
	const char *(*get_timeline_name)(struct dma_fence *fence);
};

void dma_fence_init(struct dma_fence *fence, const struct dma_fence_ops *ops, spinlock_t *lock, u64 context,
		    u64 number);
u64 dma_fence_context_alloc(unsigned int count);
struct dma_fence *dma_fence_get(struct dma_fence *fence);
void dma_fence_put(struct dma_fence *fence);
int dma_fence_signal_locked(struct dma_fence *fence);

/* Returns 0 on a timeout. */
long dma_fence_wait_timeout(struct dma_fence *fence, bool interruptible, long timeout);

#define dma_fence_is_signaled(fence) ((fence)->happened)
#define dma_fence_set_error(fence, code) ((void)((fence)->error = (code)))

/* In Linux these only inform the lock checker. */
#define dma_fence_begin_signalling() true
#define dma_fence_end_signalling(cookie) ((void)(cookie))
