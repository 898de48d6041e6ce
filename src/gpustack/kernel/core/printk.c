/* The log, and the last line in it. */
#include <stdarg.h>
#include <stdio.h>

#include "internal.h"

#define LONGEST_LINE 512

static int emit(enum host_op op, const char *format, va_list arguments)
{
	char line[LONGEST_LINE];
	int length = vsnprintf(line, sizeof(line), format, arguments);

	host_request(op, line, 0, 0);
	return length;
}

int printk(const char *format, ...)
{
	va_list arguments;
	int length;

	va_start(arguments, format);
	length = emit(HOST_LOG, format, arguments);
	va_end(arguments);
	return length;
}

void panic(const char *format, ...)
{
	va_list arguments;

	va_start(arguments, format);
	emit(HOST_PANIC, format, arguments);
	va_end(arguments);
	__builtin_trap(); /* the host never answers a panic */
}
