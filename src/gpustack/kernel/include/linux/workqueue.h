#pragma once

#include <linux/jiffies.h>
#include <linux/kernel.h>

/* One thread runs the work of all queues, in the order of queueing. So a queue's flags change nothing. */

enum {
	WQ_UNBOUND = 1 << 1,
	WQ_FREEZABLE = 1 << 2,
	WQ_MEM_RECLAIM = 1 << 3,
	WQ_HIGHPRI = 1 << 4,
	WQ_CPU_INTENSIVE = 1 << 5,
};

struct work_struct;
struct workqueue_struct;
typedef void (*work_func_t)(struct work_struct *work);

struct work_struct {
	work_func_t func;
	struct work_struct *next;
	struct workqueue_struct *queue; /* NULL unless the work is pending */
	u64 ticket; /* its place in the order of queueing, or 0 while its delay lasts */
	u64 due_ns;
	unsigned int cancellers;
};

struct delayed_work {
	struct work_struct work;
};

void __init_work(struct work_struct *work, work_func_t func);
#define INIT_WORK(work, func) __init_work(work, func)
#define INIT_DELAYED_WORK(delayed, func) __init_work(&(delayed)->work, func)
#define DECLARE_WORK(name, function) struct work_struct name = { .func = (function) }
#define DECLARE_DELAYED_WORK(name, function) struct delayed_work name = { { .func = (function) } }
#define to_delayed_work(pointer) container_of(pointer, struct delayed_work, work)

extern struct workqueue_struct *const system_wq;
#define system_highpri_wq system_wq
#define system_long_wq system_wq
#define system_unbound_wq system_wq

struct workqueue_struct *__alloc_workqueue(void);
#define alloc_workqueue(...) __alloc_workqueue()
#define alloc_ordered_workqueue(...) __alloc_workqueue()
#define create_singlethread_workqueue(name) __alloc_workqueue()

/* These return false if the work was pending already, or is being cancelled. A delay is in jiffies. */
bool queue_work(struct workqueue_struct *queue, struct work_struct *work);
bool queue_delayed_work(struct workqueue_struct *queue, struct delayed_work *delayed, unsigned long delay);
#define schedule_work(work) queue_work(system_wq, work)
#define schedule_delayed_work(delayed, delay) queue_delayed_work(system_wq, delayed, delay)

/* These return true if the work was pending. */
bool work_pending(const struct work_struct *work);
bool mod_delayed_work(struct workqueue_struct *queue, struct delayed_work *delayed, unsigned long delay);
bool cancel_work(struct work_struct *work);
bool cancel_work_sync(struct work_struct *work);
#define delayed_work_pending(delayed) work_pending(&(delayed)->work)
#define cancel_delayed_work(delayed) cancel_work(&(delayed)->work)
#define cancel_delayed_work_sync(delayed) cancel_work_sync(&(delayed)->work)

/* A flush waits only for what was queued before it. These two return true if they had to wait. */
bool flush_work(struct work_struct *work);
bool flush_delayed_work(struct delayed_work *delayed);
void flush_workqueue(struct workqueue_struct *queue);

/* These also wait for whatever the queue's own work adds to it meanwhile. */
void drain_workqueue(struct workqueue_struct *queue);
void destroy_workqueue(struct workqueue_struct *queue);
