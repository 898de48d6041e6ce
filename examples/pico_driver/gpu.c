/* Resets the GPU, switches its power, and runs one job chain at a time. */
#include "pico.h"

static int reset(struct pico *pico)
{
	u32 events;

	writel(0, pico->regs + GPU_IRQ_MASK);
	writel(GPU_IRQ_RESET_DONE, pico->regs + GPU_IRQ_CLEAR);
	writel(GPU_COMMAND_SOFT_RESET, pico->regs + GPU_COMMAND);
	return readl_poll_timeout(pico->regs + GPU_IRQ_RAWSTAT, events, events & GPU_IRQ_RESET_DONE, POLL_US,
				  POLL_TIMEOUT_US);
}

/* Waits for the final state, and never for the transition, which may be over before anyone looks. */
static int set_power(struct pico *pico, u32 domain, u32 cores, bool on)
{
	u32 wanted = on ? cores : 0;
	u32 ready;

	writel(cores, pico->regs + (on ? PWRON(domain) : PWROFF(domain)));
	return readl_poll_timeout(pico->regs + READY(domain), ready, ready == wanted, POLL_US, POLL_TIMEOUT_US);
}

/* Takes the GPU from any state to idle, with its cache powered and its address space on. */
int pico_start(struct pico *pico)
{
	int error = reset(pico);

	if (error)
		return error;
	pico->shaders = readl(pico->regs + PRESENT(SHADERS));
	error = set_power(pico, L2, readl(pico->regs + PRESENT(L2)), true);
	if (error)
		return error;
	writel(IRQ_BITS(pico->slot), pico->regs + JOB_IRQ_MASK);
	writel(IRQ_BITS(pico->space), pico->regs + MMU_IRQ_MASK);
	return pico_mmu_enable(pico);
}

/* A reset masks the interrupts, cuts the power and detaches the page tables. */
int pico_stop(struct pico *pico)
{
	return reset(pico);
}

int pico_run(struct pico *pico, u64 first_job, u32 *status)
{
	int error = set_power(pico, SHADERS, pico->shaders, true);
	bool ended;

	if (error)
		return error;
	pico->fault_status = 0;
	pico->fault_address = 0;
	reinit_completion(&pico->job_ended);

	dma_sync_single_for_device(pico->dev, first_job, PAGE_SIZE, DMA_BIDIRECTIONAL);
	pico_write64(pico, JS(pico->slot, JS_HEAD_NEXT), first_job);
	pico_write64(pico, JS(pico->slot, JS_AFFINITY_NEXT), pico->shaders);
	writel(pico->space | JS_CONFIG_FLUSH_CACHES, pico->regs + JS(pico->slot, JS_CONFIG_NEXT));
	writel(JS_COMMAND_START, pico->regs + JS(pico->slot, JS_COMMAND_NEXT));
	ended = wait_for_completion_timeout(&pico->job_ended, msecs_to_jiffies(pico->job_timeout_ms));
	if (!ended)
		pico_stop(pico);
	dma_sync_single_for_cpu(pico->dev, first_job, PAGE_SIZE, DMA_BIDIRECTIONAL);

	if (!ended) {
		dev_err(pico->dev, "a job did not end within %u ms\n", pico->job_timeout_ms);
		error = pico_start(pico);
		return error ? error : -ETIMEDOUT;
	}
	*status = readl(pico->regs + JS(pico->slot, JS_STATUS));
	return set_power(pico, SHADERS, pico->shaders, false);
}

irqreturn_t pico_job_irq(int irq, void *data)
{
	struct pico *pico = data;
	u32 events = readl(pico->regs + JOB_IRQ_STATUS);

	if (!events)
		return IRQ_NONE;
	writel(events, pico->regs + JOB_IRQ_CLEAR);
	complete(&pico->job_ended);
	return IRQ_HANDLED;
}

/* A fault only stalls the job. No buffer grows on demand, so the job is stopped. */
irqreturn_t pico_mmu_irq(int irq, void *data)
{
	struct pico *pico = data;
	void __iomem *space = pico->regs + AS(pico->space, 0);
	u32 events = readl(pico->regs + MMU_IRQ_STATUS);

	if (!events)
		return IRQ_NONE;
	pico->fault_status = readl(space + AS_FAULTSTATUS);
	pico->fault_address = readl(space + AS_FAULTADDRESS);
	pico->fault_address |= (u64)readl(space + AS_FAULTADDRESS + 4) << 32;
	writel(events, pico->regs + MMU_IRQ_CLEAR);
	writel(JS_COMMAND_HARD_STOP, pico->regs + JS(pico->slot, JS_COMMAND));
	return IRQ_HANDLED;
}
