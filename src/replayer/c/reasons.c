/* Words the reason for a failure. */
#include <stdarg.h>

#include "internal.h"

static const char digits_by_value[] = "0123456789abcdef";

void grt_hex(char *digits, const u8 *bytes, size_t size)
{
	for (size_t i = 0; i < 2 * size; i++)
		digits[i] = digits_by_value[i % 2 ? bytes[i / 2] & 0xf : bytes[i / 2] >> 4];
}

/* Writes what fits, and returns its length. It knows %s, %.*s, %u, %x, %llu and %llx. */
static size_t format_list(char *text, size_t room, const char *format, va_list arguments)
{
	size_t used = 0;

	while (*format) {
		char number[20];
		const char *piece = format++;
		size_t size = 1;

		if (*piece == '%' && (*format == 's' || *format == '.')) {
			size = *format == '.' ? (size_t)va_arg(arguments, int) : SIZE_MAX;
			format += *format == '.' ? 3 : 1;
			piece = va_arg(arguments, const char *);
		} else if (*piece == '%') {
			u64 value = *format == 'l' ? va_arg(arguments, u64) : va_arg(arguments, unsigned int);
			u32 base;

			format += *format == 'l' ? 2 : 0;
			base = *format++ == 'x' ? 16 : 10;
			for (size = 0; value || !size; value /= base)
				number[sizeof(number) - ++size] = digits_by_value[value % base];
			piece = number + sizeof(number) - size;
		}
		for (; size && *piece && used + 1 < room; size--)
			text[used++] = *piece++;
	}
	text[used] = 0;
	return used;
}

size_t grt_format(char *text, size_t room, const char *format, ...)
{
	va_list arguments;
	size_t used;

	va_start(arguments, format);
	used = format_list(text, room, format, arguments);
	va_end(arguments);
	return used;
}

#define REST(r) (r)->reason + (r)->reason_size, sizeof((r)->reason) - (r)->reason_size
#define append(r, ...) ((r)->reason_size += grt_format(REST(r), __VA_ARGS__))
/* Appends what the calling function's own `format` and later arguments say. */
#define append_arguments(r)                                                  \
	do {                                                                 \
		va_list arguments;                                           \
		va_start(arguments, format);                                 \
		(r)->reason_size += format_list(REST(r), format, arguments); \
		va_end(arguments);                                           \
	} while (0)

static bool is_first_failure(struct grt_replayer *r, enum grt_status status, const char *opening)
{
	if (r->status != GRT_OK)
		return false;
	r->status = status;
	r->reason_size = grt_format(r->reason, sizeof(r->reason), "%s", opening);
	return true;
}

static void append_place(struct grt_replayer *r)
{
	const struct model *m = &r->m;

	if (!m->label.at)
		append(r, "its tensors: ");
	else if (m->segment == 0 || m->segment > m->layer_count)
		append(r, "%s, action %u: ", m->segment ? "teardown" : "set-up", m->action);
	else
		append(r, "layer %u (%.*s), action %u: ", m->segment - 1, (int)size_of(m->label), m->label.at,
		       m->action);
}

bool grt_fail(struct grt_replayer *r, enum grt_status status, const char *format, ...)
{
	if (is_first_failure(r, status, ""))
		append_arguments(r);
	return false;
}

bool grt_unsafe(struct grt_replayer *r, const char *format, ...)
{
	if (is_first_failure(r, GRT_REFUSED, "the recording is unsafe in ")) {
		append_place(r);
		append_arguments(r);
		append(r, "; do not trust its recorder");
	}
	return false;
}

bool grt_diverged(struct grt_replayer *r, const char *format, ...)
{
	if (is_first_failure(r, GRT_DIVERGED, "replay stopped in ")) {
		append_place(r);
		if (r->m.sealed) /* What a GPU reports of a fault could depend on the weights. */
			append(r, "the GPU has not answered as recorded");
		else
			append_arguments(r);
		if (!r->m.settled)
			append(r, "; a recording by release 0.1 holds only at the GPU's steady timing, "
				  "so record the model again");
	}
	return false;
}
