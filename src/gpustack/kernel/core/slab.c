/* The kernel's heap. Every object is on a list, so that a kernel which is abandoned leaks nothing. */
#include <stdlib.h>

#include <linux/slab.h>

#include "internal.h"

#define LARGEST_OBJECT (4 << 20)

struct header {
	struct header *previous, *next;
	size_t size;
} __attribute__((aligned(16)));

static struct header objects = { &objects, &objects, 0 };

void *kzalloc(size_t size, gfp_t flags)
{
	struct header *header = size <= LARGEST_OBJECT ? calloc(1, sizeof(*header) + size) : NULL;

	if (!header)
		return NULL;
	*header = (struct header){ &objects, objects.next, size };
	objects.next->previous = header;
	objects.next = header;
	return header + 1;
}

void *kmalloc(size_t size, gfp_t flags)
{
	return kzalloc(size, flags);
}

void *kcalloc(size_t count, size_t size, gfp_t flags)
{
	size_t total;

	return __builtin_mul_overflow(count, size, &total) ? NULL : kzalloc(total, flags);
}

size_t ksize(const void *object)
{
	return object ? ((const struct header *)object - 1)->size : 0;
}

void kfree(const void *object)
{
	struct header *header;

	if (!object)
		return;
	header = (struct header *)object - 1;
	header->previous->next = header->next;
	header->next->previous = header->previous;
	free(header);
}

void slab_free_all(void)
{
	while (objects.next != &objects)
		kfree(objects.next + 1);
}
