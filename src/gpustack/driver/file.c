/* The device file. Opening it creates the address space, and closing it frees whatever is left there. */
#include <linux/uaccess.h>

#include "mali.h"

static struct mali_device *device_of(struct file *file)
{
	return container_of(file->private_data, struct mali_device, misc);
}

static int mali_open(struct inode *inode, struct file *file)
{
	struct mali_device *mali = device_of(file);

	if (mali->mmu.root)
		return -EBUSY;
	mali->mmu.root = mali_table_create(mali);
	return mali->mmu.root ? 0 : -ENOMEM;
}

static int mali_release(struct inode *inode, struct file *file)
{
	struct mali_device *mali = device_of(file);
	int error;

	while (mali->mmu.regions)
		mali_memory_free(mali, mali->mmu.regions->gpu_address);
	error = mali_mmu_deactivate(mali);
	mali_table_destroy(mali, mali->mmu.root);
	mali->mmu.root = NULL;
	return error;
}

static int get_properties(struct mali_device *mali, void __user *argument)
{
	struct mali_properties properties;

	properties.shader_present = mali->features.shader_present;
	properties.gpu_id = mali->features.gpu_id;
	properties.mmu_features = mali->features.mmu;
	return copy_to_user(argument, &properties, sizeof(properties)) ? -EFAULT : 0;
}

static int allocate(struct mali_device *mali, void __user *argument)
{
	struct mali_allocation request;
	int error;

	if (copy_from_user(&request, argument, sizeof(request)))
		return -EFAULT;
	error = mali_memory_allocate(mali, &request);
	if (error)
		return error;
	return copy_to_user(argument, &request, sizeof(request)) ? -EFAULT : 0;
}

static int release(struct mali_device *mali, void __user *argument)
{
	struct mali_release request;

	if (copy_from_user(&request, argument, sizeof(request)))
		return -EFAULT;
	return mali_memory_free(mali, request.gpu_address);
}

static int submit(struct mali_device *mali, void __user *argument)
{
	struct mali_submit request;
	int error;

	if (copy_from_user(&request, argument, sizeof(request)))
		return -EFAULT;
	error = mali_job_run(mali, &request);
	if (error)
		return error;
	return copy_to_user(argument, &request, sizeof(request)) ? -EFAULT : 0;
}

static int dispatch(struct mali_device *mali, unsigned int command, void __user *argument)
{
	switch (command) {
	case MALI_IOCTL_GET_PROPS:
		return get_properties(mali, argument);
	case MALI_IOCTL_MEM_ALLOC:
		return allocate(mali, argument);
	case MALI_IOCTL_MEM_FREE:
		return release(mali, argument);
	case MALI_IOCTL_SUBMIT:
		return submit(mali, argument);
	default:
		return -ENOTTY;
	}
}

static long mali_ioctl(struct file *file, unsigned int command, unsigned long argument)
{
	struct mali_device *mali = device_of(file);
	int error;

	mutex_lock(&mali->request_lock);
	error = dispatch(mali, command, (void __user *)argument);
	mutex_unlock(&mali->request_lock);
	return error;
}

const struct file_operations mali_file_operations = {
	.open = mali_open,
	.release = mali_release,
	.unlocked_ioctl = mali_ioctl,
};
