/*
 * pico drives a job-manager Mali with as little as it can. It polls wherever the hardware is quick, and takes
 * an interrupt only for the end of a job. Shader cores have power only while a job runs. A buffer's GPU address
 * is its physical one, so there is no address allocator. The device tree says what differs between GPUs.
 */
#pragma once

#include <linux/completion.h>
#include <linux/dma-mapping.h>
#include <linux/interrupt.h>
#include <linux/iopoll.h>
#include <linux/list.h>

#define GPU_ID 0x000
#define MMU_FEATURES 0x014
#define GPU_IRQ_RAWSTAT 0x020
#define GPU_IRQ_CLEAR 0x024
#define GPU_IRQ_MASK 0x028
#define   GPU_IRQ_RESET_DONE 0x100
#define GPU_COMMAND 0x030
#define   GPU_COMMAND_SOFT_RESET 1

#define SHADERS 0x00
#define L2 0x20
#define PRESENT(domain) (0x100 + (domain))
#define READY(domain) (0x140 + (domain))
#define PWRON(domain) (0x180 + (domain))
#define PWROFF(domain) (0x1c0 + (domain))

#define JOB_IRQ_CLEAR 0x1004
#define JOB_IRQ_MASK 0x1008
#define JOB_IRQ_STATUS 0x100c
#define JS(slot, offset) (0x1800 + 0x80 * (slot) + (offset))
#define JS_COMMAND 0x20
#define   JS_COMMAND_START 1
#define   JS_COMMAND_HARD_STOP 3
#define JS_STATUS 0x24
#define JS_HEAD_NEXT 0x40
#define JS_AFFINITY_NEXT 0x50
#define JS_CONFIG_NEXT 0x58
#define   JS_CONFIG_FLUSH_CACHES 0x3300
#define JS_COMMAND_NEXT 0x60

#define MMU_IRQ_CLEAR 0x2004
#define MMU_IRQ_MASK 0x2008
#define MMU_IRQ_STATUS 0x200c
#define AS(space, offset) (0x2400 + 0x40 * (space) + (offset))
#define AS_TRANSTAB 0x00
#define AS_MEMATTR 0x08
#define AS_LOCKADDR 0x10
#define AS_COMMAND 0x18
#define   AS_COMMAND_UPDATE 1
#define   AS_COMMAND_LOCK 2
#define   AS_COMMAND_FLUSH_MEM 5
#define AS_FAULTSTATUS 0x1c
#define AS_FAULTADDRESS 0x20
#define AS_STATUS 0x28
#define   AS_STATUS_ACTIVE 1
#define AS_TRANSCFG 0x30

/* The job and the MMU interrupts each have two bits for a slot or an address space. */
#define IRQ_BITS(number) (0x10001u << (number))

#define POLL_US 5
#define POLL_TIMEOUT_US 500000

struct pico {
	struct device *dev;
	void __iomem *regs;
	u32 slot, space, job_timeout_ms;
	bool aarch64_tables;

	u32 shaders; /* a bit for each core */
	struct list_head tables;
	struct completion job_ended;
	u32 fault_status;
	u64 fault_address;
};

static inline void pico_write64(struct pico *pico, u32 reg, u64 value)
{
	writel(lower_32_bits(value), pico->regs + reg);
	writel(upper_32_bits(value), pico->regs + reg + 4);
}

/* gpu.c */
int pico_start(struct pico *pico);
int pico_stop(struct pico *pico);
int pico_run(struct pico *pico, u64 first_job, u32 *status);
irqreturn_t pico_job_irq(int irq, void *data);
irqreturn_t pico_mmu_irq(int irq, void *data);

/* mmu.c */
int pico_mmu_enable(struct pico *pico);
void pico_free_tables(struct pico *pico);
int pico_map(struct pico *pico, u64 address, u64 size, bool is_code);
int pico_unmap(struct pico *pico, u64 address, u64 size);
