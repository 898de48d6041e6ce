#pragma once

#include <linux/device.h>

#define IRQF_TRIGGER_NONE 0
#define IRQF_SHARED 0x80
#define IRQF_ONESHOT 0x2000
#define IRQ_RETVAL(handled) ((handled) ? IRQ_HANDLED : IRQ_NONE)

typedef enum irqreturn { IRQ_NONE, IRQ_HANDLED, IRQ_WAKE_THREAD } irqreturn_t;
typedef irqreturn_t (*irq_handler_t)(int irq, void *data);

/*
 * Interrupt n is bit n - 1 of the GPU's lines, and has one owner. Handlers run only once every thread has
 * blocked. `thread_fn` may sleep, but no interrupt is delivered meanwhile.
 */
int request_threaded_irq(unsigned int irq, irq_handler_t handler, irq_handler_t thread_fn,
			 unsigned long flags, const char *name, void *data);
int request_irq(unsigned int irq, irq_handler_t handler, unsigned long flags, const char *name, void *data);
const void *free_irq(unsigned int irq, void *data);

/* Waits until no handler of any interrupt is running. */
void synchronize_irq(unsigned int irq);

/* These are freed when the driver lets go of the device. */
int devm_request_threaded_irq(struct device *dev, unsigned int irq, irq_handler_t handler,
			      irq_handler_t thread_fn, unsigned long flags, const char *name, void *data);
#define devm_request_irq(dev, irq, handler, ...) devm_request_threaded_irq(dev, irq, handler, NULL, __VA_ARGS__)
