#pragma once

#include <linux/types.h>

#define GFP_KERNEL 0u
#define GFP_ATOMIC 1u
#define __GFP_ZERO 2u

/* All memory comes zeroed, so that no run depends on what the process left in it. */
void *kmalloc(size_t size, gfp_t flags);
void *kzalloc(size_t size, gfp_t flags);
void *kcalloc(size_t count, size_t size, gfp_t flags);
size_t ksize(const void *object);
void kfree(const void *object);

#define kvmalloc_array(count, size, flags) kcalloc(count, size, flags)
#define kvfree(object) kfree(object)
