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
