/* Binds panfrost to the device, on a board with fixed clocks and supplies. */
#include <linux/of.h>
#include <linux/platform_device.h>

#include "glue.h"
#include "panfrost_dump.h"
#include "panfrost_perfcnt.h"

static const struct panfrost_compatible plain_board;

/* Most releases unmask the MMU's interrupts only when the GPU resumes, and here it never sleeps. */
static int start_mmu(struct panfrost_device *gpu)
{
	int error = panfrost_mmu_init(gpu);

	if (!error)
		panfrost_mmu_reset(gpu);
	return error;
}

static int bring_up(struct glue *glue)
{
	struct panfrost_device *gpu = &glue->gpu;
	int error = panfrost_gpu_init(gpu);

	if (error)
		return error;
	error = start_mmu(gpu) ?: panfrost_job_init(gpu) ?: misc_register(&glue->misc);
	if (error)
		panfrost_gpu_fini(gpu);
	return error;
}

static int probe(struct platform_device *pdev)
{
	struct glue *glue = devm_kzalloc(&pdev->dev, sizeof(*glue), GFP_KERNEL);

	if (!glue)
		return -ENOMEM;
	glue->drm = (struct drm_device){ .dev = &pdev->dev, .dev_private = &glue->gpu };
	glue->misc = (struct miscdevice){ .name = "panfrost", .fops = &glue_file_operations };
	glue->user.pfdev = &glue->gpu;
	glue->gpu = (struct panfrost_device){
		.dev = &pdev->dev,
		.ddev = &glue->drm,
		.pdev = pdev,
		.comp = &plain_board,
		.iomem = devm_platform_ioremap_resource(pdev, 0),
	};
	INIT_LIST_HEAD(&glue->gpu.as_lru_list);
	spin_lock_init(&glue->gpu.as_lock);
	mutex_init(&glue->gpu.sched_lock);
	platform_set_drvdata(pdev, glue);
	return IS_ERR(glue->gpu.iomem) ? PTR_ERR(glue->gpu.iomem) : bring_up(glue);
}

static int remove(struct platform_device *pdev)
{
	struct glue *glue = platform_get_drvdata(pdev);

	misc_deregister(&glue->misc);
	panfrost_job_fini(&glue->gpu);
	panfrost_mmu_fini(&glue->gpu);
	panfrost_gpu_fini(&glue->gpu);
	return 0;
}

static const struct of_device_id matches[] = {
	{ .compatible = "arm,mali-bifrost" },
	{ .compatible = "arm,mali-midgard" },
	{ .compatible = NULL },
};

static struct platform_driver driver = {
	.probe = probe,
	.remove = remove,
	.driver = { .name = "panfrost", .of_match_table = matches },
};
module_platform_driver(driver)

/* The functions below replace those that panfrost's GPU, job and MMU code calls in its other files. */

void panfrost_device_reset(struct panfrost_device *gpu)
{
	if (panfrost_gpu_soft_reset(gpu))
		return;
	panfrost_gpu_power_on(gpu);
	panfrost_job_enable_interrupts(gpu);
	panfrost_mmu_reset(gpu);
}

/* This serves only the log. The runtime gets the code itself, and names it. */
const char *panfrost_exception_name(u32 code)
{
	return panfrost_exception_is_fault(code) ? "a fault" : "no fault";
}

/* Midgard and Bifrost GPUs need no reset after any fault. */
bool panfrost_exception_needs_reset(const struct panfrost_device *gpu, u32 code)
{
	return false;
}

/* There is no governor of the clock rate, no user of the counters, and nowhere to dump to. */
void panfrost_devfreq_record_busy(struct panfrost_devfreq *governor) {}
void panfrost_devfreq_record_idle(struct panfrost_devfreq *governor) {}
void panfrost_perfcnt_sample_done(struct panfrost_device *gpu) {}
void panfrost_perfcnt_clean_cache_done(struct panfrost_device *gpu) {}
void panfrost_core_dump(struct panfrost_job *job) {}
