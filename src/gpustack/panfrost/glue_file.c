/* The device file. Its one user makes one request at a time. */
#include <linux/io.h>
#include <linux/uaccess.h>

#include "glue.h"
#include "panfrost_regs.h"

#define glue_of(file) container_of((file)->private_data, struct glue, misc)

static int open_file(struct inode *inode, struct file *file)
{
	struct glue *glue = glue_of(file);
	struct panfrost_mmu *mmu = panfrost_mmu_ctx_create(&glue->gpu);

	if (IS_ERR(mmu))
		return -ENOMEM; /* panfrost says EINVAL when there is no room for the root table */
	glue->user.mmu = mmu;
	return panfrost_job_open(&glue->user);
}

static int close_file(struct inode *inode, struct file *file)
{
	struct glue *glue = glue_of(file);

	panfrost_job_close(&glue->user);
	glue_free_all(glue);
	panfrost_mmu_ctx_put(glue->user.mmu);
	return 0;
}

/* panfrost only logs why a job failed, so this reads the cause from the registers. */
static void explain_failure(struct glue *glue, int slot, struct mali_submit *request)
{
	struct panfrost_device *gpu = &glue->gpu;
	int space = glue->user.mmu->as;

	request->status = readl(gpu->iomem + JS_STATUS(slot));
	if (space >= 0 && test_bit(space, &gpu->as_faulty_mask)) {
		request->fault_status = readl(gpu->iomem + AS_FAULTSTATUS(space));
		request->fault_address = readl(gpu->iomem + AS_FAULTADDRESS_LO(space));
		request->fault_address |= (u64)readl(gpu->iomem + AS_FAULTADDRESS_HI(space)) << 32;
	}
}

static int run_job(struct glue *glue, struct panfrost_job *job, struct mali_submit *request)
{
	int slot = panfrost_job_get_slot(job);
	int error = drm_sched_job_init(&job->base, &glue->user.sched_entity[slot], NULL) ?: panfrost_job_push(job);

	if (error)
		return error;
	dma_fence_wait_timeout(job->render_done_fence, false, MAX_SCHEDULE_TIMEOUT);
	error = job->render_done_fence->error;
	if (error == -ETIMEDOUT || error == -ENOMEM)
		return error;
	*request = (struct mali_submit){ .first_job = request->first_job, .status = DRM_PANFROST_EXCEPTION_DONE };
	if (error)
		explain_failure(glue, slot, request);
	return 0;
}

static int submit(struct glue *glue, struct mali_submit *request)
{
	struct panfrost_job *job;
	int error;

	if (!request->first_job) /* panfrost would call it done */
		return -EINVAL;
	job = kzalloc(sizeof(*job), GFP_KERNEL);
	if (!job)
		return -ENOMEM;
	*job = (struct panfrost_job){ .pfdev = &glue->gpu, .mmu = glue->user.mmu, .jc = request->first_job };
	kref_init(&job->refcount);
	job->flush_id = panfrost_gpu_get_latest_flush_id(&glue->gpu);
	dma_sync_single_for_device(glue->gpu.dev, 0, 0, DMA_BIDIRECTIONAL);
	error = run_job(glue, job, request);
	dma_sync_single_for_cpu(glue->gpu.dev, 0, 0, DMA_BIDIRECTIONAL);
	panfrost_job_put(job);
	return error;
}

static int get_properties(const struct panfrost_features *features, struct mali_properties *request)
{
	request->shader_present = features->shader_present;
	request->gpu_id = (u32)features->id << 16 | features->revision;
	request->mmu_features = features->mmu_features;
	return 0;
}

union request {
	struct mali_properties properties;
	struct mali_allocation allocation;
	struct mali_release release;
	struct mali_submit submit;
};

static int dispatch(struct glue *glue, unsigned int command, union request *request)
{
	switch (command) {
	case MALI_IOCTL_GET_PROPS:
		return get_properties(&glue->gpu.features, &request->properties);
	case MALI_IOCTL_MEM_ALLOC:
		return glue_allocate(glue, &request->allocation);
	case MALI_IOCTL_MEM_FREE:
		return glue_free(glue, request->release.gpu_address);
	case MALI_IOCTL_SUBMIT:
		return submit(glue, &request->submit);
	default:
		return -ENOTTY;
	}
}

static long serve(struct file *file, unsigned int command, unsigned long argument)
{
	size_t size = _IOC_SIZE(command);
	union request request;
	int error;

	if (size > sizeof(request))
		return -ENOTTY;
	if (copy_from_user(&request, (void __user *)argument, size))
		return -EFAULT;
	error = dispatch(glue_of(file), command, &request);
	return error ?: copy_to_user((void __user *)argument, &request, size) ? -EFAULT : 0;
}

const struct file_operations glue_file_operations = {
	.open = open_file,
	.release = close_file,
	.unlocked_ioctl = serve,
};
