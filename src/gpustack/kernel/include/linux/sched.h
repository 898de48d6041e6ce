#pragma once

#include <linux/wait.h>

/* A thread runs until it blocks. */
#define cond_resched() might_sleep()
