/* Checks the update certificate in a leaf: JSON in which an authority vouches for a list of measurements. */
#include "internal.h"

#define MAX_MEASUREMENTS 32
#define KEY_COUNT 5
#define OPENING "grt update certificate\n1" /* of the statement that is signed, whose lines follow */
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

/* Takes a string of lower-case hex, and writes it as a line of the statement. */
static void take_line(struct reader *in, size_t digits, u8 *line)
{
	grt_expect(in, BYTES("\""));
	line[0] = '\n';
	for (size_t i = 1; i <= digits; i++) {
		line[i] = (u8)grt_take_number(in, 1);
		grt_require(in, is_hex_digit(line[i]));
	}
	grt_expect(in, BYTES("\""));
}

static void take_base64_signature(struct reader *in, u8 signature[64])
{
	static const char alphabet[] = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
	u32 bits = 0, count = 0;

	for (u32 done = 0; done < 64;) {
		u32 value = 0;

		while (value < 64 && !grt_accept(in, &alphabet[value], 1))
			value++;
		grt_require(in, value < 64);
		bits = bits << 6 | value;
		count += 6;
		if (count >= 8) {
			count -= 8;
			signature[done++] = (u8)(bits >> count);
		}
	}
	grt_require(in, (bits & 0xf) == 0 && grt_accept(in, BYTES("==\"")));
}

bool grt_is_endorsed(struct grt_replayer *r, struct reader saved, const char *measurement, const u8 root_key[32])
{
	const size_t head_size = sizeof(OPENING) + 2 * ID_SIZE;
	u8 *statement = grt_allocate(r, head_size + MAX_MEASUREMENTS * LINE_SIZE), signature[64];
	u8 *reduced = grt_allocate(r, size_of(saved));
	u32 keys_seen = 0, count = 0;
	bool is_listed = false;
	struct reader in;

	if (!statement || !reduced)
		return false;
	in = reduce(saved, reduced);
	copy_bytes(statement, OPENING, sizeof(OPENING) - 1);
	for (u32 i = 0; i < KEY_COUNT && grt_expect(&in, i ? "," : "{", 1); i++) {
		if (grt_accept(&in, BYTES("\"format\":\"grtupdatecertificate\""))) {
			keys_seen |= 1 << 0;
		} else if (grt_accept(&in, BYTES("\"version\":1"))) {
			keys_seen |= 1 << 1;
		} else if (grt_accept(&in, BYTES("\"authority\":"))) {
			keys_seen |= 1 << 2;
			take_line(&in, 2 * ID_SIZE, statement + sizeof(OPENING) - 1);
		} else if (grt_accept(&in, BYTES("\"signature\":\""))) {
			keys_seen |= 1 << 3;
			take_base64_signature(&in, signature);
		} else if (grt_expect(&in, BYTES("\"measurements\":"))) {
			keys_seen |= 1 << 4;
			for (count = 0; count < MAX_MEASUREMENTS && grt_accept(&in, count ? "," : "[", 1); count++) {
				u8 *line = statement + head_size + count * LINE_SIZE;

				take_line(&in, GRT_HASH_DIGITS, line);
				is_listed |= same_bytes(line + 1, measurement, GRT_HASH_DIGITS);
			}
			grt_expect(&in, BYTES("]"));
		}
	}
	return is_listed && keys_seen == (1 << KEY_COUNT) - 1 && grt_equals(in, BYTES("}")) &&
	       grt_ed25519_verify(signature, statement, head_size + count * LINE_SIZE, root_key);
}
