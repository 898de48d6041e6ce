#pragma once

#include <linux/types.h>

struct work_struct;
typedef void (*work_func_t)(struct work_struct *work);

struct work_struct {
	work_func_t func;
	struct work_struct *next;
	bool pending;
};

void __init_work(struct work_struct *work, work_func_t func);
#define INIT_WORK(work, func) __init_work(work, func)

/* One thread runs all work, in the order of scheduling. False if the work was already pending. */
bool schedule_work(struct work_struct *work);
bool flush_work(struct work_struct *work);
bool cancel_work_sync(struct work_struct *work);

/* So every queue is that one. */
struct workqueue_struct;
#define alloc_ordered_workqueue(...) ((struct workqueue_struct *)1)
#define destroy_workqueue(queue) ((void)(queue))
#define queue_work(queue, work) ((void)(queue), schedule_work(work))
