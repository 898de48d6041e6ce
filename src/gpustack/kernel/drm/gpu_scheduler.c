/* DRM's scheduler. The kernel's work thread starts each job, and waits for it. */
#include <drm/gpu_scheduler.h>
#include <linux/of.h>

static int run(struct drm_gpu_scheduler *scheduler, struct drm_sched_job *job)
{
	struct dma_fence *done = scheduler->ops->run_job(job);
	int error;

	if (!done || IS_ERR(done))
		return PTR_ERR(done);
	if (dma_fence_wait_timeout(done, false, scheduler->timeout)) {
		error = done->error;
	} else {
		scheduler->ops->timedout_job(job);
		error = -ETIMEDOUT;
	}
	dma_fence_put(done);
	return error;
}

static void run_all(struct work_struct *work)
{
	struct drm_gpu_scheduler *scheduler = container_of(work, struct drm_gpu_scheduler, work);

	while (!list_empty(&scheduler->waiting)) {
		struct drm_sched_job *job = list_first_entry(&scheduler->waiting, struct drm_sched_job, link);

		list_del(&job->link);
		atomic_inc(&scheduler->hw_rq_count);
		dma_fence_set_error(&job->s_fence->finished, run(scheduler, job));
		atomic_dec(&scheduler->hw_rq_count);
		dma_fence_signal_locked(&job->s_fence->finished);
		scheduler->ops->free_job(job);
	}
}

int __drm_sched_init(struct drm_gpu_scheduler *scheduler, const struct drm_sched_init_args *args)
{
	u32 timeout_ms;

	*scheduler = (struct drm_gpu_scheduler){ .ops = args->ops, .timeout = args->timeout };
	if (!of_property_read_u32(args->dev->of_node, "job-timeout-ms", &timeout_ms))
		scheduler->timeout = msecs_to_jiffies(timeout_ms);
	INIT_LIST_HEAD(&scheduler->waiting);
	INIT_WORK(&scheduler->work, run_all);
	return 0;
}

void drm_sched_fini(struct drm_gpu_scheduler *scheduler)
{
	flush_work(&scheduler->work);
}

int drm_sched_entity_init(struct drm_sched_entity *entity, enum drm_sched_priority priority,
			  struct drm_gpu_scheduler **schedulers, unsigned int count, atomic_t *guilty)
{
	if (!count)
		return -EINVAL;
	entity->scheduler = schedulers[0];
	return 0;
}

void drm_sched_entity_destroy(struct drm_sched_entity *entity)
{
	flush_work(&entity->scheduler->work);
}

int drm_sched_job_init(struct drm_sched_job *job, struct drm_sched_entity *entity, void *owner)
{
	job->entity = entity;
	job->s_fence = kzalloc(sizeof(*job->s_fence), GFP_KERNEL);
	if (!job->s_fence)
		return -ENOMEM;
	dma_fence_init(&job->s_fence->finished, NULL, NULL, 0, 0);
	return 0;
}

void drm_sched_entity_push_job(struct drm_sched_job *job)
{
	list_add_tail(&job->link, &job->entity->scheduler->waiting);
	schedule_work(&job->entity->scheduler->work);
}

void drm_sched_job_cleanup(struct drm_sched_job *job)
{
	dma_fence_put(&job->s_fence->finished);
	job->s_fence = NULL;
}
