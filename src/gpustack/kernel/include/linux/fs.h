#pragma once

struct address_space;
struct inode;

struct file {
	void *private_data;
	struct address_space *f_mapping;
};

struct file_operations {
	int (*open)(struct inode *inode, struct file *file);
	int (*release)(struct inode *inode, struct file *file);
	long (*unlocked_ioctl)(struct file *file, unsigned int command, unsigned long argument);
};
