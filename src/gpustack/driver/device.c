/* Binds the driver to its node in the device tree. */
#include <linux/err.h>
#include <linux/of.h>
#include <linux/platform_device.h>
#include <linux/slab.h>

#include "mali.h"

#define DEFAULT_JOB_TIMEOUT_MS 600000

static const struct {
	const char *name;
	irq_handler_t handler;
} lines[MALI_IRQ_COUNT] = {
	{ "job", mali_job_irq },
	{ "mmu", mali_mmu_irq },
	{ "gpu", mali_gpu_irq },
};

static int request_interrupts(struct mali_device *mali, struct platform_device *pdev)
{
	int i;

	for (i = 0; i < MALI_IRQ_COUNT; i++) {
		int irq = platform_get_irq_byname(pdev, lines[i].name);
		int error = irq < 0 ? irq : request_irq(irq, lines[i].handler, 0, lines[i].name, mali);

		if (error) {
			dev_err(mali->dev, "the device tree has no usable %s interrupt\n", lines[i].name);
			return error;
		}
		mali->irqs[i] = irq;
	}
	return 0;
}

static void destroy(struct mali_device *mali)
{
	int i;

	for (i = 0; i < MALI_IRQ_COUNT; i++)
		if (mali->irqs[i])
			free_irq(mali->irqs[i], mali);
	cancel_work_sync(&mali->mmu.fault_work);
	kfree(mali);
}

/* The GPU shares the CPU's caches only where the board is wired for it. */
static u32 choose_coherency(struct mali_device *mali)
{
	if (!of_property_read_bool(mali->dev->of_node, "dma-coherent"))
		return COHERENCY_NONE;
	if (mali->features.coherency & BIT(COHERENCY_ACE))
		return COHERENCY_ACE;
	return mali->features.coherency & BIT(COHERENCY_ACE_LITE) ? COHERENCY_ACE_LITE : COHERENCY_NONE;
}

static int bring_up(struct mali_device *mali, struct platform_device *pdev)
{
	int error;

	mali->iomem = devm_platform_ioremap_resource(pdev, 0);
	if (IS_ERR(mali->iomem))
		return PTR_ERR(mali->iomem);
	error = request_interrupts(mali, pdev);
	if (!error)
		error = mali_gpu_identify(mali);
	if (error)
		return error;

	mali->coherency = choose_coherency(mali);
	error = mali_gpu_start(mali);
	if (!error)
		error = misc_register(&mali->misc);
	if (error)
		mali_gpu_disable_interrupts(mali);
	return error;
}

static int mali_probe(struct platform_device *pdev)
{
	struct mali_device *mali = kzalloc(sizeof(*mali), GFP_KERNEL);
	int error;

	if (!mali)
		return -ENOMEM;
	mali->dev = &pdev->dev;
	mali->misc.name = "mali";
	mali->misc.fops = &mali_file_operations;
	mali->job_timeout_ms = DEFAULT_JOB_TIMEOUT_MS;
	of_property_read_u32(pdev->dev.of_node, "job-timeout-ms", &mali->job_timeout_ms);
	mutex_init(&mali->request_lock);
	spin_lock_init(&mali->hw_lock);
	init_waitqueue_head(&mali->events);
	mali_mmu_init(mali);

	error = bring_up(mali, pdev);
	if (error)
		destroy(mali);
	else
		platform_set_drvdata(pdev, mali);
	return error;
}

static int mali_remove(struct platform_device *pdev)
{
	struct mali_device *mali = platform_get_drvdata(pdev);

	misc_deregister(&mali->misc);
	mali_gpu_disable_interrupts(mali);
	destroy(mali);
	return 0;
}

static const struct of_device_id mali_matches[] = {
	{ .compatible = "arm,mali-bifrost" },
	{ .compatible = "arm,mali-midgard" },
	{ .compatible = NULL },
};

static struct platform_driver mali_driver = {
	.probe = mali_probe,
	.remove = mali_remove,
	.driver = { .name = "mali", .of_match_table = mali_matches },
};
module_platform_driver(mali_driver)
