#pragma once

#define KERN_ERR "error: "
#define KERN_WARNING "warning: "
#define KERN_INFO ""

/* Each call is one line of the log. It shows no pointer, and nothing through one of Linux's forms of %p. */
int printk(const char *format, ...) __attribute__((format(printf, 1, 2)));

#define pr_err(...) printk(KERN_ERR __VA_ARGS__)
#define pr_warn(...) printk(KERN_WARNING __VA_ARGS__)
#define pr_info(...) printk(KERN_INFO __VA_ARGS__)
#define pr_debug(...) (0 ? (void)printk(__VA_ARGS__) : (void)0)
#define pr_crit pr_err
#define pr_notice pr_info
