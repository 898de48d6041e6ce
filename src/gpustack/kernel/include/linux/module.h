#pragma once

#include <linux/kernel.h>

/* There is one module, and nothing asks about it. */
#define THIS_MODULE NULL
#define MODULE_AUTHOR(text)
#define MODULE_DESCRIPTION(text)
#define MODULE_LICENSE(text)
#define MODULE_ALIAS(text)
#define MODULE_VERSION(text)
#define MODULE_PARM_DESC(name, text)
#define module_param(name, type, permissions)
#define MODULE_DEVICE_TABLE(bus, table)
#define EXPORT_SYMBOL(name)
#define EXPORT_SYMBOL_GPL(name)

#define module_init(function) int init_module(void) { return function(); }
#define module_exit(function) void cleanup_module(void) { function(); }
