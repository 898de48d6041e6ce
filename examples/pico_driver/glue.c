/* The glue to grt: binds pico to its device-tree node, and serves the runtime's four requests. */
#include <grt/uapi.h>
#include <linux/miscdevice.h>
#include <linux/platform_device.h>
#include <linux/uaccess.h>

#include "pico.h"

struct buffer {
	struct list_head link;
	dma_addr_t address;
	u64 size;
	void *cookie;
	unsigned long attrs;
};

static struct pico pico;
static LIST_HEAD(buffers);

static int get_properties(struct mali_properties *properties)
{
	properties->shader_present = pico.shaders;
	properties->gpu_id = readl(pico.regs + GPU_ID);
	properties->mmu_features = readl(pico.regs + MMU_FEATURES);
	return 0;
}

static int destroy(struct buffer *buffer)
{
	int error = pico_unmap(&pico, buffer->address, buffer->size);

	list_del(&buffer->link);
	dma_free_attrs(pico.dev, buffer->size, buffer->cookie, buffer->address, buffer->attrs);
	kfree(buffer);
	return error;
}

static int allocate(struct mali_allocation *request)
{
	struct buffer *buffer = kzalloc(sizeof(*buffer), GFP_KERNEL);
	int error;

	if (!buffer)
		return -ENOMEM;
	buffer->size = ALIGN(request->size, PAGE_SIZE);
	/* By these attributes the recorder tells tensors, which it never sends, from job descriptors. */
	buffer->attrs = DMA_ATTR_NO_KERNEL_MAPPING;
	if (request->flags & MALI_MEM_COMMANDS)
		buffer->attrs |= DMA_ATTR_WRITE_COMBINE;
	if (buffer->size)
		buffer->cookie = dma_alloc_attrs(pico.dev, buffer->size, &buffer->address, GFP_KERNEL, buffer->attrs);
	if (!buffer->cookie) {
		kfree(buffer);
		return -ENOMEM;
	}
	list_add(&buffer->link, &buffers);
	request->gpu_address = buffer->address;
	request->dma_address = buffer->address;
	error = pico_map(&pico, buffer->address, buffer->size, request->flags & MALI_MEM_CODE);
	if (error)
		destroy(buffer);
	return error;
}

static int release(const struct mali_release *request)
{
	struct buffer *buffer;

	list_for_each_entry(buffer, &buffers, link)
		if (buffer->address == request->gpu_address)
			return destroy(buffer);
	return -EINVAL;
}

static int submit(struct mali_submit *request)
{
	int error = pico_run(&pico, request->first_job, &request->status);

	request->fault_status = pico.fault_status;
	request->fault_address = pico.fault_address;
	return error;
}

/* Copies a request in, serves it, and copies it back. */
#define SERVE(type, handler, argument)                                              \
	({                                                                          \
		type request;                                                       \
		int error = -EFAULT;                                                \
		if (!copy_from_user(&request, argument, sizeof(request)))           \
			error = handler(&request);                                  \
		if (!error && copy_to_user(argument, &request, sizeof(request)))    \
			error = -EFAULT;                                            \
		error;                                                              \
	})

static long pico_ioctl(struct file *file, unsigned int command, unsigned long address)
{
	void __user *argument = (void __user *)address;

	switch (command) {
	case MALI_IOCTL_GET_PROPS:
		return SERVE(struct mali_properties, get_properties, argument);
	case MALI_IOCTL_MEM_ALLOC:
		return SERVE(struct mali_allocation, allocate, argument);
	case MALI_IOCTL_MEM_FREE:
		return SERVE(struct mali_release, release, argument);
	case MALI_IOCTL_SUBMIT:
		return SERVE(struct mali_submit, submit, argument);
	default:
		return -ENOTTY;
	}
}

static const struct file_operations operations = { .unlocked_ioctl = pico_ioctl };
static struct miscdevice misc = { .name = KBUILD_MODNAME, .fops = &operations };

static int request_line(struct platform_device *pdev, const char *name, irq_handler_t handler)
{
	int irq = platform_get_irq_byname(pdev, name);

	return irq < 0 ? irq : devm_request_irq(&pdev->dev, irq, handler, 0, name, &pico);
}

static int pico_probe(struct platform_device *pdev)
{
	struct device_node *node = pdev->dev.of_node;
	int error;

	pico.dev = &pdev->dev;
	if (of_property_read_u32(node, "pico,job-slot", &pico.slot) ||
	    of_property_read_u32(node, "pico,address-space", &pico.space) ||
	    of_property_read_u32(node, "job-timeout-ms", &pico.job_timeout_ms))
		return dev_err_probe(pico.dev, -EINVAL, "the device tree lacks a slot, a space or a time-out\n");
	pico.aarch64_tables = of_property_read_bool(node, "pico,aarch64-tables");
	INIT_LIST_HEAD(&pico.tables);
	init_completion(&pico.job_ended);

	pico.regs = devm_platform_ioremap_resource(pdev, 0);
	if (IS_ERR(pico.regs))
		return PTR_ERR(pico.regs);
	error = request_line(pdev, "job", pico_job_irq);
	if (!error)
		error = request_line(pdev, "mmu", pico_mmu_irq);
	if (!error)
		error = pico_start(&pico);
	if (!error)
		error = misc_register(&misc);
	if (error)
		pico_free_tables(&pico);
	return error;
}

static int pico_remove(struct platform_device *pdev)
{
	misc_deregister(&misc);
	while (!list_empty(&buffers))
		destroy(list_first_entry(&buffers, struct buffer, link));
	pico_stop(&pico);
	pico_free_tables(&pico);
	return 0;
}

static const struct of_device_id matches[] = {
	{ .compatible = "example,pico-mali" },
	{ .compatible = NULL },
};

static struct platform_driver pico_driver = {
	.probe = pico_probe,
	.remove = pico_remove,
	.driver = { .name = KBUILD_MODNAME, .of_match_table = matches },
};
module_platform_driver(pico_driver)
