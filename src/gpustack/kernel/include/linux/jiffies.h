#pragma once

#define HZ 1000
#define MAX_SCHEDULE_TIMEOUT __LONG_MAX__

#define msecs_to_jiffies(milliseconds) ((unsigned long)(milliseconds) * HZ / 1000)
