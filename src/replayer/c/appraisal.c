/*
 * Verifies a recorder's chain of certificates, and applies the device's policy to it. docs/formats.md allows each
 * certificate only one encoding, so this compares most of the DER with constants, and interprets little.
 */
#include "internal.h"

#define ED25519 "\x30\x05\x06\x03\x2b\x65\x70"
#define CA_USAGE \
	"\x30\x0e\x06\x03\x55\x1d\x0f\x01\x01\xff\x04\x04\x03\x02\x02\x04" \
	"\x30\x0f\x06\x03\x55\x1d\x13\x01\x01\xff\x04\x05\x30\x03\x01\x01\xff"
#define LEAF_USAGE \
	"\x30\x0e\x06\x03\x55\x1d\x0f\x01\x01\xff\x04\x04\x03\x02\x07\x80" \
	"\x30\x0c\x06\x03\x55\x1d\x13\x01\x01\xff\x04\x02\x30\x00"
#define SERVER_AUTH "\x06\x08\x2b\x06\x01\x05\x05\x07\x03\x01"
#define CODE_SIGNING "\x06\x08\x2b\x06\x01\x05\x05\x07\x03\x03"
#define RECORDER_PURPOSES "\x30\x1d\x06\x03\x55\x1d\x25\x04\x16\x30\x14" SERVER_AUTH CODE_SIGNING
#define SIGNER_PURPOSES "\x30\x13\x06\x03\x55\x1d\x25\x04\x0c\x30\x0a" CODE_SIGNING
#define SIGNER_NAME "\x31\x1d\x30\x1b\x06\x03\x55\x04\x03\x0c\x14grt recording signer"
#define SERIAL_NUMBER "\x31\x31\x30\x2f\x06\x03\x55\x04\x05\x13\x28"
#define AUTHORITY_KEY_ID "\x30\x1f\x06\x03\x55\x1d\x23\x04\x18\x30\x16\x80\x14"
#define SUBJECT_KEY_ID "\x30\x1d\x06\x03\x55\x1d\x0e\x04\x16\x04\x14"
#define DICE_OID "\x06\x0a\x2b\x06\x01\x04\x01\xd6\x79\x02\x01\x18"
#define ENDORSEMENT_OID "\x06\x14\x69\x81\xf5\xf3\x88\xf4\xdd\x9b\x95\xde\x88\x9d\x98\xe3\xeb\xce\xcf\xe4\x8a\x7b"
#define ID_SALT \
	"\xdb\xdb\xae\xbc\x80\x20\xda\x9f\xf0\xdd\x5a\x24\xc8\x3a\xa5\xa5\x42\x86\xdf\xc2\x63\x03\x1e\x32" \
	"\x9b\x4d\xa1\x48\x43\x06\x59\xfe\x62\xcd\xb5\xb7\xe1\xe0\x0f\xc6\x80\x30\x67\x11\xeb\x44\x4a\xf7" \
	"\x72\x09\x35\x94\x96\xfc\xff\x1d\xb9\x52\x0b\xa5\x1c\x7b\x29\xea"
#define SEE_POLICY "see `grt trust list` on the side that refused"
#define untrusted(r, ...) \
	grt_fail(r, GRT_REFUSED, "the recording is signed by a recorder that is not trusted here: " __VA_ARGS__)
#define NORMAL_MODE 1
#define DAY 86400

enum { INTEGER = 0x02, OCTETS = 0x04, UTC_TIME = 0x17, GENERALIZED_TIME = 0x18, SEQUENCE = 0x30, FIELD = 0xa0 };
enum { LEAF, MAIN_LAYER, BOOT_LAYER, RECORDER, ROOT };

struct certificate {
	struct reader signed_part, signature, serial, issuer, subject, key, extensions;
	struct reader value; /* of the last extension: a layer's measurement, or a leaf's endorsement */
	u8 id[ID_SIZE];
};

/* Takes one element of DER, and returns its contents. */
static struct reader take_element(struct reader *in, u32 tag)
{
	bool has_tag = grt_take_number(in, 1) == tag;
	u64 first = grt_take_number(in, 1), width = first == 0x81 || first == 0x82 ? first - 0x80 : 0;
	u64 size = width ? grt_take_number(in, width) : first;

	grt_require(in, has_tag && width == (size < 0x80 ? 0 : size < 0x100 ? 1 : 2)); /* the length's shortest form */
	return grt_take(in, size);
}

/* Narrows `in` to the contents of the one element that is left in it. */
static void enter_last(struct reader *in, u32 tag)
{
	struct reader contents = take_element(in, tag);

	if (grt_require(in, !size_of(*in)))
		*in = contents;
}

static s64 take_decimal(struct reader *in, u32 least_digits, u32 most_digits, s64 least, s64 most)
{
	s64 number = 0;
	u32 digits = 0;

	for (; digits < most_digits && size_of(*in) && *in->at >= '0' && *in->at <= '9'; digits++)
		number = 10 * number + *in->at++ - '0';
	return grt_require(in, digits >= least_digits && number >= least && number <= most) ? number : least;
}

/* Checks only a time's form, since nothing expires at replay. Years up to 2049 have two digits, and later ones four. */
static void take_time(struct reader *in)
{
	static const u8 days[] = { 31, 28, 31, 30, 31, 30, 31, 31, 30, 31, 30, 31 };
	bool is_short = size_of(*in) && *in->at == UTC_TIME;
	struct reader text = take_element(in, is_short ? UTC_TIME : GENERALIZED_TIME);
	s64 year = is_short ? 1950 + (take_decimal(&text, 2, 2, 0, 99) + 50) % 100 :
			      take_decimal(&text, 4, 4, 2050, 9999);
	s64 month = take_decimal(&text, 2, 2, 1, 12);
	bool leaps = year % 4 == 0 && (year % 100 != 0 || year % 400 == 0);

	take_decimal(&text, 2, 2, 1, days[month - 1] + (leaps && month == 2));
	take_decimal(&text, 2, 2, 0, 23);
	take_decimal(&text, 2, 2, 0, 59);
	take_decimal(&text, 2, 2, 0, 59);
	grt_require(in, grt_equals(text, BYTES("Z")));
}

static bool identify(struct certificate *c)
{
	bool derived = grt_hkdf_sha512(c->id, ID_SIZE, c->key.at, (const u8 *)BYTES(ID_SALT), (const u8 *)BYTES("ID"));

	c->id[0] &= 0x7f;
	return derived;
}

static bool take_certificate(struct reader *chain, struct certificate *c)
{
	u64 size = grt_take_number(chain, 1);
	struct reader in = grt_take(chain, size | grt_take_number(chain, 1) << 8), fields, validity;

	enter_last(&in, SEQUENCE);
	c->signed_part = in;
	fields = take_element(&in, SEQUENCE);
	c->signed_part.end = in.at;
	grt_expect(&in, BYTES(ED25519 "\x03\x41\x00"));
	c->signature = in;
	grt_expect(&fields, BYTES("\xa0\x03\x02\x01\x02"));
	c->serial = take_element(&fields, INTEGER);
	grt_expect(&fields, BYTES(ED25519));
	c->issuer = take_element(&fields, SEQUENCE);
	validity = take_element(&fields, SEQUENCE);
	take_time(&validity);
	take_time(&validity);
	c->subject = take_element(&fields, SEQUENCE);
	grt_expect(&fields, BYTES("\x30\x2a" ED25519 "\x03\x21\x00"));
	c->key = grt_take(&fields, 32);
	enter_last(&fields, FIELD + 3);
	enter_last(&fields, SEQUENCE);
	c->extensions = fields;
	return size_of(c->signature) == 64 && !fields.bad && !validity.bad && !size_of(validity) && identify(c);
}

static bool is_issued_by(const struct certificate *c, const struct certificate *issuer)
{
	return grt_equals(c->issuer, issuer->subject.at, size_of(issuer->subject)) &&
	       grt_ed25519_verify(c->signature.at, c->signed_part.at, size_of(c->signed_part), issuer->key.at);
}

static const struct root *find_root(const struct device *device, struct certificate *chain)
{
	for (u32 i = 0; i < device->root_count; i++) {
		chain[ROOT].key = device->roots[i].key;
		chain[ROOT].subject = device->roots[i].subject;
		enter_last(&chain[ROOT].subject, SEQUENCE);
		if (!chain[ROOT].subject.bad && is_issued_by(&chain[RECORDER], &chain[ROOT]) && identify(&chain[ROOT]))
			return &device->roots[i];
	}
	return NULL;
}

/* Checks the names and extensions that follow from a certificate's key and its place in the chain. */
static bool has_role(struct certificate *c, u32 place, const struct certificate *issuer)
{
	struct reader subject = c->subject, in = c->extensions;
	char id[2 * ID_SIZE];
	size_t zeros = 0;

	while (zeros < ID_SIZE - 1 && c->id[zeros] == 0 && c->id[zeros + 1] < 0x80)
		zeros++;
	grt_hex(id, c->id, ID_SIZE);
	if (!grt_equals(c->serial, c->id + zeros, ID_SIZE - zeros) ||
	    (place == LEAF && !grt_expect(&subject, BYTES(SIGNER_NAME))) ||
	    !grt_expect(&subject, BYTES(SERIAL_NUMBER)) || !grt_equals(subject, id, sizeof(id)))
		return false;
	grt_expect(&in, BYTES(AUTHORITY_KEY_ID));
	grt_expect(&in, issuer->id, ID_SIZE);
	grt_expect(&in, BYTES(SUBJECT_KEY_ID));
	grt_expect(&in, c->id, ID_SIZE);
	if (place == RECORDER)
		return grt_equals(in, BYTES(CA_USAGE RECORDER_PURPOSES));
	if (place == LEAF ? !grt_expect(&in, BYTES(LEAF_USAGE SIGNER_PURPOSES)) : !grt_expect(&in, BYTES(CA_USAGE)))
		return false;
	if (size_of(in)) {
		enter_last(&in, SEQUENCE);
		if (place == LEAF ? !grt_expect(&in, BYTES(ENDORSEMENT_OID)) : !grt_expect(&in, BYTES(DICE_OID)))
			return false;
		enter_last(&in, OCTETS);
	}
	c->value = in;
	return !in.bad;
}

/* Reads a layer's DICE extension. Returns its mode, or -1 if it is unreadable. */
static int read_layer(struct reader in, u8 code[64], struct reader *configuration)
{
	struct reader code_hash, configuration_hash;
	u8 digest[64];

	enter_last(&in, SEQUENCE);
	grt_expect(&in, BYTES("\xa0\x42\x04\x40"));
	code_hash = grt_take(&in, 64);
	grt_expect(&in, BYTES("\xa2\x42\x04\x40"));
	configuration_hash = grt_take(&in, 64);
	*configuration = take_element(&in, FIELD + 3);
	enter_last(configuration, OCTETS);
	grt_expect(&in, BYTES("\xa4\x42\x04\x40"));
	grt_take(&in, 64);
	grt_expect(&in, BYTES("\xa6\x03\x0a\x01"));
	if (size_of(in) != 1 || configuration->bad || !grt_sha512(digest, configuration->at, size_of(*configuration)) ||
	    !same_bytes(digest, configuration_hash.at, 64))
		return -1;
	copy_bytes(code, code_hash.at, 64);
	return *in.at;
}

static bool read_version(struct reader configuration, u64 version[4])
{
	u32 count = 0;

	grt_expect(&configuration, BYTES("{\"version\":\""));
	do
		version[count++] = (u64)take_decimal(&configuration, 1, 9, 0, INT32_MAX);
	while (count < 4 && grt_accept(&configuration, BYTES(".")));
	return grt_equals(configuration, BYTES("\"}"));
}

static bool lists(struct reader list, const u8 *item, size_t size)
{
	while (size_of(list))
		if (grt_equals(grt_take(&list, size), item, size))
			return true;
	return false;
}

/* A list that is dated ahead would otherwise pass for recent for as long as its signer's clock is fast. */
static bool has_recent_list(const struct device *device, const struct root *root)
{
	s64 age;

	return root->list_issued >= 0 && !__builtin_sub_overflow(device->time, root->list_issued, &age) &&
	       age >= -DAY && age <= device->max_list_age;
}

static bool apply_policy(struct grt_replayer *r, const struct certificate *chain, const struct root *root,
			 u8 measurement[32])
{
	const struct device *device = &r->device;
	const u64 *least = device->minimum_version;
	struct {
		char party[sizeof("recorder")];
		u8 boot[64], main[64];
	} code = { .party = "recorder" };
	struct reader configuration;
	int boot_mode = read_layer(chain[BOOT_LAYER].value, code.boot, &configuration);
	int main_mode = read_layer(chain[MAIN_LAYER].value, code.main, &configuration);
	char hex[GRT_HASH_DIGITS + 1] = "";
	u64 version[4] = { 0 };
	u32 part = 0;

	if (boot_mode < 0 || main_mode < 0 || !read_version(configuration, version) ||
	    !grt_sha256(measurement, (const u8 *)&code, sizeof(code)))
		return untrusted(r, "a layer's measurement is missing or unreadable");
	for (u32 place = LEAF; place <= ROOT; place++) {
		grt_hex(hex, chain[place].id, ID_SIZE);
		if (lists(device->denied_ids, chain[place].id, ID_SIZE) ||
		    lists(root->revoked_ids, chain[place].id, ID_SIZE))
			return untrusted(r, "its key %s is revoked; " SEE_POLICY, hex);
	}
	if (device->max_list_age >= 0 && !has_recent_list(device, root))
		return untrusted(r, "the policy requires recent revocations by its authority, %s, and none are "
				 "installed, or they are too old or dated ahead; check both clocks, have it run "
				 "`grt trust revocations`, and `grt trust add` that here", hex);
	grt_hex(hex, measurement, 32);
	if (lists(device->denied_measurements, measurement, 32) || lists(root->revoked_measurements, measurement, 32))
		return untrusted(r, "its code, %s, is revoked; upgrade grt there", hex);
	if (boot_mode != NORMAL_MODE || main_mode != NORMAL_MODE)
		return untrusted(r, "it did not boot in normal mode; start it without GRT_TEE_DEBUG");
	if (!lists(device->measurements, measurement, 32)) {
		if (!device->accepts_endorsed)
			return untrusted(r, "its code, %s, is not an accepted measurement; " SEE_POLICY, hex);
		if (!grt_is_endorsed(r, chain[LEAF].value, hex, root->key.at))
			return untrusted(r, "its code, %s, has no update certificate; run `grt trust endorse` on "
					 "its authority's machine, and give the result to `grt trust add` where "
					 "that code runs", hex);
	}
	while (part < 3 && version[part] == least[part])
		part++;
	return version[part] >= least[part] ||
	       untrusted(r, "its version %llu.%llu.%llu.%llu is below the minimum, %llu.%llu.%llu.%llu; "
			 "upgrade grt there", version[0], version[1], version[2], version[3], least[0], least[1],
			 least[2], least[3]);
}

/* Fails without noting a cause unless the chain is readable, and its leaf has signed the part before the signature. */
bool grt_appraise(struct grt_replayer *r, struct reader encoded, struct reader signed_part, u8 measurement[32])
{
	struct certificate *chain = grt_allocate(r, (ROOT + 1) * sizeof(*chain));
	const struct root *root;

	if (!chain || !take_certificate(&encoded, &chain[LEAF]) ||
	    !grt_ed25519_verify(signed_part.end, signed_part.at, size_of(signed_part), chain[LEAF].key.at))
		return false;
	for (u32 place = MAIN_LAYER; place < ROOT; place++)
		if (!take_certificate(&encoded, &chain[place]) || (place == RECORDER && size_of(encoded)))
			return untrusted(r, "its chain is not the four certificates that a measured boot gives");
	root = find_root(&r->device, chain);
	if (!root)
		return untrusted(r, "its certificate comes from an unknown authority; if you trust it, run `grt "
				 "trust export` there, and give the result to `grt trust add` here; if you already "
				 "have, check in `grt trust list` for which role it is trusted");
	for (u32 place = LEAF; place < ROOT; place++) {
		if (place < RECORDER && !is_issued_by(&chain[place], &chain[place + 1]))
			return untrusted(r, "a certificate in its chain is not signed by the next");
		if (!has_role(&chain[place], place, &chain[place + 1]))
			return untrusted(r, "a certificate in its chain has another purpose or form");
	}
	return apply_policy(r, chain, root, measurement);
}
