/* The GPU's interrupt lines, and the thread that serves them. */
#include <linux/interrupt.h>
#include <linux/wait.h>

#include "internal.h"

#define LINE_COUNT 32
#define STORM_LENGTH 1000

struct action {
	irq_handler_t handler, thread_fn;
	const char *name;
	void *data;
	bool managed;
};

static struct action actions[LINE_COUNT];
static u32 raised_lines;
static DECLARE_WAIT_QUEUE_HEAD(all_served);
static unsigned int fruitless_deliveries; /* since the caller last got past a wait */

int request_threaded_irq(unsigned int irq, irq_handler_t handler, irq_handler_t thread_fn,
			 unsigned long flags, const char *name, void *data)
{
	if (irq < 1 || irq > LINE_COUNT || !(handler || thread_fn))
		return -EINVAL;
	if (actions[irq - 1].handler || actions[irq - 1].thread_fn)
		return -EBUSY;
	actions[irq - 1] = (struct action){ handler, thread_fn, name, data };
	return 0;
}

int request_irq(unsigned int irq, irq_handler_t handler, unsigned long flags, const char *name, void *data)
{
	return request_threaded_irq(irq, handler, NULL, flags, name, data);
}

const void *free_irq(unsigned int irq, void *data)
{
	const char *name;

	if (irq < 1 || irq > LINE_COUNT || actions[irq - 1].data != data)
		panic("interrupt %u is freed by a driver that does not own it", irq);
	name = actions[irq - 1].name;
	actions[irq - 1] = (struct action){ NULL };
	return name;
}

int devm_request_threaded_irq(struct device *dev, unsigned int irq, irq_handler_t handler,
			      irq_handler_t thread_fn, unsigned long flags, const char *name, void *data)
{
	int error = request_threaded_irq(irq, handler, thread_fn, flags, name, data);

	if (!error)
		actions[irq - 1].managed = true;
	return error;
}

void interrupts_free_managed(void)
{
	for (unsigned int line = 0; line < LINE_COUNT; line++)
		if (actions[line].managed)
			actions[line] = (struct action){ NULL };
}

void synchronize_irq(unsigned int irq)
{
	wait_event(all_served, !raised_lines);
}

bool interrupts_deliverable(void)
{
	return !raised_lines;
}

void interrupts_raise(u32 lines)
{
	if (++fruitless_deliveries > STORM_LENGTH)
		panic("interrupt storm: lines %#x are still high after %d deliveries", lines, STORM_LENGTH);
	raised_lines = lines;
	tasks[INTERRUPT_THREAD].blocked = false;
}

void interrupts_note_progress(void)
{
	fruitless_deliveries = 0;
}

static void serve(unsigned int irq)
{
	const struct action *action = &actions[irq - 1];
	irqreturn_t result = IRQ_WAKE_THREAD;

	current->in_hard_irq = true;
	if (action->handler)
		result = action->handler(irq, action->data);
	current->in_hard_irq = false;
	check_no_spinlocks("an interrupt handler");
	if (result == IRQ_WAKE_THREAD && action->thread_fn)
		action->thread_fn(irq, action->data);
	check_no_spinlocks("an interrupt thread");
}

void interrupt_thread(void)
{
	for (;;) {
		for (unsigned int line = 0; line < LINE_COUNT; line++)
			if (raised_lines & BIT(line))
				serve(line + 1);
		raised_lines = 0;
		wake_up(&all_served);
		block_until(NEVER);
	}
}
