/* Checks the update certificate in a leaf: JSON in which an authority vouches for a list of measurements. */
#include "internal.h"

#define MAX_MEASUREMENTS 32
#define MAX_KEYS 6
#define OPENING "grt update certificate\n1" /* of the statement that is signed, whose lines follow */
#define TIME_FORM "0000-00-00T00:00:00Z"
#define LINE_SIZE (1 + GRT_HASH_DIGITS)

/* Release 0.1 copied the file as it was saved. Keeping only visible ASCII undoes any encoding and layout. */
static struct reader reduce(struct reader saved, u8 *reduced)
{
	size_t size = 0;

	for (const u8 *at = saved.at; at < saved.end; at++)
		if (*at > ' ' && *at <= '~' && *at != '\\')
			reduced[size++] = *at;
	return (struct reader){ reduced, reduced + size, false };
}

/* Takes a string, and writes it as a line of the statement. It is in lower-case hex, or else has `form`. */
static void take_line(struct reader *in, size_t size, const char *form, u8 *line)
{
	grt_expect(in, BYTES("\""));
	*line++ = '\n';
	for (size_t i = 0; i < size; i++) {
		u8 c = line[i] = (u8)grt_take_number(in, 1);

		grt_require(in, !form ? is_hex_digit(c) : form[i] == '0' ? c >= '0' && c <= '9' : c == form[i]);
	}
	grt_expect(in, BYTES("\""));
}

static void take_base64_signature(struct reader *in, u8 signature[64])
{
	static const char alphabet[] = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
	u32 bits = 0;

	for (u32 taken = 6; taken < 8 * 64 + 6; taken += 6) {
		u32 value = 0;

		while (value < 64 && !grt_accept(in, &alphabet[value], 1))
			value++;
		grt_require(in, value < 64);
		bits = bits << 6 | value;
		if (taken % 8 < 6) /* These six bits have completed a byte. */
			signature[taken / 8 - 1] = (u8)(bits >> taken % 8);
	}
	grt_require(in, (bits & 0xf) == 0 && grt_accept(in, BYTES("==\"")));
}

/* An expiry is signed, but is not compared with the time: a recording goes on replaying on a device that is offline. */
bool grt_is_endorsed(struct grt_replayer *r, struct reader saved, const char *measurement, const u8 root_key[32])
{
	const size_t head_size = sizeof(OPENING) + 2 * ID_SIZE;
	u8 *statement = grt_allocate(r, head_size + MAX_MEASUREMENTS * LINE_SIZE + sizeof(TIME_FORM));
	u8 *reduced = grt_allocate(r, size_of(saved)), signature[64], expiry[sizeof(TIME_FORM)] = { 0 };
	u32 keys_seen = 0, count = 0; /* Each key is counted in a hex digit of its own. */
	bool is_listed = false, expires = false;
	struct reader in;

	if (!statement || !reduced)
		return false;
	in = reduce(saved, reduced);
	copy_bytes(statement, OPENING, sizeof(OPENING) - 1);
	for (u32 i = 0; i < MAX_KEYS && grt_accept(&in, i ? "," : "{", 1); i++) {
		if (grt_accept(&in, BYTES("\"format\":\"grtupdatecertificate\""))) {
			keys_seen += 0x1;
		} else if (grt_accept(&in, BYTES("\"version\":"))) {
			keys_seen += 0x10;
			expires = grt_accept(&in, BYTES("2")) || !grt_expect(&in, BYTES("1"));
		} else if (grt_accept(&in, BYTES("\"authority\":"))) {
			keys_seen += 0x100;
			take_line(&in, 2 * ID_SIZE, NULL, statement + sizeof(OPENING) - 1);
		} else if (grt_accept(&in, BYTES("\"signature\":\""))) {
			keys_seen += 0x1000;
			take_base64_signature(&in, signature);
		} else if (grt_accept(&in, BYTES("\"expires\":"))) {
			keys_seen += 0x100000;
			take_line(&in, sizeof(TIME_FORM) - 1, TIME_FORM, expiry);
		} else if (grt_expect(&in, BYTES("\"measurements\":"))) {
			keys_seen += 0x10000;
			for (count = 0; count < MAX_MEASUREMENTS && grt_accept(&in, count ? "," : "[", 1); count++) {
				u8 *line = statement + head_size + count * LINE_SIZE;

				take_line(&in, GRT_HASH_DIGITS, NULL, line);
				is_listed |= same_bytes(line + 1, measurement, GRT_HASH_DIGITS);
			}
			grt_expect(&in, BYTES("]"));
		}
	}
	statement[sizeof(OPENING) - 2] = expires ? '2' : '1';
	copy_bytes(statement + head_size + count * LINE_SIZE, expiry, sizeof(expiry));
	return is_listed && keys_seen == (expires ? 0x111111 : 0x11111) && grt_equals(in, BYTES("}")) &&
	       grt_ed25519_verify(signature, statement, head_size + count * LINE_SIZE + (expires ? sizeof(expiry) : 0),
				  root_key);
}
