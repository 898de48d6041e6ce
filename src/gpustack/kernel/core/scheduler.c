/*
 * The cooperative scheduler. A thread runs until it blocks, and the GPU is asked for interrupts only when
 * all have blocked. So the order of events follows from the GPU's answers alone.
 */
#include <linux/ktime.h>
#include <linux/wait.h>

#include "internal.h"

#define NSEC_PER_JIFFY (1000 * NSEC_PER_MSEC / HZ)
#define HUNG_AFTER_SECONDS 3600

struct task_struct tasks[THREAD_COUNT];

void scheduler_init(void)
{
	for (enum thread_id id = 0; id < THREAD_COUNT; id++)
		tasks[id] = (struct task_struct){ .blocked = id != CALLER_THREAD, .deadline_ns = NEVER };
}

static void idle(u64 deadline_ns)
{
	u64 timeout_us = HUNG_AFTER_SECONDS * 1000 * USEC_PER_MSEC;
	u32 lines = 0;

	if (deadline_ns != NEVER)
		timeout_us = DIV_ROUND_UP(deadline_ns - host_clock_ns(), NSEC_PER_USEC);
	if (interrupts_deliverable())
		lines = host_request(HOST_WAIT_FOR_INTERRUPT, timeout_us, 0, 0);
	else if (deadline_ns != NEVER)
		host_request(HOST_DELAY, timeout_us, 0, 0);

	if (lines)
		interrupts_raise(lines);
	else if (deadline_ns != NEVER)
		clock_jump_to(deadline_ns);
	else
		panic("deadlock: every thread waits with no time-out, and no interrupt comes");
}

static enum thread_id next_runnable(void)
{
	for (;;) {
		u64 earliest = NEVER;

		for (enum thread_id id = 0; id < THREAD_COUNT; id++) {
			if (!tasks[id].blocked || tasks[id].deadline_ns <= host_clock_ns())
				return id;
			if (tasks[id].deadline_ns < earliest)
				earliest = tasks[id].deadline_ns;
		}
		idle(earliest);
	}
}

void yield_to_others(void)
{
	context_switch(next_runnable());
}

u64 deadline_after(unsigned long timeout)
{
	return timeout >= MAX_SCHEDULE_TIMEOUT / NSEC_PER_JIFFY ? NEVER : host_clock_ns() + timeout * NSEC_PER_JIFFY;
}

void block_until(u64 deadline_ns)
{
	might_sleep();
	current->blocked = true;
	current->deadline_ns = deadline_ns;
	yield_to_others();
	current->blocked = false;
}

void might_sleep(void)
{
	if (current->spinlocks)
		panic("a thread may sleep while it holds a spinlock");
	if (current->in_hard_irq)
		panic("an interrupt handler may sleep");
}

void check_no_spinlocks(const char *what)
{
	if (current->spinlocks)
		panic("%s returned with a spinlock held", what);
}

void init_waitqueue_head(wait_queue_head_t *queue)
{
	queue->sleepers = 0;
}

void wake_up(wait_queue_head_t *queue)
{
	for (enum thread_id id = 0; id < THREAD_COUNT; id++)
		if (queue->sleepers & BIT(id))
			tasks[id].blocked = false;
}

long __wait_sleep(wait_queue_head_t *queue, long timeout)
{
	u64 deadline_ns = deadline_after(timeout);

	queue->sleepers |= BIT(current_id);
	block_until(deadline_ns);
	queue->sleepers &= ~BIT(current_id);
	if (deadline_ns == NEVER)
		return timeout;
	if (deadline_ns <= host_clock_ns())
		return 0;
	return DIV_ROUND_UP(deadline_ns - host_clock_ns(), NSEC_PER_JIFFY);
}

void __wait_finish(void)
{
	might_sleep(); /* checked even for a wait that did not have to sleep */
	if (current_id == CALLER_THREAD)
		interrupts_note_progress();
}
