#pragma once

#include <linux/types.h>

struct kref {
	unsigned int holders;
};

#define kref_init(count) ((void)((count)->holders = 1))
#define kref_get(count) ((void)(count)->holders++)

static inline bool kref_put(struct kref *count, void (*release)(struct kref *count))
{
	if (--count->holders)
		return false;
	release(count);
	return true;
}
