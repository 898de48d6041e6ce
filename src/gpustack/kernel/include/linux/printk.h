#pragma once

#define KERN_ERR "error: "
#define KERN_WARNING "warning: "
#define KERN_INFO ""

/* Each call is one line of the log. */
int printk(const char *format, ...) __attribute__((format(printf, 1, 2)));

#define pr_err(...) printk(KERN_ERR __VA_ARGS__)
#define pr_warn(...) printk(KERN_WARNING __VA_ARGS__)
#define pr_info(...) printk(KERN_INFO __VA_ARGS__)
