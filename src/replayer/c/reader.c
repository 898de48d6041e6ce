/* Reads bytes and MessagePack within bounds. No stored format here has floats or extension types. */
#include "internal.h"

#define MAX_TEXT 200

enum kind { INVALID, NIL, BOOLEAN, UNSIGNED, NEGATIVE, STRING, BINARY, ARRAY, MAP };

bool grt_require(struct reader *in, bool condition)
{
	if (!condition) {
		in->at = in->end;
		in->bad = true;
	}
	return !in->bad;
}

struct reader grt_take(struct reader *in, u64 size)
{
	if (!grt_require(in, size <= size_of(*in)))
		return *in;
	in->at += size;
	return (struct reader){ in->at - size, in->at, false };
}

/* Takes a big-endian number. */
u64 grt_take_number(struct reader *in, size_t size)
{
	u64 number = 0;

	if (grt_require(in, size <= size_of(*in)))
		while (size--)
			number = number << 8 | *in->at++;
	return number;
}

/* Takes these bytes if they come next. It is no failure if they do not. */
bool grt_accept(struct reader *in, const void *bytes, size_t size)
{
	if (size > size_of(*in) || !same_bytes(in->at, bytes, size))
		return false;
	in->at += size;
	return true;
}

bool grt_expect(struct reader *in, const void *bytes, size_t size)
{
	return grt_require(in, grt_accept(in, bytes, size));
}

bool grt_equals(struct reader a, const void *bytes, size_t size)
{
	return size_of(a) == size && same_bytes(a.at, bytes, size);
}

/* Reads what begins an item: its kind, and its value or its length. */
static enum kind read_head(struct reader *in, u64 *value)
{
	/* For each first byte from 0xc0 to 0xdf: the kind, and the width of the number that follows. */
	static const u8 heads[32][2] = {
		[0x00] = { NIL }, [0x02] = { BOOLEAN }, { BOOLEAN }, { BINARY, 1 }, { BINARY, 2 }, { BINARY, 4 },
		[0x0c] = { UNSIGNED, 1 }, { UNSIGNED, 2 }, { UNSIGNED, 4 }, { UNSIGNED, 8 },
		[0x10] = { NEGATIVE, 1 }, { NEGATIVE, 2 }, { NEGATIVE, 4 }, { NEGATIVE, 8 },
		[0x19] = { STRING, 1 }, { STRING, 2 }, { STRING, 4 },
		[0x1c] = { ARRAY, 2 }, { ARRAY, 4 }, { MAP, 2 }, { MAP, 4 },
	};
	u32 first = (u32)grt_take_number(in, 1), kind = heads[first % 32][0], width = heads[first % 32][1];

	if (first < 0x80 || first >= 0xe0) {
		*value = extend_sign(first, 8);
		return first < 0x80 ? UNSIGNED : NEGATIVE;
	}
	if (first < 0xc0) {
		*value = first & (first < 0xa0 ? 0xf : 0x1f);
		return first < 0x90 ? MAP : first < 0xa0 ? ARRAY : STRING;
	}
	*value = width ? grt_take_number(in, width) : first & 1;
	if (kind != NEGATIVE)
		return kind;
	*value = extend_sign(*value, 8 * width); /* A signed encoding may hold a number that is not negative. */
	return (s64)*value < 0 ? NEGATIVE : UNSIGNED;
}

/* A length is at most the number of bytes left, which bounds every loop over an array. */
static u64 read_kind(struct reader *in, enum kind kind)
{
	u64 value;
	bool matches = read_head(in, &value) == kind;

	return grt_require(in, matches && (kind < STRING || value <= size_of(*in))) ? value : 0;
}

bool grt_read_nil(struct reader *in)
{
	return grt_accept(in, BYTES("\xc0"));
}

bool grt_read_bool(struct reader *in)
{
	return read_kind(in, BOOLEAN);
}

/* Reads any integer, modulo 2 to the 64th. */
u64 grt_read_word(struct reader *in)
{
	u64 value;
	enum kind kind = read_head(in, &value);

	return grt_require(in, kind == UNSIGNED || kind == NEGATIVE) ? value : 0;
}

u64 grt_read_unsigned(struct reader *in)
{
	return read_kind(in, UNSIGNED);
}

s64 grt_read_signed(struct reader *in)
{
	u64 value;
	enum kind kind = read_head(in, &value);

	return grt_require(in, kind == ((s64)value < 0 ? NEGATIVE : UNSIGNED)) ? (s64)value : 0;
}

struct reader grt_read_bytes(struct reader *in)
{
	return grt_take(in, read_kind(in, BINARY));
}

struct reader grt_read_text(struct reader *in)
{
	struct reader text = grt_take(in, read_kind(in, STRING));
	bool printable = size_of(text) <= MAX_TEXT;

	for (const u8 *at = text.at; printable && at < text.end; at++)
		printable = *at >= ' ' && *at <= '~';
	return grt_require(in, printable) ? text : *in;
}

/* Reads one of `names`, which are parted by spaces, and returns its index. */
u32 grt_read_name(struct reader *in, const char *names)
{
	struct reader name = grt_read_text(in);

	for (u32 index = 0; *names; index++) {
		size_t size = 0;

		while (names[size] > ' ')
			size++;
		if (grt_equals(name, names, size))
			return index;
		names += names[size] ? size + 1 : size;
	}
	grt_require(in, false);
	return 0;
}

bool grt_is_array(const struct reader *in)
{
	struct reader ahead = *in;
	u64 length;

	return read_head(&ahead, &length) == ARRAY;
}

u32 grt_read_array(struct reader *in)
{
	return (u32)read_kind(in, ARRAY);
}

/* Reads the head of an array whose length is bounded. */
u32 grt_read_tuple(struct reader *in, u32 least, u32 most)
{
	u32 count = grt_read_array(in);

	return grt_require(in, count >= least && count <= most) ? count : 0;
}

u32 grt_read_map(struct reader *in)
{
	return (u32)read_kind(in, MAP);
}

/* Skips items, however deeply they nest. None may be or hold a map. */
void grt_skip(struct reader *in, u64 count)
{
	for (; count && !in->bad; count--) {
		u64 value;
		enum kind kind = read_head(in, &value);

		if (kind == ARRAY)
			count += value;
		else if (kind == STRING || kind == BINARY)
			grt_take(in, value);
		else
			grt_require(in, kind != INVALID && kind != MAP);
	}
}
