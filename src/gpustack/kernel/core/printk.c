/* Implements printk and panic, which format a line and send it to the machine (machine.py). */
#include <ctype.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "internal.h"

#define LONGEST_LINE 512
#define HIDDEN_POINTER "%.0s(pointer)" /* takes the argument, and reads nothing through it */

/* Replaces each %p, since addresses differ between runs and the C library does not know Linux's suffixes. */
static void hide_pointers(char *out, size_t room, const char *format)
{
	while (*format) {
		size_t length = *format == '%' ? 1 + strspn(format + 1, "-+ #.0123456789") : 0;
		bool is_pointer = length && format[length] == 'p';
		const char *piece = is_pointer ? HIDDEN_POINTER : format;

		length += format[length] != 0;
		format += length;
		if (is_pointer) {
			length = strlen(piece);
			while (isalnum((unsigned char)*format))
				format++;
		}
		if (length >= room)
			break;
		memcpy(out, piece, length);
		out += length;
		room -= length;
	}
	*out = 0;
}

static int emit(enum host_op op, const char *format, va_list arguments)
{
	char plain_format[2 * LONGEST_LINE], line[LONGEST_LINE] = "";
	int length;

	hide_pointers(plain_format, sizeof(plain_format), format);
	length = vsnprintf(line, sizeof(line), plain_format, arguments);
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
	__builtin_trap(); /* the machine never answers a panic */
}
