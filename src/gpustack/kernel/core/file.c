/* The driver's device file. The runtime is its one user, and shares the kernel's address space. */
#include <linux/miscdevice.h>
#include <linux/string.h>
#include <linux/uaccess.h>

#include "internal.h"

static struct miscdevice *registered;
static struct file file;
static bool is_open;

int misc_register(struct miscdevice *device)
{
	if (registered)
		return -EBUSY;
	registered = device;
	return 0;
}

void misc_deregister(struct miscdevice *device)
{
	if (is_open)
		panic("%s is removed while its file is open", device->name);
	registered = NULL;
}

long kernel_ioctl(unsigned int command, unsigned long argument)
{
	if (!registered)
		return -ENODEV;
	if (!is_open) {
		int error;

		file.private_data = registered;
		error = registered->fops->open ? registered->fops->open(NULL, &file) : 0;
		if (error)
			return error;
		is_open = true;
	}
	return registered->fops->unlocked_ioctl(&file, command, argument);
}

void kernel_close_file(void)
{
	if (is_open && registered->fops->release)
		registered->fops->release(NULL, &file);
	is_open = false;
}

unsigned long copy_from_user(void *to, const void __user *from, unsigned long size)
{
	if (!from)
		return size;
	memcpy(to, from, size);
	return 0;
}

unsigned long copy_to_user(void __user *to, const void *from, unsigned long size)
{
	if (!to)
		return size;
	memcpy(to, from, size);
	return 0;
}
