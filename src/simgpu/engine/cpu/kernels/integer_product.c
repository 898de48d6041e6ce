/* The IntegerProduct main op: a stack of exact products of bytes a [height, depth] and b [depth, columns], each
 * less its zero points. integers.py mirrors the structure.
 *
 * b is read in panels of PANEL columns, in which a 32-bit lane holds a quad: four neighbouring bytes of one
 * column. A b that was not packed ahead is packed a strip at a time. There are two ways to multiply:
 *
 *   - Where the processor sums four products of bytes exactly, quads are multiplied as they are. The zero
 *     points are allowed for afterwards, from the sums of a's rows and of b's columns. The latter are the
 *     product of b with one more row, of ones.
 *   - Elsewhere each quad is widened to two pairs of int16, less the zero point. x86's product of bytes would
 *     be no faster, and it saturates. A chunk of b is widened once for all the rows, unless they are few.
 *
 * All sums are unsigned, so that they wrap around. */
#include "kernels.h"
#include "quads.h"

struct bytes {
	const uint8_t *data;
	int64_t is_signed, row_step, column_step, steps[MAX_AXES]; /* `steps` are along the stack's axes */
};

struct integer_product {
	struct bytes a, b, a_zero, b_zero;
	int64_t packed, height, depth, axes, sizes[MAX_AXES];
};

#if defined(QUADS_VNNI) || (defined(QUADS_NEON) && defined(__ARM_FEATURE_DOTPROD))
enum { WIDENS = false };
#else
enum { WIDENS = true };
#endif

/* One step keeps the sums of ROWS rows by SPAN columns in registers. */
#if LANES == 16
enum { ROWS = 8, SPAN = 2 * PANEL };
#elif LANES == 8
enum { ROWS = 6, SPAN = PANEL };
#elif defined(__aarch64__)
enum { ROWS = 5, SPAN = PANEL };
#else
enum { ROWS = 2, SPAN = PANEL };
#endif
enum { QUAD = 4, VECTORS = SPAN / LANES, PARTS = WIDENS ? 2 : 1, LINE = PANEL * QUAD };
enum { CHUNK = 2048 / SPAN, FEW_ROWS = ROWS < 3 ? ROWS : 3, MAX_ROWS = 192, CACHED_WORDS = 64 << 10, AHEAD = 2048 };

typedef uint16_t pairs __attribute__((vector_size(4 * LANES)));
typedef uint32_t word __attribute__((may_alias));

INLINE uvec load_words(const word *from) { return load_quads((const uint8_t *)from); }

/* Flipping a byte's top bit changes between signed and unsigned, and moves its zero point by as much. */
INLINE uint32_t flip_to(bool is_signed, const struct bytes *from) { return is_signed == !from->is_signed ? 0x80 : 0; }

/* Returns a zero point, moved as its matrix's bytes are when they are flipped to `is_signed`. */
INLINE uint32_t zero_point(const struct bytes *zero, int64_t at, bool is_signed)
{
	uint8_t byte = zero->data[at] ^ flip_to(is_signed, zero);
	return is_signed ? (uint32_t)(int8_t)byte : byte;
}

#ifdef QUADS_NEON
enum { A_SIGNED = !WIDENS, B_SIGNED = !WIDENS };
#else
enum { A_SIGNED = !WIDENS, B_SIGNED = false };
#endif

/* Adds to each lane of `sums` the products of that lane of `b` with the word `a`. */
INLINE uvec add_products(uvec sums, uvec b, uint32_t a)
{
	uvec all = a + (uvec){0};
#if defined(QUADS_VNNI)
	return (uvec)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)b, (__m512i)all);
#elif defined(QUADS_X86)
	sums += (uvec)QUADS_X86(madd_epi16)((x86_vec)b, (x86_vec)all);
	__asm__("" : "+v"(sums)); /* or else GCC reorders the sums, and runs out of registers */
	return sums;
#elif defined(QUADS_NEON) && defined(__ARM_FEATURE_DOTPROD)
	return (uvec)vdotq_s32((int32x4_t)sums, (int8x16_t)b, (int8x16_t)all);
#elif defined(QUADS_NEON)
	int32x4_t first = vmlal_laneq_s16((int32x4_t)sums, vget_low_s16((int16x8_t)b), (int16x8_t)all, 0);
	return (uvec)vmlal_high_laneq_s16(first, (int16x8_t)b, (int16x8_t)all, 1);
#elif LANES == 4 && defined(__SSE2__)
	typedef short shorts __attribute__((vector_size(16)));
	return sums + (uvec)__builtin_ia32_pmaddwd128((shorts)b, (shorts)all);
#else
	return sums + (uvec)(((ivec)(b << 16) >> 16) * (int16_t)a + ((ivec)b >> 16) * ((ivec)all >> 16));
#endif
}

/* Returns bytes `part` and `part` + 2 of each unsigned quad, less the zero point, which both halves hold. */
INLINE uvec widened(uvec quads, uvec zeros, const int part)
{
	return (uvec)((part ? (pairs)quads >> 8 : (pairs)quads & 255) - (pairs)zeros);
}

/* Returns one part of a vector of b's quads, as `add_products` takes it. */
INLINE uvec part_of_b(const uint8_t *from, uint32_t flip, uvec zeros, const int part)
{
	uvec quads = load_quads(from) ^ flip;
	if (!WIDENS)
		return quads;
#ifdef QUADS_NEON /* the first of each pair, and then the second of each */
	return (uvec)__builtin_shuffle((pairs)widened(quads, zeros, part), (pairs){0, 2, 4, 6, 1, 3, 5, 7});
#else
	return widened(quads, zeros, part);
#endif
}

/* The product of some prepared rows with `words` quads of SPAN columns. A row's second parts lie `part_step`
 * words after its first. b is read from `wide` if it has been widened, and otherwise from its panels. */
struct step {
	const word *a;
	const uint8_t *panels[SPAN / PANEL];
	const uvec *wide;
	word *c;
	int64_t a_step, part_step, words;
	uint32_t flip;
	bool accumulates;
	uvec zeros[VECTORS];
};

INLINE const uint8_t *quads_at(const struct step *step, int64_t k, const int vector)
{
	return step->panels[vector * LANES / PANEL] + k * LINE + vector * LANES % PANEL * QUAD;
}

INLINE void fetch_ahead(const struct step *step, int64_t k)
{
	UNROLLED for (int panel = 0; panel < SPAN / PANEL; panel++)
		__builtin_prefetch((const void *)((uintptr_t)step->panels[panel] + k * LINE + AHEAD));
}

INLINE void multiply_step(const struct step *step, const int rows, const bool is_wide)
{
	uvec sums[ROWS][VECTORS];
	const int64_t words = step->words, a_step = step->a_step;
	UNROLLED for (int i = 0; i < rows; i++)
		UNROLLED for (int j = 0; j < VECTORS; j++)
			sums[i][j] = step->accumulates ? load_words(step->c + i * STRIP + j * LANES) : (uvec){0};
#define ACCUMULATE(a, line_at_j)                                                                       \
	do {                                                                                           \
		uvec line[VECTORS];                                                                    \
		UNROLLED for (int j = 0; j < VECTORS; j++)                                             \
			line[j] = line_at_j;                                                           \
		UNROLLED for (int i = 0; i < rows; i++)                                                \
			UNROLLED for (int j = 0; j < VECTORS; j++)                                     \
				sums[i][j] = add_products(sums[i][j], line[j], (a)[i * a_step]);       \
	} while (0)
	if (is_wide) {
		const uvec *b = step->wide;
		for (int part = 0; part < PARTS; part++)
			for (const word *a = step->a + part * step->part_step, *end = a + words; a < end; a++, b += VECTORS)
				ACCUMULATE(a, b[j]);
	} else {
		for (int64_t k = 0; k < words; k++) {
			fetch_ahead(step, k);
			UNROLLED for (int part = 0; part < PARTS; part++)
				ACCUMULATE(step->a + part * step->part_step + k,
					   part_of_b(quads_at(step, k, j), step->flip, step->zeros[j], part));
		}
	}
	word *c = step->c;
	UNROLLED for (int i = 0; i < rows; i++)
		UNROLLED for (int j = 0; j < VECTORS; j++)
			*(unaligned_uvec *)(c + i * STRIP + j * LANES) = sums[i][j];
}

/* Runs the copy of the step that is compiled for this many rows. */
static __attribute__((noinline)) void multiply_rows(const struct step *step, int64_t rows)
{
	UNROLLED for (int count = 1; count <= ROWS; count++) {
		if (rows == count && WIDENS && step->wide)
			multiply_step(step, count, true);
		else if (rows == count && (!WIDENS || count <= FEW_ROWS))
			multiply_step(step, count, false);
	}
}

static void widen_chunk(const struct step *step, uvec *restrict wide)
{
	for (int64_t k = 0; k < step->words; k++)
		UNROLLED for (int part = 0; part < PARTS; part++)
			UNROLLED for (int j = 0; j < VECTORS; j++)
				wide[(part * step->words + k) * VECTORS + j] =
					part_of_b(quads_at(step, k, j), step->flip, step->zeros[j], part);
}

struct plan {
	const struct integer_product *product;
	const struct epilogue *epilogue;
	struct tiling tiling;
	int64_t words, part_step, a_step; /* the quads in the depth, and the layout of a prepared row */
	int64_t rows_at, sums_at, row_terms_at, panels_at; /* in a worker's scratch, after the widened chunk */
};

/* Prepares one row of a, with zeros after its end. Unless it is widened, this returns the sum of its bytes. */
static uint32_t prepare_row(const struct plan *plan, const uint8_t *from, uint32_t zero, word *to)
{
	const struct integer_product *p = plan->product;
	const int64_t depth = p->depth, step = p->a.column_step, part_step = plan->part_step;
	const uint32_t flip = flip_to(A_SIGNED, &p->a);
	uvec totals = {0};
	for (int64_t k = 0; k < depth; k += LANES * QUAD, to += LANES) {
		uint8_t rest[LANES * QUAD];
		const uint8_t *bytes = from + k * step;
		if (step != 1 || k + LANES * QUAD > depth) {
			memset(rest, (WIDENS ? zero : 0) ^ flip, sizeof rest);
			for (int64_t i = 0; i < min_of(LANES * QUAD, depth - k); i++)
				rest[i] = bytes[i * step];
			bytes = rest;
		}
		uvec quads = load_quads(bytes) ^ flip * 0x01010101;
		UNROLLED for (int part = 0; part < PARTS; part++)
			*(unaligned_uvec *)(to + part * part_step) =
				WIDENS ? widened(quads, zero * 0x10001 + (uvec){0}, part) : quads;
		UNROLLED for (int shift = 0; shift < 32 && !WIDENS; shift += 8)
			totals += (uvec)((ivec)(quads << shift) >> 24);
	}
	uint32_t total = 0;
	for (int lane = 0; lane < LANES; lane++)
		total += totals[lane];
	return total;
}

/* Packs up to PANEL columns of b. What pads the panel does not matter. */
static void pack_bytes(const struct integer_product *p, const uint8_t *from, int64_t columns, uint8_t *restrict to)
{
	const int64_t down = p->b.row_step, across = p->b.column_step;
	int64_t k = 0;
	if (across == 1 && columns == PANEL)
		for (; k + QUAD <= p->depth; k += QUAD)
			for (int j = 0; j < PANEL; j++)
				UNROLLED for (int i = 0; i < QUAD; i++)
					to[k * PANEL + j * QUAD + i] = from[(k + i) * down + j];
	else if (down == 1)
		for (; k + QUAD <= p->depth; k += QUAD)
			for (int64_t j = 0; j < columns; j++)
				memcpy(to + k * PANEL + j * QUAD, from + j * across + k, QUAD);
	for (; k < p->depth; k++)
		for (int64_t j = 0; j < columns; j++)
			to[k / QUAD * LINE + j * QUAD + k % QUAD] = from[k * down + j * across];
}

/* Stores the products of all the prepared rows with the SPAN columns that `step` has the panels of. */
static void multiply_span(const struct plan *plan, struct step *step, word *scratch, int64_t rows, word *c)
{
	const bool widens_ahead = WIDENS && rows > FEW_ROWS;
	const int64_t groups = ceil_div(rows, ROWS);
	const int64_t chunk = rows > FEW_ROWS ? ceil_div(plan->words, ceil_div(plan->words, CHUNK)) : plan->words;
	step->wide = widens_ahead ? (const uvec *)scratch : NULL;
	for (int64_t k = 0; k < plan->words; k += chunk) {
		step->words = min_of(chunk, plan->words - k), step->accumulates = k;
		if (widens_ahead)
			widen_chunk(step, (uvec *)scratch);
		step->a = scratch + plan->rows_at + k, step->c = c;
		const int32_t least = (int32_t)rows / (int32_t)groups, longer = rows - least * groups;
		const int32_t share = ceil_div(chunk, groups);
		for (int64_t group = 0; group < groups; group++) {
			for (int64_t line = 0; line < share && widens_ahead; line++) /* of the next chunk */
				__builtin_prefetch((const void *)((uintptr_t)step->panels[0] +
								  (step->words + group * share + line) * LINE), 0, 2);
			int64_t count = least + (group < longer);
			multiply_rows(step, count);
			step->a += count * plan->a_step, step->c += count * STRIP;
		}
		for (int panel = 0; panel < SPAN / PANEL; panel++)
			step->panels[panel] += step->words * LINE;
	}
}

/* Turns sums of a b into sums of (a - its zero) (b - its zero). The row after the last has b's column sums,
 * and `terms` has for each row its zero point, and the sum of its bytes less that. */
static void allow_for_zeros(word *c, int64_t rows, const word *terms, const uvec *b_zeros)
{
	for (int64_t row = 0; row < rows; row++)
		UNROLLED for (int j = 0; j < VECTORS; j++)
			*(unaligned_uvec *)(c + row * STRIP + j * LANES) -=
				terms[2 * row] * load_words(c + rows * STRIP + j * LANES) +
				terms[2 * row + 1] * b_zeros[j];
}

/* Returns where a matrix of the stack starts. */
static int64_t matrix_offset(const struct integer_product *p, const struct bytes *bytes, int64_t matrix)
{
	int64_t offset = 0;
	for (int64_t axis = p->axes - 1; axis >= 0; matrix /= p->sizes[axis--])
		offset += matrix % p->sizes[axis] * bytes->steps[axis];
	return offset;
}

static void prepare_rows(const struct plan *plan, int64_t matrix, int64_t first, int64_t rows, word *scratch)
{
	const struct integer_product *p = plan->product;
	const int64_t a_at = matrix_offset(p, &p->a, matrix), zero_at = matrix_offset(p, &p->a_zero, matrix);
	word *to = scratch + plan->rows_at, *terms = scratch + plan->row_terms_at;
	for (int64_t row = first; row < first + rows; row++, to += plan->a_step) {
		uint32_t zero = zero_point(&p->a_zero, zero_at + row * p->a_zero.row_step, A_SIGNED);
		*terms++ = zero;
		*terms++ = prepare_row(plan, p->a.data + a_at + row * p->a.row_step, zero, to) - zero * p->depth;
	}
	if (!WIDENS)
		memset(memset(to, 0, plan->words * QUAD), 1, p->depth);
}

static void integer_task(const void *argument, int64_t task, struct worker *worker)
{
	const struct plan *plan = argument;
	const struct integer_product *p = plan->product;
	const struct tiling *t = &plan->tiling;
	const int64_t block = task / t->column_blocks, matrix = block / t->row_blocks;
	const int64_t row = block % t->row_blocks * t->rows, rows = min_of(t->rows, p->height - row);
	const int64_t first = task % t->column_blocks * t->columns, end = min_of(first + t->columns, plan->epilogue->columns);
	const int64_t b_at = matrix_offset(p, &p->b, matrix), zero_at = matrix_offset(p, &p->b_zero, matrix);
	word *scratch = (word *)worker->scratch, *sums = scratch + plan->sums_at;
	if (worker->prepared != block)
		prepare_rows(plan, matrix, row, rows, scratch);
	worker->prepared = block;

	struct step step = {.a_step = plan->a_step, .part_step = plan->part_step};
	step.flip = flip_to(B_SIGNED, &p->b) * 0x01010101;
	for (int64_t strip = first; strip < end; strip += STRIP) {
		const int64_t columns = min_of(STRIP, end - strip);
		for (int64_t column = strip; column < strip + columns; column += SPAN) {
			for (int64_t panel = 0, at = column; panel < SPAN / PANEL; panel++, at += PANEL) {
				uint8_t *packed = (uint8_t *)(scratch + plan->panels_at) + panel * plan->words * LINE;
				if (at < end && !p->packed)
					pack_bytes(p, p->b.data + b_at + at * p->b.column_step, min_of(PANEL, end - at), packed);
				step.panels[panel] = at >= end  ? step.panels[0]
						     : p->packed ? p->b.data + at * plan->words * QUAD
								 : packed;
			}
			for (int64_t j = 0; j < SPAN; j++) {
				int64_t at = zero_at + min_of(column + j, end - 1) * p->b_zero.column_step;
				((word *)step.zeros)[j] = zero_point(&p->b_zero, at, B_SIGNED) * (WIDENS ? 0x10001 : 1);
			}
			multiply_span(plan, &step, scratch, rows + !WIDENS, sums + column - strip);
			if (!WIDENS)
				allow_for_zeros(sums + column - strip, rows, scratch + plan->row_terms_at, step.zeros);
		}
		run_epilogue(plan->epilogue, worker,
			     (struct block){(float *)sums, STRIP, matrix * p->height + row, rows, strip, columns});
	}
}

bool run_integer_product(struct engine *engine, const struct job *job)
{
	const struct integer_product *p = job->main_op;
	const int64_t matrices = job->epilogue.rows / p->height;
	struct plan plan = {.product = p, .epilogue = &job->epilogue, .words = ceil_div(p->depth, QUAD)};
	plan.part_step = round_up(plan.words, LANES);
	plan.a_step = PARTS * plan.part_step | PANEL; /* so that rows do not share a set of the cache */
	const int64_t max_rows = max_of(ROWS, min_of(CACHED_WORDS / plan.a_step, MAX_ROWS));
	struct tiling *t = &plan.tiling;
	*t = tile_product(engine, matrices, p->height, p->depth, job->epilogue.columns, max_rows);
	plan.rows_at = CHUNK * PARTS * SPAN;
	plan.sums_at = round_up(plan.rows_at + (t->rows + 1) * plan.a_step, PANEL);
	plan.row_terms_at = plan.sums_at + (t->rows + 1) * STRIP;
	plan.panels_at = round_up(plan.row_terms_at + 2 * t->rows, PANEL);
	return run_tasks(engine, t->workers, integer_task, &plan, matrices * t->row_blocks * t->column_blocks,
			 plan.panels_at + (p->packed ? 0 : plan.words * SPAN));
}
