/* Submits job chains to the GPU's compute slot, one at a time, and handles their interrupts and timeouts. */
#include "mali.h"

#define SLOT MALI_COMPUTE_SLOT
#define CONFIG (MALI_SPACE | JS_CONFIG_FLUSH_BEFORE | JS_CONFIG_FLUSH_AFTER | JS_CONFIG_PRIORITY(8))
#define STOP_TIMEOUT_MS 100
#define MAX_IRQ_ROUNDS 8

/* Starts a job chain. The chain flag stays clear, since it only distinguishes two chains in flight. */
static void write_slot(struct mali_device *mali, u64 first_job, u32 flush_id)
{
	bool reduce_flushes = mali->traits & MALI_FLUSH_REDUCTION;

	mali_write64(mali, JS_HEAD_NEXT(SLOT), first_job);
	mali_write64(mali, JS_AFFINITY_NEXT(SLOT), mali->features.shader_present);
	mali_write(mali, JS_CONFIG_NEXT(SLOT), reduce_flushes ? CONFIG | JS_CONFIG_FLUSH_REDUCTION : CONFIG);
	if (reduce_flushes)
		mali_write(mali, JS_FLUSH_ID_NEXT(SLOT), flush_id);
	mali_write(mali, JS_COMMAND_NEXT(SLOT), JS_COMMAND_START);
}

/* Prepares the GPU and submits a job chain. On success the GPU owns the memory. */
static int start(struct mali_device *mali, u64 first_job)
{
	unsigned long flags;
	u32 flush_id = 0;
	int error;

	mali_power_update(mali);
	/* The chain's memory is final now, so the GPU may skip its first flush if another follows this read. */
	if (mali->traits & MALI_FLUSH_REDUCTION)
		flush_id = mali_read(mali, LATEST_FLUSH);
	error = mali_power_wait(mali);
	if (!error)
		error = mali_mmu_activate(mali);
	if (error)
		return error;

	mali->mmu.fault_status = 0;
	mali->mmu.fault_address = 0;
	dma_sync_single_for_device(mali->dev, mali_table_address(mali->mmu.root), PAGE_SIZE,
				   DMA_BIDIRECTIONAL);
	spin_lock_irqsave(&mali->hw_lock, flags);
	mali->job_running = true;
	write_slot(mali, first_job, flush_id);
	spin_unlock_irqrestore(&mali->hw_lock, flags);
	return 0;
}

static bool wait_for_end(struct mali_device *mali, u32 timeout_ms)
{
	return wait_event_timeout(mali->events, !mali->job_running, msecs_to_jiffies(timeout_ms)) > 0;
}

/* Stops a hung chain. The GPU's state is then unknown, so it is reset even if the chain does stop. */
static int recover(struct mali_device *mali)
{
	int error;

	dev_err(mali->dev, "a job did not end within %u ms; resetting the GPU\n", mali->job_timeout_ms);
	mali_write(mali, JS_COMMAND(SLOT), JS_COMMAND_HARD_STOP);
	if (!wait_for_end(mali, STOP_TIMEOUT_MS))
		dev_warn(mali->dev, "the job ignores a hard stop\n");
	error = mali_gpu_start(mali);
	return error ? error : -ETIMEDOUT;
}

int mali_job_run(struct mali_device *mali, struct mali_submit *request)
{
	int error = start(mali, request->first_job);

	if (error)
		return error;
	if (!wait_for_end(mali, mali->job_timeout_ms))
		error = recover(mali);
	dma_sync_single_for_cpu(mali->dev, mali_table_address(mali->mmu.root), PAGE_SIZE, DMA_BIDIRECTIONAL);
	request->status = mali->job_status;
	request->fault_status = mali->mmu.fault_status;
	request->fault_address = mali->mmu.fault_address;
	return error;
}

static void handle_events(struct mali_device *mali, u32 events)
{
	bool failed = events & JOB_IRQ_FAILED(SLOT);
	u32 status = JS_STATUS_DONE;
	u32 state, late_events;

	if (failed)
		status = mali_read(mali, JS_STATUS(SLOT));
	mali_write(mali, JOB_IRQ_CLEAR, events); /* which takes a new snapshot of the slots' state */
	state = mali_read(mali, JOB_IRQ_JS_STATE);
	late_events = mali_read(mali, JOB_IRQ_RAWSTAT);

	if (!mali->job_running || !(events & (JOB_IRQ_DONE(SLOT) | JOB_IRQ_FAILED(SLOT))))
		return;
	/* A slot that failed just before the snapshot looks idle too. The next round reports it. */
	if ((state & JS_STATE_BUSY(SLOT)) || (!failed && (late_events & JOB_IRQ_FAILED(SLOT))))
		return;
	mali->job_status = status;
	mali->job_running = false;
	mali_power_update_locked(mali);
}

irqreturn_t mali_job_irq(int irq, void *data)
{
	struct mali_device *mali = data;
	u32 events = mali_read(mali, JOB_IRQ_STATUS);
	int round;

	if (!events)
		return IRQ_NONE;
	spin_lock(&mali->hw_lock);
	for (round = 0; events && round < MAX_IRQ_ROUNDS; round++) {
		handle_events(mali, events);
		events = mali_read(mali, JOB_IRQ_RAWSTAT);
	}
	spin_unlock(&mali->hw_lock);
	wake_up(&mali->events);
	return IRQ_HANDLED;
}
