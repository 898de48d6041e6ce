/*
 * Computes with symbolic integers: those of a rewritten driver that depend on register reads whose values
 * are not known yet. To force one is to ask the shim for its value.
 *
 * A tag indexes a table of expression nodes that only grows. Equal expressions share a node, and a node
 * remembers the value that it was forced to, so nothing is asked twice.
 */

#define ALL_BITS (~(grt_word)0)

struct node {
	grt_word left, right; /* the operands' tags; a leaf's number and type */
	grt_word bits; /* the bits that can be set; once the node is known, its value */
	unsigned short size; /* the number of nodes, counted as a tree */
	unsigned char kind;
	_Bool known;
	_Bool varies; /* it differs between iterations of the loop that is being described */
};

static struct node *nodes;
static grt_tag node_count = 1, node_capacity;
static grt_tag *buckets; /* twice as many as there is room for nodes */

void *grt_resize(void *block, grt_size size)
{
	block = realloc(block, size);
	if (!block)
		abort();
	return block;
}

static grt_tag *bucket_of(const struct node *node)
{
	const grt_word golden = 0x9e3779b97f4a7c15;
	grt_word at = ((node->left * golden + node->right) * golden + node->kind) * golden >> 32;

	for (;; at++) {
		grt_tag *bucket = &buckets[at & (2 * node_capacity - 1)];
		const struct node *other = &nodes[*bucket];

		if (!*bucket)
			return bucket;
		if (other->kind == node->kind && other->left == node->left && other->right == node->right)
			return bucket;
	}
}

static void grow(void)
{
	node_capacity = node_capacity ? 2 * node_capacity : 1024;
	nodes = grt_resize(nodes, node_capacity * sizeof(*nodes));
	buckets = grt_resize(buckets, 2 * sizeof(*buckets) * node_capacity);
	__builtin_memset(buckets, 0, 2 * sizeof(*buckets) * node_capacity);
	for (grt_tag tag = 1; tag < node_count; tag++)
		*bucket_of(&nodes[tag]) = tag;
}

__attribute__((destructor)) static void release_nodes(void)
{
	free(nodes);
	free(buckets);
}

/* Returns the value that stands for this node, and adds the node unless an equal one exists. */
static grt_value intern(struct node node)
{
	grt_tag *bucket;

	if (node_count >= node_capacity)
		grow();
	bucket = bucket_of(&node);
	if (!*bucket) {
		nodes[node_count] = node;
		*bucket = node_count++;
	}
	return (grt_value){ .tag = *bucket };
}

static grt_word mask_of(unsigned int width)
{
	return ALL_BITS >> (64 - width);
}

static grt_value leaf(enum leaf kind, grt_word number, grt_type type)
{
	return intern((struct node){
		.kind = kind, .left = number, .right = type, .size = 1,
		.bits = type < 0 ? ALL_BITS : mask_of(type), .varies = kind == LEAF_LOOP_SLOT,
	});
}

grt_value grt_slot(grt_word number, grt_type type)
{
	return leaf(LEAF_SLOT, number, type);
}

grt_value grt_loop_slot(unsigned int index, grt_type type)
{
	return leaf(LEAF_LOOP_SLOT, index, type);
}

grt_value grt_concrete(grt_word word)
{
	return (grt_value){ .word = word };
}

/* Returns the value as a number if it has been forced since it was made, and otherwise unchanged. */
grt_value grt_current(grt_value value)
{
	return value.tag && nodes[value.tag].known ? grt_concrete(nodes[value.tag].bits) : value;
}

_Bool grt_varies(grt_tag tag)
{
	return tag && nodes[tag].varies;
}

static grt_word bits_of(grt_value value)
{
	return value.tag ? nodes[value.tag].bits : value.word;
}

static unsigned int size_of(grt_value value)
{
	return value.tag ? nodes[value.tag].size : 1;
}

static grt_tag tag_of(grt_value value)
{
	return value.tag ? value.tag : leaf(LEAF_CONSTANT, value.word, 64).tag;
}

static grt_word compute(enum grt_operator op, grt_word a, grt_word b)
{
	switch (op) {
	case GRT_ADD: return a + b;
	case GRT_SUB: return a - b;
	case GRT_MUL: return a * b;
	case GRT_AND: return a & b;
	case GRT_OR: return a | b;
	case GRT_XOR: return a ^ b;
	case GRT_SHL: return a << (b & 63);
	case GRT_SHR: return a >> (b & 63);
	case GRT_SAR: return (long long)a >> (b & 63);
	case GRT_EQ: return a == b;
	case GRT_NE: return a != b;
	case GRT_LTU: return a < b;
	case GRT_LTS: return (long long)a < (long long)b;
	case GRT_SEXT: return (long long)(a << (64 - b)) >> (64 - b);
	}
	abort();
}

static _Bool compares(unsigned int kind)
{
	return kind >= GRT_EQ && kind <= GRT_LTS;
}

static grt_word possible_bits(enum grt_operator op, grt_value left, grt_value right)
{
	if (compares(op))
		return 1;
	if (op == GRT_AND)
		return bits_of(left) & bits_of(right);
	if (op == GRT_OR || op == GRT_XOR)
		return bits_of(left) | bits_of(right);
	if ((op == GRT_SHL || op == GRT_SHR || op == GRT_SAR) && !right.tag)
		return compute(op, bits_of(left), right.word);
	return ALL_BITS;
}

/* Returns whether `left op right` is just `left`. C converts at every step, mostly to no effect. */
static _Bool leaves_unchanged(enum grt_operator op, grt_value left, grt_word right)
{
	const struct node *node = &nodes[left.tag];

	switch (op) {
	case GRT_ADD: case GRT_SUB: case GRT_OR: case GRT_XOR: case GRT_SHL: case GRT_SHR: case GRT_SAR:
		return right == 0;
	case GRT_AND:
		return !(node->bits & ~right);
	case GRT_NE:
		return right == 0 && compares(node->kind);
	case GRT_SEXT:
		return !(node->bits >> (right - 1)) ||
		       (node->kind == GRT_SEXT && nodes[node->right].left <= right);
	default:
		return 0;
	}
}

static grt_value combine(grt_site site, enum grt_operator op, grt_value left, grt_value right)
{
	struct node node = { .kind = op };

	left = grt_current(left);
	right = grt_current(right);
	if (!left.tag && !right.tag)
		return grt_concrete(compute(op, left.word, right.word));
	if (!right.tag) {
		const struct node *inner = &nodes[left.tag];

		if (leaves_unchanged(op, left, right.word))
			return left;
		if (op == GRT_AND && inner->kind == GRT_SEXT &&
		    !(right.word & ~mask_of(nodes[inner->right].left)))
			return combine(site, op, (grt_value){ .tag = inner->left }, right);
	}
	node.bits = possible_bits(op, left, right);
	if (!node.bits)
		return grt_concrete(0);

	/* Two nodes are kept spare, so that the truth of any value can be asked for. */
	node.size = 1 + size_of(left) + size_of(right);
	if (node.size > GRT_MAX_NODES - (op == GRT_NE && !right.tag ? 0 : 2)) {
		grt_force(site, size_of(left) >= size_of(right) ? left : right);
		return combine(site, op, left, right);
	}
	node.varies = grt_varies(left.tag) || grt_varies(right.tag);
	node.left = tag_of(left);
	node.right = tag_of(right);
	return grt_current(intern(node));
}

grt_value grt_cast(grt_site site, grt_type type, grt_value value)
{
	if (type == 1)
		return combine(site, GRT_NE, value, grt_concrete(0));
	if (type < 0)
		return type == -64 ? value : combine(site, GRT_SEXT, value, grt_concrete(-type));
	return combine(site, GRT_AND, value, grt_concrete(mask_of(type)));
}

grt_value grt_apply(grt_site site, grt_type type, enum grt_operator op, grt_value left, grt_value right)
{
	grt_value result = combine(site, op, left, right);
	_Bool can_overflow = op == GRT_ADD || op == GRT_SUB || op == GRT_MUL || op == GRT_SHL;

	return can_overflow ? grt_cast(site, type, result) : result;
}

grt_value grt_divide(grt_site site, grt_type type, _Bool remainder, grt_value left, grt_value right)
{
	grt_word a = grt_force(site, left), b = grt_force(site, right), result;

	/* A path that is only being explored may be one that the driver would never take. */
	if (grt_exploring && (b == 0 || b == ALL_BITS))
		grt_abandon_poll();
	if (type < 0)
		result = remainder ? (long long)a % (long long)b : (long long)a / (long long)b;
	else
		result = remainder ? a % b : a / b;
	return grt_cast(site, type, grt_concrete(result));
}

grt_word grt_force(grt_site site, grt_value value)
{
	grt_word word;

	value = grt_current(value);
	if (!value.tag)
		return value.word;
	if (grt_varies(value.tag))
		grt_abandon_poll();
	word = grt_ask_value(site, value);
	nodes[value.tag].bits = word;
	nodes[value.tag].known = 1;
	/* The paths explored so far took this value for unknown. */
	if (grt_exploring)
		grt_restart_poll();
	return word;
}

_Bool grt_truth(grt_site site, grt_value value)
{
	grt_value condition = grt_cast(site, 1, value);

	return grt_exploring && condition.tag ? grt_poll_branch(condition) : grt_force(site, condition);
}

static grt_word *encode_node(grt_word *out, grt_tag tag)
{
	const struct node *node = &nodes[tag];

	if (node->known || node->kind >= LEAF_CONSTANT) {
		*out++ = node->known ? LEAF_CONSTANT : node->kind;
		*out++ = node->known ? node->bits : node->left;
		return out;
	}
	out = encode_node(encode_node(out, node->left), node->right);
	*out++ = node->kind;
	return out;
}

/* Writes a value's expression as internal.h describes, and returns the end of what it wrote. */
grt_word *grt_encode(grt_word *out, grt_value value)
{
	grt_word *end = encode_node(out + 1, tag_of(value));

	*out = end - (out + 1);
	return end;
}
