#pragma once

#include <linux/types.h>

/* These return the number of bytes that they could not copy. */
unsigned long copy_from_user(void *to, const void __user *from, unsigned long size);
unsigned long copy_to_user(void __user *to, const void *from, unsigned long size);
