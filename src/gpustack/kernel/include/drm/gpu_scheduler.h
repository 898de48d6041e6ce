#pragma once

#include <drm/drm_device.h>
#include <linux/atomic.h>
#include <linux/dma-fence.h>
#include <linux/workqueue.h>

/* Runs jobs one at a time, in order, however many the hardware could queue. */

enum drm_sched_priority { DRM_SCHED_PRIORITY_NORMAL };
enum drm_gpu_sched_stat { DRM_GPU_SCHED_STAT_NOMINAL };

struct drm_sched_fence {
	struct dma_fence finished;
};

struct drm_sched_entity {
	struct drm_gpu_scheduler *scheduler;
};

struct drm_sched_job {
	struct list_head link;
	struct drm_sched_entity *entity;
	struct drm_sched_fence *s_fence;
};

struct drm_sched_backend_ops {
	struct dma_fence *(*run_job)(struct drm_sched_job *job);
	enum drm_gpu_sched_stat (*timedout_job)(struct drm_sched_job *job);
	void (*free_job)(struct drm_sched_job *job);
};

struct drm_gpu_scheduler {
	const struct drm_sched_backend_ops *ops;
	long timeout;
	struct list_head waiting;
	struct work_struct work;
	atomic_t hw_rq_count;
};

struct drm_sched_init_args {
	const struct drm_sched_backend_ops *ops;
	struct device *dev;
	long timeout; /* in jiffies. The device tree's job-timeout-ms overrides it */
	const char *name;
	unsigned int credit_limit;
	struct workqueue_struct *timeout_wq;
};

int __drm_sched_init(struct drm_gpu_scheduler *scheduler, const struct drm_sched_init_args *args);

/* Releases of 6.1 differ: some pass that structure, and others eight arguments. */
#define __drm_sched_init_from(scheduler, its_ops, credits, hangs, its_timeout, queue, score, name, its_dev) \
	__drm_sched_init(scheduler,                                                                         \
			 &(struct drm_sched_init_args){ .ops = its_ops, .dev = its_dev, .timeout = its_timeout })
#define __tenth(a, b, c, d, e, f, g, h, i, j, ...) j
#define drm_sched_init(...) __tenth(__VA_ARGS__, __drm_sched_init_from, , , , , , , __drm_sched_init, )(__VA_ARGS__)

void drm_sched_fini(struct drm_gpu_scheduler *scheduler);
int drm_sched_entity_init(struct drm_sched_entity *entity, enum drm_sched_priority priority,
			  struct drm_gpu_scheduler **schedulers, unsigned int count, atomic_t *guilty);
void drm_sched_entity_destroy(struct drm_sched_entity *entity);
int drm_sched_job_init(struct drm_sched_job *job, struct drm_sched_entity *entity, void *owner);
void drm_sched_entity_push_job(struct drm_sched_job *job);
void drm_sched_job_cleanup(struct drm_sched_job *job);

/* With one job at a time, none depends on another, and a reset has only the guilty one to drop. */
#define drm_sched_job_arm(job) ((void)(job))
#define drm_sched_job_add_implicit_dependencies(job, object, writes) 0
#define drm_sched_increase_karma(job) ((void)(job))
#define drm_sched_stop(scheduler, job) ((void)(scheduler))
#define drm_sched_resubmit_jobs(scheduler) ((void)(scheduler))
#define drm_sched_start(scheduler, fully) ((void)(scheduler))
#define drm_sched_fault(scheduler) ((void)(scheduler)) /* the next time-out recovers */
