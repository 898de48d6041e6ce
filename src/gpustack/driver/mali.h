/*
 * The driver's state. Power stays on, and one process has one address space and one job chain in flight.
 *
 * `request_lock` admits one request at a time. `hw_lock` guards the registers, and whatever an interrupt
 * handler shares with a request. DMA memory is the GPU's from a chain's start until its end.
 */
#pragma once

#include <linux/dma-mapping.h>
#include <linux/interrupt.h>
#include <linux/io.h>
#include <linux/kernel.h>
#include <linux/miscdevice.h>
#include <linux/mutex.h>
#include <linux/spinlock.h>
#include <linux/wait.h>
#include <linux/workqueue.h>

#include "regs.h"
#include "uapi.h"

#define MALI_COMPUTE_SLOT 1
#define MALI_SPACE 0
#define MALI_SPACE_BITS 44 /* the driver hands out no wider GPU address */
#define MALI_BLOCK_SIZE (2ull << 20)
#define MALI_IRQ_COUNT 3

/* The traits of a GPU model: its features, and the workarounds that it needs. */
#define MALI_AARCH64_TABLES BIT(0)
#define MALI_FLUSH_REDUCTION BIT(1)
#define MALI_QUIRK_FORCE_COHERENCY BIT(2)
#define MALI_QUIRK_ATTRIBUTE_TYPES BIT(3)

struct mali_features {
	u32 gpu_id, l2, core, tiler, mem, mmu, as_present, js_present;
	u32 slot[16];
	u32 texture[4];
	u32 max_threads, max_workgroup_size, max_barrier_size, thread, tls_alloc;
	u64 shader_present, tiler_present, l2_present, stack_present;
	u32 coherency;
};

enum mali_power_state { POWER_OFF, POWER_PREPARING, POWER_RISING, POWER_RISEN, POWER_ON, POWER_LOST };

struct mali_power {
	bool l2_wanted, shaders_wanted;
	enum mali_power_state l2, shaders; /* the tiler goes with the L2 */
	u64 l2_ready, shader_ready, tiler_ready; /* as last reported, for diagnosis */
};

struct mali_table;

struct mali_region {
	struct mali_region *next; /* in order of address */
	u64 gpu_address, size;
	dma_addr_t dma_address;
	void *cookie;
	unsigned long dma_attrs;
};

struct mali_mmu {
	struct mali_table *root;
	struct mali_region *regions;
	bool live; /* the hardware walks `root`, and may have cached any of it */
	struct work_struct fault_work;
	u32 fault_irqs, fault_status;
	u64 fault_address, fault_extra;
};

struct mali_device {
	struct device *dev;
	void __iomem *iomem;
	struct miscdevice misc;
	int irqs[MALI_IRQ_COUNT];
	unsigned long traits;
	u32 coherency;
	u32 job_timeout_ms;

	struct mutex request_lock;
	spinlock_t hw_lock;
	wait_queue_head_t events;

	struct mali_features features;
	struct mali_power power;
	struct mali_mmu mmu;
	bool reset_done;
	bool job_running;
	u32 job_status;
};

#define mali_read(mali, reg) readl((mali)->iomem + (reg))
#define mali_write(mali, reg, value) writel(value, (mali)->iomem + (reg))

static inline u64 mali_read64(struct mali_device *mali, u32 reg)
{
	u64 low = mali_read(mali, reg);
	u64 high = mali_read(mali, reg + 4);

	return high << 32 | low;
}

static inline void mali_write64(struct mali_device *mali, u32 reg, u64 value)
{
	mali_write(mali, reg, lower_32_bits(value));
	mali_write(mali, reg + 4, upper_32_bits(value));
}

/* gpu.c */
int mali_gpu_identify(struct mali_device *mali);
int mali_gpu_start(struct mali_device *mali);
void mali_gpu_disable_interrupts(struct mali_device *mali);
irqreturn_t mali_gpu_irq(int irq, void *data);

/* power.c */
void mali_power_update_locked(struct mali_device *mali);
void mali_power_update(struct mali_device *mali);
int mali_power_wait(struct mali_device *mali);
int mali_power_up(struct mali_device *mali);

/* pagetable.c */
struct mali_table *mali_table_create(struct mali_device *mali);
void mali_table_destroy(struct mali_device *mali, struct mali_table *table);
dma_addr_t mali_table_address(const struct mali_table *table);
int mali_table_map(struct mali_device *mali, const struct mali_region *region, u64 flags);
void mali_table_unmap(struct mali_device *mali, const struct mali_region *region);

/* mmu.c */
void mali_mmu_init(struct mali_device *mali);
int mali_mmu_activate(struct mali_device *mali);
int mali_mmu_deactivate(struct mali_device *mali);
int mali_mmu_flush(struct mali_device *mali, const struct mali_region *region, u32 command);
irqreturn_t mali_mmu_irq(int irq, void *data);

/* memory.c */
int mali_memory_allocate(struct mali_device *mali, struct mali_allocation *request);
int mali_memory_free(struct mali_device *mali, u64 gpu_address);

/* job.c */
int mali_job_run(struct mali_device *mali, struct mali_submit *request);
irqreturn_t mali_job_irq(int irq, void *data);

/* file.c */
extern const struct file_operations mali_file_operations;
