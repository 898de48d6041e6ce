/* What the kernel's files share, and drivers never see. */
#pragma once

#include <host.h>
#include <linux/kernel.h>

/* The kernel's requests to the machine. The numbers must match `_Op` in machine.py. */
enum host_op {
	HOST_RETURN,
	HOST_READ,
	HOST_WRITE,
	HOST_DELAY,
	HOST_WAIT_FOR_INTERRUPT,
	HOST_LOG,
	HOST_PANIC,
	HOST_PROPERTY,
	HOST_DMA_ALLOCATE,
	HOST_DMA_FREE,
	HOST_DMA_TO_DEVICE,
	HOST_DMA_TO_CPU,
};

#define HOST_FAILED (~(uint64_t)0)
#define host_request(op, a, b, c) host_call(op, (uint64_t)(a), (uint64_t)(b), (uint64_t)(c), 0, 0, 0)

/* In order of priority. */
enum thread_id { INTERRUPT_THREAD, WORK_THREAD, CALLER_THREAD, THREAD_COUNT };

#define NEVER (~(u64)0)

struct task_struct {
	bool blocked;
	u64 deadline_ns;
	unsigned int spinlocks;
	bool in_hard_irq;
};

#pragma GCC visibility push(hidden)

/* context.c */
extern enum thread_id current_id;
void context_switch(enum thread_id next);

/* scheduler.c */
extern struct task_struct tasks[THREAD_COUNT];
#define current (&tasks[current_id])
void scheduler_init(void);
u64 deadline_after(unsigned long timeout); /* in jiffies */
void block_until(u64 deadline_ns);
void yield_to_others(void);
void check_no_spinlocks(const char *what);

/* interrupts.c */
void interrupt_thread(void);
bool interrupts_deliverable(void);
void interrupts_raise(u32 lines);
void interrupts_note_progress(void);
void interrupts_free_managed(void);

/* workqueue.c */
void work_thread(void);

/* time.c */
void clock_jump_to(u64 time_ns);

/* io.c, dma.c, slab.c */
void io_init(u64 window_size);
void dma_init(u64 base, u64 size, uintptr_t cpu_address);
void slab_free_all(void);

#pragma GCC visibility pop
