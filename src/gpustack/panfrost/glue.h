/*
 * Replaces the parts of panfrost that face DRM's core and the board, and gives its GPU, job and MMU code
 * the requests of our own driver. So the runtime cannot tell the two apart.
 */
#pragma once

#include <linux/miscdevice.h>

#include "../driver/uapi.h"
#include "panfrost_device.h"
#include "panfrost_gem.h"
#include "panfrost_gpu.h"
#include "panfrost_job.h"
#include "panfrost_mmu.h"

struct glue {
	struct panfrost_device gpu;
	struct drm_device drm;
	struct miscdevice misc;
	struct panfrost_file_priv user;
};

/* glue_memory.c */
int glue_allocate(struct glue *glue, struct mali_allocation *request);
int glue_free(struct glue *glue, u64 gpu_address);
void glue_free_all(struct glue *glue);

/* glue_file.c */
extern const struct file_operations glue_file_operations;
