#pragma once

#include <drm/drm_device.h>
#include <linux/dma-resv.h>
#include <linux/scatterlist.h>

struct dma_buf_attachment;
struct page;

/* A buffer. Whoever makes it frees it, after the last job that uses it. */
struct drm_gem_object {
	struct drm_device *dev;
	size_t size;
	struct file *filp;
	struct dma_resv *resv;
};

struct drm_gem_shmem_object {
	struct drm_gem_object base;
	struct sg_table table;
	struct mutex pages_lock;
	struct page **pages;
	unsigned int pages_use_count;
};

#define to_drm_gem_shmem_obj(object) container_of(object, struct drm_gem_shmem_object, base)
#define drm_gem_shmem_get_pages_sgt(object) (&(object)->table)
/* Only a buffer that grows on a fault has pages of its own, and none does here. */
#define drm_gem_shmem_put_pages(object) ((void)(object))
#define drm_gem_object_put(object) ((void)(object))
#define drm_gem_lock_reservations(objects, count, context) ((void)(context), 0)
#define drm_gem_unlock_reservations(objects, count, context) ((void)(context))
