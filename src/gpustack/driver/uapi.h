/* The requests that user space makes of the driver. uapi.py mirrors this file. */
#pragma once

#include <linux/ioctl.h>
#include <linux/types.h>

struct mali_properties {
	__u64 shader_present;
	__u32 gpu_id;
	__u32 mmu_features;
};

/* Without a flag, memory is for data: the GPU may read and write it, but not execute it. */
#define MALI_MEM_CODE 1 /* read-only and executable */
#define MALI_MEM_COMMANDS 2 /* job descriptors: as data, but the CPU writes it through, uncached */

struct mali_allocation {
	__u64 size;
	__u64 flags;
	__u64 gpu_address; /* out */
	__u64 dma_address; /* out: the memory is physically contiguous, and zeroed */
};

struct mali_release {
	__u64 gpu_address;
};

struct mali_submit {
	__u64 first_job;
	__u64 fault_address; /* out: where the MMU faulted */
	__u32 fault_status; /* out: why it did, or 0 */
	__u32 status; /* out: the exception code that the chain ended with */
};

#define MALI_IOCTL_GET_PROPS _IOR('M', 0, struct mali_properties)
#define MALI_IOCTL_MEM_ALLOC _IOWR('M', 1, struct mali_allocation)
#define MALI_IOCTL_MEM_FREE _IOW('M', 2, struct mali_release)

/* Blocks until the chain has ended. Returns -ETIMEDOUT if the driver had to stop it and reset the GPU. */
#define MALI_IOCTL_SUBMIT _IOWR('M', 3, struct mali_submit)
