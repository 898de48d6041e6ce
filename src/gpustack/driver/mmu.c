/* Drives the GPU's MMU: points it at the page tables, flushes its TLB, and handles its faults. */
#include "mali.h"

#define MAX_POLLS 100000
#define SMALLEST_LOCK_BITS 15

static int wait_ready(struct mali_device *mali)
{
	int max_loops = MAX_POLLS;
	u32 val = mali_read(mali, AS_STATUS(MALI_SPACE));

	while ((val & AS_STATUS_ACTIVE) && --max_loops)
		val = mali_read(mali, AS_STATUS(MALI_SPACE));

	if (max_loops == 0) {
		dev_err(mali->dev, "the MMU does not finish its command\n");
		return -EIO;
	}
	return 0;
}

static int send_command(struct mali_device *mali, u32 command)
{
	int error = wait_ready(mali);

	if (!error)
		mali_write(mali, AS_COMMAND(MALI_SPACE), command);
	return error;
}

/* Switches the address space on or off. Either way its TLB is emptied. */
static int set_live(struct mali_device *mali, bool live)
{
	u64 root = live ? mali_table_address(mali->mmu.root) : 0;
	unsigned long flags;
	int error;

	spin_lock_irqsave(&mali->hw_lock, flags);
	if (mali->traits & MALI_AARCH64_TABLES) {
		u64 mode = live ? AS_TRANSCFG_AARCH64_4K : AS_TRANSCFG_UNMAPPED;

		mali_write64(mali, AS_TRANSCFG(MALI_SPACE), mode | AS_TRANSCFG_CACHED_WALKS);
		mali_write64(mali, AS_TRANSTAB(MALI_SPACE), root);
		mali_write64(mali, AS_MEMATTR(MALI_SPACE), AS_MEMATTR_AARCH64);
	} else {
		mali_write64(mali, AS_TRANSTAB(MALI_SPACE), live ? root | AS_TRANSTAB_LEGACY_WALK : 0);
		mali_write64(mali, AS_MEMATTR(MALI_SPACE), AS_MEMATTR_LEGACY);
	}
	error = send_command(mali, AS_COMMAND_UPDATE);
	mali->mmu.live = live && !error;
	spin_unlock_irqrestore(&mali->hw_lock, flags);
	return error;
}

/* The hardware locks a naturally aligned power of two, so find the smallest that holds the range. */
static u64 lock_region(u64 start, u64 size)
{
	unsigned int bits = SMALLEST_LOCK_BITS;

	while (start >> bits != (start + size - 1) >> bits)
		bits++;
	return (start >> bits << bits) | (bits - 1);
}

static int flush_range(struct mali_device *mali, u64 start, u64 size, u32 command)
{
	unsigned long flags;
	int error;

	spin_lock_irqsave(&mali->hw_lock, flags);
	mali_write64(mali, AS_LOCKADDR(MALI_SPACE), lock_region(start, size));
	error = send_command(mali, AS_COMMAND_LOCK);
	if (!error)
		error = send_command(mali, command); /* which also releases the lock */
	if (!error)
		error = wait_ready(mali);
	spin_unlock_irqrestore(&mali->hw_lock, flags);
	return error;
}

/* Tells the hardware that a region's entries have changed. */
int mali_mmu_flush(struct mali_device *mali, const struct mali_region *region, u32 command)
{
	int error;

	if (!mali->mmu.live)
		return 0;
	mali_power_update(mali);
	error = mali_power_wait(mali);
	if (!error)
		error = flush_range(mali, region->gpu_address, region->size, command);
	if (error)
		mali->mmu.live = false; /* so that the next job starts with an empty TLB, or not at all */
	return error;
}

int mali_mmu_activate(struct mali_device *mali)
{
	return mali->mmu.live ? 0 : set_live(mali, true);
}

int mali_mmu_deactivate(struct mali_device *mali)
{
	int flush_error, error;

	if (!mali->mmu.live)
		return 0;
	flush_error = flush_range(mali, 0, BIT_ULL(MALI_SPACE_BITS), AS_COMMAND_FLUSH_MEM);
	error = set_live(mali, false);
	mali_power_update(mali);
	return error ? error : flush_error;
}

/* No memory grows on demand, so every fault is fatal. The job is stalled, and fails once unmapped. */
static void handle_fault(struct work_struct *work)
{
	struct mali_device *mali = container_of(work, struct mali_device, mmu.fault_work);
	struct mali_mmu *mmu = &mali->mmu;
	unsigned long flags;

	dev_err(mali->dev, "MMU fault %#x at %#llx (extra %#llx)\n", mmu->fault_status, mmu->fault_address,
		mmu->fault_extra);
	set_live(mali, false);

	spin_lock_irqsave(&mali->hw_lock, flags);
	mali_write(mali, MMU_IRQ_CLEAR, mmu->fault_irqs);
	mali_write(mali, MMU_IRQ_MASK, mali_read(mali, MMU_IRQ_MASK) | mmu->fault_irqs);
	mmu->fault_irqs = 0;
	spin_unlock_irqrestore(&mali->hw_lock, flags);
}

irqreturn_t mali_mmu_irq(int irq, void *data)
{
	struct mali_device *mali = data;
	struct mali_mmu *mmu = &mali->mmu;
	u32 faults = mali_read(mali, MMU_IRQ_STATUS);
	u32 mask;

	if (!faults)
		return IRQ_NONE;
	spin_lock(&mali->hw_lock);
	mask = mali_read(mali, MMU_IRQ_MASK);
	mali_write(mali, MMU_IRQ_MASK, 0);
	mmu->fault_address = mali_read64(mali, AS_FAULTADDRESS(MALI_SPACE));
	mmu->fault_status = mali_read(mali, AS_FAULTSTATUS(MALI_SPACE));
	if (mali->traits & MALI_AARCH64_TABLES)
		mmu->fault_extra = mali_read64(mali, AS_FAULTEXTRA(MALI_SPACE));
	mmu->fault_irqs |= faults;
	/* These faults stay masked until the work has dealt with them. */
	mali_write(mali, MMU_IRQ_MASK, mali_read(mali, MMU_IRQ_MASK) | (mask & ~faults));
	spin_unlock(&mali->hw_lock);
	schedule_work(&mmu->fault_work);
	return IRQ_HANDLED;
}

void mali_mmu_init(struct mali_device *mali)
{
	INIT_WORK(&mali->mmu.fault_work, handle_fault);
}
