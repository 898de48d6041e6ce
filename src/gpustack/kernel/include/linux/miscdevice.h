#pragma once

#include <linux/fs.h>

/* An open file's private_data points here at first. */
struct miscdevice {
	const char *name;
	const struct file_operations *fops;
};

int misc_register(struct miscdevice *device);
void misc_deregister(struct miscdevice *device);
