/* Linux's DMA fences: one-time events, through which a DRM driver signals that a job has ended. */
#include <linux/dma-fence.h>
#include <linux/slab.h>

void dma_fence_init(struct dma_fence *fence, const struct dma_fence_ops *ops, spinlock_t *lock, u64 context,
		    u64 number)
{
	*fence = (struct dma_fence){ .happened = false };
	kref_init(&fence->refcount);
	init_waitqueue_head(&fence->waiters);
}

u64 dma_fence_context_alloc(unsigned int count)
{
	static u64 taken;

	taken += count;
	return taken - count + 1;
}

struct dma_fence *dma_fence_get(struct dma_fence *fence)
{
	if (fence)
		kref_get(&fence->refcount);
	return fence;
}

static void release(struct kref *count)
{
	kfree(container_of(count, struct dma_fence, refcount));
}

void dma_fence_put(struct dma_fence *fence)
{
	if (fence)
		kref_put(&fence->refcount, release);
}

int dma_fence_signal_locked(struct dma_fence *fence)
{
	if (fence->happened)
		return -EINVAL;
	fence->happened = true;
	wake_up(&fence->waiters);
	return 0;
}

long dma_fence_wait_timeout(struct dma_fence *fence, bool interruptible, long timeout)
{
	return wait_event_timeout(fence->waiters, fence->happened, timeout);
}
