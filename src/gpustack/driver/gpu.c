/* The GPU control block: identification, reset, errata and its own interrupt. */
#include "mali.h"

#define RESET_TIMEOUT_MS 500
#define ALL_IRQS 0xffffffff
#define GPU_IRQS                                                                                    \
	(GPU_IRQ_FAULT | GPU_IRQ_MULTIPLE_FAULTS | GPU_IRQ_RESET_DONE | GPU_IRQ_POWER_CHANGED_ALL | \
	 GPU_IRQ_SAMPLE_DONE)

static const struct {
	u32 product;
	const char *name;
	unsigned long traits;
} models[] = {
	{ 0x0860, "T860", MALI_QUIRK_ATTRIBUTE_TYPES },
	{ 0x6000, "G71", MALI_AARCH64_TABLES | MALI_FLUSH_REDUCTION | MALI_QUIRK_FORCE_COHERENCY },
	{ 0x7002, "G52", MALI_AARCH64_TABLES | MALI_FLUSH_REDUCTION },
};

static void read_features(struct mali_device *mali)
{
	struct mali_features *features = &mali->features;
	unsigned int i;

	features->gpu_id = mali_read(mali, GPU_ID);
	features->l2 = mali_read(mali, L2_FEATURES);
	features->core = mali_read(mali, CORE_FEATURES);
	features->tiler = mali_read(mali, TILER_FEATURES);
	features->mem = mali_read(mali, MEM_FEATURES);
	features->mmu = mali_read(mali, MMU_FEATURES);
	features->as_present = mali_read(mali, AS_PRESENT);
	features->js_present = mali_read(mali, JS_PRESENT);
	for (i = 0; i < ARRAY_SIZE(features->slot); i++)
		features->slot[i] = mali_read(mali, JS_FEATURES(i));
	for (i = 0; i < ARRAY_SIZE(features->texture); i++)
		features->texture[i] = mali_read(mali, TEXTURE_FEATURES(i));
	features->max_threads = mali_read(mali, THREAD_MAX_THREADS);
	features->max_workgroup_size = mali_read(mali, THREAD_MAX_WORKGROUP_SIZE);
	features->max_barrier_size = mali_read(mali, THREAD_MAX_BARRIER_SIZE);
	features->thread = mali_read(mali, THREAD_FEATURES);
	features->tls_alloc = mali_read(mali, THREAD_TLS_ALLOC);
	features->shader_present = mali_read64(mali, SHADER_PRESENT);
	features->tiler_present = mali_read64(mali, TILER_PRESENT);
	features->l2_present = mali_read64(mali, L2_PRESENT);
	features->stack_present = mali_read64(mali, STACK_PRESENT);
	features->coherency = mali_read(mali, COHERENCY_FEATURES);
}

int mali_gpu_identify(struct mali_device *mali)
{
	unsigned int i;
	u32 product;

	read_features(mali);
	product = mali->features.gpu_id >> 16;
	if (product & 0xf000)
		product &= 0xf00f; /* from Bifrost on, the middle digits are revisions of the architecture */
	for (i = 0; i < ARRAY_SIZE(models); i++) {
		if (models[i].product == product) {
			mali->traits = models[i].traits;
			dev_info(mali->dev, "Mali-%s, id %#x, shader cores %#llx\n", models[i].name,
				 mali->features.gpu_id, mali->features.shader_present);
			return 0;
		}
	}
	dev_err(mali->dev, "the driver knows no GPU with id %#x\n", mali->features.gpu_id);
	return -ENODEV;
}

void mali_gpu_disable_interrupts(struct mali_device *mali)
{
	mali_write(mali, GPU_IRQ_MASK, 0);
	mali_write(mali, GPU_IRQ_CLEAR, GPU_IRQS);
	mali_write(mali, JOB_IRQ_MASK, 0);
	mali_write(mali, JOB_IRQ_CLEAR, ALL_IRQS);
	mali_write(mali, MMU_IRQ_MASK, 0);
	mali_write(mali, MMU_IRQ_CLEAR, ALL_IRQS);
}

static void enable_interrupts(struct mali_device *mali)
{
	mali_write(mali, GPU_IRQ_CLEAR, GPU_IRQS);
	mali_write(mali, GPU_IRQ_MASK, GPU_IRQS);
	mali_write(mali, JOB_IRQ_CLEAR, ALL_IRQS);
	mali_write(mali, JOB_IRQ_MASK, ALL_IRQS);
	mali_write(mali, MMU_IRQ_CLEAR, ALL_IRQS);
	mali_write(mali, MMU_IRQ_MASK, ALL_IRQS);
}

static bool try_reset(struct mali_device *mali, u32 command)
{
	mali->reset_done = false;
	mali_write(mali, GPU_COMMAND, command);
	mali_write(mali, GPU_IRQ_MASK, GPU_IRQ_RESET_DONE); /* only now, as the command wipes the mask */
	return wait_event_timeout(mali->events, mali->reset_done, msecs_to_jiffies(RESET_TIMEOUT_MS)) > 0;
}

static int reset(struct mali_device *mali)
{
	if (try_reset(mali, GPU_COMMAND_SOFT_RESET))
		return 0;
	dev_warn(mali->dev, "a soft reset did not finish; trying a hard one\n");
	if (try_reset(mali, GPU_COMMAND_HARD_RESET))
		return 0;
	dev_err(mali->dev, "the GPU does not come out of reset\n");
	return -EIO;
}

/* Sets the bits that work around errata. Bits that the driver does not know keep their values. */
static void apply_quirks(struct mali_device *mali)
{
	u32 job_manager = mali_read(mali, JM_CONFIG);
	u32 protocols = mali_read(mali, COHERENCY_FEATURES);
	u32 shader = mali_read(mali, SHADER_CONFIG);
	u32 tiler = mali_read(mali, TILER_CONFIG);
	u32 l2_mmu = mali_read(mali, L2_MMU_CONFIG);

	if ((mali->traits & MALI_QUIRK_FORCE_COHERENCY) && protocols == BIT(COHERENCY_ACE))
		job_manager |= JM_FORCE_ACE_LITE_FEATURE;
	if (mali->traits & MALI_QUIRK_ATTRIBUTE_TYPES)
		shader |= SHADER_ALLOW_ATTRIBUTE_TYPES;
	if (mali->coherency == COHERENCY_ACE)
		l2_mmu |= L2_MMU_ALLOW_SNOOP_DISPARITY;

	mali_write(mali, SHADER_CONFIG, shader);
	mali_write(mali, TILER_CONFIG, tiler);
	mali_write(mali, L2_MMU_CONFIG, l2_mmu);
	mali_write(mali, JM_CONFIG, job_manager);
	mali_write(mali, COHERENCY_ENABLE, mali->coherency);
}

/* Takes the GPU from any state to idle and powered, with no address space. */
int mali_gpu_start(struct mali_device *mali)
{
	int error;

	mali_gpu_disable_interrupts(mali);
	mali->mmu.live = false;
	mali->job_running = false;
	error = reset(mali);
	if (error)
		return error;
	apply_quirks(mali);
	if (mali_read(mali, GPU_STATUS) & GPU_STATUS_PROTECTED_MODE) {
		dev_err(mali->dev, "the GPU is still in protected mode after a reset\n");
		return -EIO;
	}
	enable_interrupts(mali);
	return mali_power_up(mali);
}

static void report_fault(struct mali_device *mali)
{
	u32 status = mali_read(mali, GPU_FAULTSTATUS);
	u64 address = mali_read64(mali, GPU_FAULTADDRESS);

	dev_err(mali->dev, "GPU fault %#x at %#llx\n", status, address);
}

irqreturn_t mali_gpu_irq(int irq, void *data)
{
	struct mali_device *mali = data;
	u32 events = mali_read(mali, GPU_IRQ_STATUS);

	if (!events)
		return IRQ_NONE;
	spin_lock(&mali->hw_lock);
	if (events & GPU_IRQ_FAULT)
		report_fault(mali);
	if (events & GPU_IRQ_RESET_DONE)
		mali->reset_done = true;
	/* Clear first, or the end of a power change that the update starts could be lost. */
	mali_write(mali, GPU_IRQ_CLEAR, events);
	if (events & GPU_IRQ_POWER_CHANGED_ALL)
		mali_power_update_locked(mali);
	spin_unlock(&mali->hw_lock);
	wake_up(&mali->events);
	return IRQ_HANDLED;
}
