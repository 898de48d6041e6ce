/* Linux's work queues, through which a driver defers work to a thread that may sleep. */
#include <linux/printk.h>
#include <linux/slab.h>
#include <linux/wait.h>
#include <linux/workqueue.h>

#include "internal.h"

/* The thread sleeps after this many items in a row, so that work which requeues itself starves no thread. */
#define LONGEST_RUN 64

struct workqueue_struct {
	unsigned int drainers;
};

/* One queueing of a work. It is a copy, since a work's function may free the work or queue it again. */
struct run {
	const struct work_struct *work;
	const struct workqueue_struct *queue;
	u64 ticket;
	struct run *outer; /* the work that flushes this one, and so runs it itself */
};

static struct workqueue_struct system_queue;
struct workqueue_struct *const system_wq = &system_queue;

static struct work_struct *ready; /* in the order of tickets */
static struct work_struct *delayed_list; /* the earliest first */
static struct run *running;
static u64 last_ticket;
static DECLARE_WAIT_QUEUE_HEAD(work_ended);

static void wake_the_thread(void)
{
	if (!running) /* otherwise it sleeps inside a work's function, which is not ours to wake */
		tasks[WORK_THREAD].blocked = false;
}

static void make_ready(struct workqueue_struct *queue, struct work_struct *work)
{
	struct work_struct **link = &ready;

	while (*link)
		link = &(*link)->next;
	*link = work;
	work->next = NULL;
	work->queue = queue;
	work->ticket = ++last_ticket;
	wake_the_thread();
}

static void make_delayed(struct workqueue_struct *queue, struct work_struct *work, unsigned long delay)
{
	struct work_struct **link = &delayed_list;

	work->due_ns = deadline_after(delay);
	while (*link && (*link)->due_ns <= work->due_ns)
		link = &(*link)->next;
	work->next = *link;
	*link = work;
	work->queue = queue;
	work->ticket = 0;
	wake_the_thread();
}

/* Removes a pending work, and returns the queue that it was on. */
static struct workqueue_struct *dequeue(struct work_struct *work)
{
	struct work_struct **link = work->ticket ? &ready : &delayed_list;
	struct workqueue_struct *queue = work->queue;

	while (*link != work)
		link = &(*link)->next;
	*link = work->next;
	work->queue = NULL;
	return queue;
}

/* There is no timer interrupt, so whatever depends on the order of work calls this first. */
static void end_due_delays(void)
{
	struct work_struct *work;

	while ((work = delayed_list) && work->due_ns <= host_clock_ns())
		make_ready(dequeue(work), work);
}

static void run_work(struct work_struct *work)
{
	struct run run = { work, work->queue, work->ticket, running };

	dequeue(work);
	running = &run;
	work->func(work);
	check_no_spinlocks("a work item");
	running = run.outer;
	wake_up(&work_ended);
}

void work_thread(void)
{
	for (;;) {
		end_due_delays();
		for (int count = 0; ready && count < LONGEST_RUN; count++) {
			run_work(ready);
			end_due_delays();
		}
		if (ready)
			block_until(deadline_after(1));
		else
			block_until(delayed_list ? delayed_list->due_ns : NEVER);
	}
}

/* `wanted` names a work or a queue, and the last ticket that counts. */
static bool is_wanted(const struct run *wanted, const struct run *run)
{
	return (run->work == wanted->work || run->queue == wanted->queue) && run->ticket <= wanted->ticket;
}

static struct work_struct *first_ready(const struct run *wanted)
{
	struct work_struct *work = ready;

	while (work && !is_wanted(wanted, &(struct run){ work, work->queue, work->ticket }))
		work = work->next;
	return work;
}

static bool is_running(const struct run *wanted)
{
	const struct run *run = running;

	while (run && !is_wanted(wanted, run))
		run = run->outer;
	return run;
}

/* Waits for what is already queued of one work, or on one queue. Returns false if there is nothing. */
static bool wait_for(const struct work_struct *work, const struct workqueue_struct *queue)
{
	struct run wanted = { work, queue };
	struct work_struct *next;
	bool was_busy;

	end_due_delays();
	wanted.ticket = last_ticket;
	was_busy = first_ready(&wanted) || is_running(&wanted);
	if (current_id == WORK_THREAD) {
		if (is_running(&wanted))
			panic("deadlock: a work item waits for itself, or for its own queue");
		while ((next = first_ready(&wanted)))
			run_work(next);
	}
	wait_event(work_ended, !first_ready(&wanted) && !is_running(&wanted));
	return was_busy;
}

void __init_work(struct work_struct *work, work_func_t func)
{
	*work = (struct work_struct){ .func = func };
}

struct workqueue_struct *__alloc_workqueue(void)
{
	return kzalloc(sizeof(struct workqueue_struct), GFP_KERNEL);
}

static bool enqueue(struct workqueue_struct *queue, struct work_struct *work, unsigned long delay)
{
	bool is_chained = current_id == WORK_THREAD && running->queue == queue;

	if (work->queue || work->cancellers)
		return false;
	end_due_delays();
	if (delay)
		make_delayed(queue, work, delay);
	else if (!queue->drainers || is_chained)
		make_ready(queue, work);
	else
		pr_warn("work from outside is dropped, since its queue is being drained\n");
	return true;
}

bool queue_work(struct workqueue_struct *queue, struct work_struct *work)
{
	return enqueue(queue, work, 0);
}

bool queue_delayed_work(struct workqueue_struct *queue, struct delayed_work *delayed, unsigned long delay)
{
	return enqueue(queue, &delayed->work, delay);
}

bool mod_delayed_work(struct workqueue_struct *queue, struct delayed_work *delayed, unsigned long delay)
{
	bool was_pending = work_pending(&delayed->work);

	cancel_work(&delayed->work);
	enqueue(queue, &delayed->work, delay);
	return was_pending;
}

bool work_pending(const struct work_struct *work)
{
	return work->queue || work->cancellers;
}

bool cancel_work(struct work_struct *work)
{
	if (!work->queue)
		return false;
	dequeue(work);
	wake_up(&work_ended);
	wake_the_thread(); /* it may be sleeping until this work is due */
	return true;
}

bool cancel_work_sync(struct work_struct *work)
{
	bool was_pending = cancel_work(work);

	work->cancellers++;
	wait_for(work, NULL);
	work->cancellers--;
	return was_pending;
}

bool flush_work(struct work_struct *work)
{
	return wait_for(work, NULL);
}

bool flush_delayed_work(struct delayed_work *delayed)
{
	struct work_struct *work = &delayed->work;

	if (work->queue && !work->ticket)
		make_ready(dequeue(work), work);
	return wait_for(work, NULL);
}

void flush_workqueue(struct workqueue_struct *queue)
{
	wait_for(NULL, queue);
}

void drain_workqueue(struct workqueue_struct *queue)
{
	queue->drainers++;
	while (wait_for(NULL, queue))
		continue;
	queue->drainers--;
}

void destroy_workqueue(struct workqueue_struct *queue)
{
	drain_workqueue(queue);
	/* Linux would use the freed queue when the delay ends. */
	for (const struct work_struct *work = delayed_list; work; work = work->next)
		if (work->queue == queue)
			panic("a work queue is destroyed before its delayed work is cancelled");
	kfree(queue);
}
