/* Work that drivers put off until it may sleep. */
#include <linux/wait.h>
#include <linux/workqueue.h>

#include "internal.h"

static struct work_struct *first_pending, *in_progress;
static DECLARE_WAIT_QUEUE_HEAD(work_finished);

/* The link that points to `work`; for NULL, the end of the list. */
static struct work_struct **link_to(const struct work_struct *work)
{
	struct work_struct **link = &first_pending;

	while (*link != work)
		link = &(*link)->next;
	return link;
}

static void dequeue(struct work_struct *work)
{
	*link_to(work) = work->next;
	work->next = NULL;
	work->pending = false;
}

void __init_work(struct work_struct *work, work_func_t func)
{
	*work = (struct work_struct){ .func = func };
}

bool schedule_work(struct work_struct *work)
{
	if (work->pending)
		return false;
	work->pending = true;
	*link_to(NULL) = work;
	if (!in_progress)
		tasks[WORK_THREAD].blocked = false;
	return true;
}

bool flush_work(struct work_struct *work)
{
	bool was_busy = work->pending || work == in_progress;

	wait_event(work_finished, !work->pending && work != in_progress);
	return was_busy;
}

bool cancel_work_sync(struct work_struct *work)
{
	bool was_pending = work->pending;

	if (was_pending)
		dequeue(work);
	flush_work(work);
	return was_pending;
}

void work_thread(void)
{
	for (;;) {
		while ((in_progress = first_pending)) {
			dequeue(in_progress);
			in_progress->func(in_progress);
			check_no_spinlocks("a work item");
			wake_up(&work_finished);
		}
		block_until(NEVER);
	}
}
