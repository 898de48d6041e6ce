/* The IntegerProduct main op: a stack of exact products of bytes a [height, depth] and b [depth, columns], each
 * less its zero points. integers.py mirrors the structure.
 *
 * b is read in panels of PANEL columns, in which a 32-bit lane holds a quad: four neighbouring bytes of one
 * column. A b that was not packed ahead is packed a strip at a time. A line is one quad of each of SPAN columns.
 *
 * Bytes are multiplied as they are, and the zero points are allowed for afterwards, from the sums of a's rows
 * and of b's columns. The latter are the product of b with one more row, of ones. All sums are unsigned, so
 * that they wrap around.
 *
 * VNNI and NEON's dot product multiply any quads exactly. Elsewhere a quad is widened to two pairs of int16,
 * once for all the rows unless they are few. Older x86 has a product of bytes that is a third faster than that,
 * but saturates. It is used for just those lines whose bytes are too small to saturate with any a. */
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

#if defined(QUADS_VNNI)
enum { WIDENS = false, A_SIGNED = false };
#elif defined(QUADS_NEON) && defined(__ARM_FEATURE_DOTPROD)
enum { WIDENS = false, A_SIGNED = true };
#else
enum { WIDENS = true, A_SIGNED = false };
#endif

/* One step keeps the sums of ROWS rows by SPAN columns in registers. */
#if LANES == 16
enum { ROWS = 8, SPAN = 2 * PANEL };
#elif LANES == 8 || defined(__aarch64__)
enum { ROWS = 5, SPAN = PANEL };
#else
enum { ROWS = 2, SPAN = PANEL };
#endif
enum { QUAD = 4, VECTORS = SPAN / LANES, PANEL_LINE = PANEL * QUAD, FORMS = WIDENS ? 3 : 1 };
enum { CHUNK = 2048 / SPAN, FEW_ROWS = ROWS < 3 ? ROWS : 3, MAX_ROWS = 192, CACHED_WORDS = 192 << 10, AHEAD = 2048 };

enum form { QUADS, EVEN_PAIRS, ODD_PAIRS }; /* of a word: four bytes, or two of them as int16 */

typedef int16_t pairs __attribute__((vector_size(4 * LANES)));
typedef uint16_t unsigned_pairs __attribute__((vector_size(4 * LANES)));
typedef uint32_t word __attribute__((may_alias));

INLINE uvec load_words(const word *from) { return load_quads((const uint8_t *)from); }

/* b is taken as signed, and a as A_SIGNED says. Flipping the top bit of bytes and their zero point does that. */
INLINE uint32_t flip_to(bool is_signed, const struct bytes *from) { return is_signed == !from->is_signed ? 0x80 : 0; }

INLINE uint32_t zero_point(const struct bytes *zero, int64_t at, bool is_signed)
{
	uint8_t byte = zero->data[at] ^ flip_to(is_signed, zero);
	return is_signed ? (uint32_t)(int8_t)byte : byte;
}

/* Adds to each lane of `sums` the products of that lane of `b` with the word `a`. */
INLINE uvec add_products(uvec sums, uvec b, uint32_t a, const bool of_pairs)
{
	uvec all = a + (uvec){0};
	(void)of_pairs, (void)all;
#if defined(QUADS_VNNI)
	return (uvec)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)all, (__m512i)b);
#elif defined(QUADS_X86)
	if (!of_pairs)
		b = (uvec)QUADS_X86(maddubs_epi16)((x86_vec)all, (x86_vec)b), all = 0x10001 + (uvec){0};
	sums += (uvec)QUADS_X86(madd_epi16)((x86_vec)b, (x86_vec)all);
	__asm__("" : "+v"(sums)); /* or else GCC reorders the sums, and runs out of registers */
	return sums;
#elif defined(QUADS_NEON) && defined(__ARM_FEATURE_DOTPROD)
	/* Given an intrinsic, GCC first copies the word to all lanes, which costs as much as a product. */
	__asm__("sdot %0.4s, %1.16b, %2.4b[0]" : "+w"(sums) : "w"(b), "w"(a));
	return sums;
#elif defined(QUADS_NEON)
	__asm__("smlal %0.4s, %1.4h, %2.h[0]" : "+w"(sums) : "w"(b), "x"(a));
	__asm__("smlal2 %0.4s, %1.8h, %2.h[1]" : "+w"(sums) : "w"(b), "x"(a));
	return sums;
#elif LANES == 4 && defined(__SSE2__)
	return sums + (uvec)__builtin_ia32_pmaddwd128((pairs)b, (pairs)all);
#else
	return sums + (uvec)(((ivec)(b << 16) >> 16) * (int16_t)a + ((ivec)b >> 16) * ((ivec)all >> 16));
#endif
}

/* Returns whether a line can be multiplied as quads. x86 adds two neighbouring products in an int16, which
 * holds 255 times 128. If the two bytes differ in sign, neither their sum nor that of the products can be more. */
INLINE bool is_small(const uvec *line)
{
#ifdef QUADS_X86
	pairs too_large = {0};
	UNROLLED for (int j = 0; j < VECTORS; j++) {
		x86_vec sums = QUADS_X86(maddubs_epi16)(QUADS_X86(set1_epi8)(1), (x86_vec)line[j]);
		too_large |= (pairs)QUADS_X86(abs_epi16)(sums) > 128;
	}
#if LANES == 16
	return !_mm512_movepi8_mask((x86_vec)too_large);
#else
	return !_mm256_movemask_epi8((x86_vec)too_large);
#endif
#else
	return (void)line, false;
#endif
}

/* Returns signed quads in the given form, as `add_products` takes them. */
INLINE uvec form_of_b(uvec quads, const enum form form)
{
	if (form == QUADS)
		return quads;
	pairs wide = (pairs)(form == EVEN_PAIRS ? quads << 8 : quads) >> 8;
#ifdef QUADS_NEON /* the first of each pair, and then the second of each */
	wide = __builtin_shuffle(wide, (pairs){0, 2, 4, 6, 1, 3, 5, 7});
#endif
	return (uvec)wide;
}

/* Lines of b in one form, each with the place of its word in a prepared row. */
struct lines {
	uvec vectors[2 * CHUNK][VECTORS];
	uint32_t places[2 * CHUNK];
	int64_t count;
};

/* The product of some prepared rows with `words` lines. A row has all its words in each form, `form_step` apart.
 * b is read from `sorted` if that is set, and otherwise from its panels. */
struct step {
	const word *a;
	const uint8_t *panels[SPAN / PANEL];
	const struct lines *sorted; /* those of quads, and those of pairs */
	word *c;
	int64_t a_step, form_step, words;
	uint32_t flip;
	bool accumulates;
};

INLINE uvec quads_at(const struct step *step, int64_t k, const int vector)
{
	return load_quads(step->panels[vector * LANES / PANEL] + k * PANEL_LINE + vector * LANES % PANEL * QUAD) ^
	       step->flip;
}

INLINE void fetch_line(const struct step *step, int64_t k)
{
	UNROLLED for (int panel = 0; panel < SPAN / PANEL; panel++)
		__builtin_prefetch((const void *)((uintptr_t)step->panels[panel] + k * PANEL_LINE), 0, 2);
}

INLINE void multiply_step(const struct step *step, const int rows, const bool is_sorted)
{
	uvec sums[ROWS][VECTORS];
	const word *a[ROWS];
	UNROLLED for (int i = 0; i < rows; i++) {
		a[i] = step->a + i * step->a_step;
		UNROLLED for (int j = 0; j < VECTORS; j++)
			sums[i][j] = step->accumulates ? load_words(step->c + i * STRIP + j * LANES) : (uvec){0};
	}
#define ACCUMULATE(place, line_at_j, of_pairs)                                                         \
	do {                                                                                           \
		uvec line[VECTORS];                                                                    \
		UNROLLED for (int j = 0; j < VECTORS; j++)                                             \
			line[j] = line_at_j;                                                           \
		UNROLLED for (int i = 0; i < rows; i++)                                                \
			UNROLLED for (int j = 0; j < VECTORS; j++)                                     \
				sums[i][j] = add_products(sums[i][j], line[j], a[i][place], of_pairs); \
	} while (0)
	if (is_sorted) {
		UNROLLED for (int of_pairs = 0; of_pairs < 2; of_pairs++) {
			const struct lines *lines = &step->sorted[of_pairs];
			for (int64_t n = 0, count = lines->count; n < count; n++)
				ACCUMULATE(lines->places[n], lines->vectors[n][j], of_pairs);
		}
	} else {
		for (int64_t k = 0; k < step->words; k++) {
			fetch_line(step, k + AHEAD / PANEL_LINE);
			UNROLLED for (int form = WIDENS ? EVEN_PAIRS : QUADS; form < FORMS; form++)
				ACCUMULATE(form * step->form_step + k, form_of_b(quads_at(step, k, j), form), WIDENS);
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
		if (rows == count && WIDENS && step->sorted)
			multiply_step(step, count, true);
		else if (rows == count && (!WIDENS || count <= FEW_ROWS))
			multiply_step(step, count, false);
	}
}

/* Sorts a step's lines into those that stay quads and those that become pairs. No branch depends on a byte. */
static void sort_lines(const struct step *given, struct lines *restrict quads, struct lines *restrict wide)
{
	const struct step step = *given;
	uint32_t large[CHUNK];
	int64_t small_count = 0, large_count = 0;
	for (int64_t k = 0; k < step.words; k++) {
		uvec line[VECTORS];
		UNROLLED for (int j = 0; j < VECTORS; j++)
			quads->vectors[small_count][j] = line[j] = quads_at(&step, k, j);
		quads->places[small_count] = large[large_count] = k;
		bool small = is_small(line);
		small_count += small, large_count += !small;
	}
	for (int64_t n = 0; n < large_count; n++)
		UNROLLED for (int half = 0; half < 2; half++) {
			wide->places[2 * n + half] = (EVEN_PAIRS + half) * step.form_step + large[n];
			UNROLLED for (int j = 0; j < VECTORS; j++)
				wide->vectors[2 * n + half][j] = form_of_b(quads_at(&step, large[n], j), EVEN_PAIRS + half);
		}
	quads->count = small_count, wide->count = 2 * large_count;
}

struct plan {
	const struct integer_product *product;
	const struct epilogue *epilogue;
	struct tiling tiling;
	int64_t words, form_step, a_step; /* the quads in the depth, and the layout of a prepared row */
	int64_t rows_at, sums_at, row_terms_at, panels_at; /* in a worker's scratch, after the sorted lines */
};

/* Stores a row of bytes in each form, with zeros after its end, and returns their sum. */
static uint32_t prepare_row(const struct plan *plan, const uint8_t *from, int64_t step, uint32_t flip, word *to)
{
	const int64_t depth = plan->product->depth, form_step = plan->form_step;
	uvec totals = {0};
	for (int64_t k = 0; k < depth; k += LANES * QUAD, to += LANES) {
		uint8_t rest[LANES * QUAD];
		const uint8_t *bytes = from + k * step;
		if (step != 1 || k + LANES * QUAD > depth) {
			memset(rest, flip, sizeof rest);
			for (int64_t i = 0; i < min_of(LANES * QUAD, depth - k); i++)
				rest[i] = bytes[i * step];
			bytes = rest;
		}
		uvec quads = load_quads(bytes) ^ flip * 0x01010101;
		uvec forms[] = {quads, quads & 0x00ff00ff, (uvec)((unsigned_pairs)quads >> 8)};
		UNROLLED for (int form = 0; form < FORMS; form++)
			*(unaligned_uvec *)(to + form * form_step) = forms[form];
		uvec halves = forms[EVEN_PAIRS] + forms[ODD_PAIRS];
		totals = A_SIGNED ? add_products(totals, quads, 0x01010101, false) : totals + (halves & 0xffff) + (halves >> 16);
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
			to[k / QUAD * PANEL_LINE + j * QUAD + k % QUAD] = from[k * down + j * across];
}

/* Stores the products of all the prepared rows with the SPAN columns that `step` has the panels of. */
static void multiply_span(const struct plan *plan, struct step *step, word *scratch, int64_t rows, word *c)
{
	const bool sorts = WIDENS && rows > FEW_ROWS;
	const int64_t chunk = rows > FEW_ROWS ? ceil_div(plan->words, ceil_div(plan->words, CHUNK)) : plan->words;
	const int64_t groups = ceil_div(rows, ROWS), least = rows / groups, longer = rows % groups;
	const int64_t share = sorts ? ceil_div(chunk, groups) : 0; /* of the next chunk, which each group fetches */
	struct lines *sorted = (struct lines *)scratch;
	step->sorted = sorts ? sorted : NULL;
	for (int64_t k = 0; k < plan->words; k += chunk) {
		step->words = min_of(chunk, plan->words - k), step->accumulates = k;
		step->a = scratch + plan->rows_at + k, step->c = c;
		if (sorts)
			sort_lines(step, &sorted[0], &sorted[1]);
		for (int64_t group = 0; group < groups; group++) {
			for (int64_t line = 0; line < share; line++)
				fetch_line(step, step->words + group * share + line);
			int64_t count = least + (group < longer);
			multiply_rows(step, count);
			step->a += count * plan->a_step, step->c += count * STRIP;
		}
		for (int panel = 0; panel < SPAN / PANEL; panel++)
			step->panels[panel] += step->words * PANEL_LINE;
	}
}

/* Turns sums of a b into sums of (a - its zero) (b - its zero). The row after the last has b's column sums,
 * and `terms` has for each row its zero point, and the sum of its bytes less that. */
static void allow_for_zeros(word *c, int64_t rows, const word *terms, const word *b_zeros)
{
	UNROLLED for (int j = 0; j < SPAN; j += LANES) {
		const uvec column_sums = load_words(c + rows * STRIP + j), zeros = load_words(b_zeros + j);
		for (int64_t row = 0; row < rows; row++)
			*(unaligned_uvec *)(c + row * STRIP + j) -= terms[2 * row] * column_sums + terms[2 * row + 1] * zeros;
	}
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
		const uint8_t *from = p->a.data + a_at + row * p->a.row_step;
		*terms++ = zero;
		*terms++ = prepare_row(plan, from, p->a.column_step, flip_to(A_SIGNED, &p->a), to) - zero * p->depth;
	}
	prepare_row(plan, (const uint8_t[]){1}, 0, 0, to);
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

	struct step step = {.a_step = plan->a_step, .form_step = plan->form_step};
	step.flip = flip_to(true, &p->b) * 0x01010101;
	for (int64_t strip = first; strip < end; strip += STRIP) {
		const int64_t columns = min_of(STRIP, end - strip);
		for (int64_t column = strip; column < strip + columns; column += SPAN) {
			for (int64_t panel = 0, at = column; panel < SPAN / PANEL; panel++, at += PANEL) {
				uint8_t *packed = (uint8_t *)(scratch + plan->panels_at) + panel * plan->words * PANEL_LINE;
				if (at < end && !p->packed)
					pack_bytes(p, p->b.data + b_at + at * p->b.column_step, min_of(PANEL, end - at), packed);
				step.panels[panel] = at >= end  ? step.panels[0]
						     : p->packed ? p->b.data + at * plan->words * QUAD
								 : packed;
			}
			word zeros[SPAN];
			for (int64_t j = 0; j < SPAN; j++)
				zeros[j] = zero_point(&p->b_zero, zero_at + min_of(column + j, end - 1) * p->b_zero.column_step, true);
			multiply_span(plan, &step, scratch, rows + 1, sums + column - strip);
			allow_for_zeros(sums + column - strip, rows, scratch + plan->row_terms_at, zeros);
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
	plan.form_step = round_up(plan.words, LANES);
	plan.a_step = FORMS * plan.form_step | PANEL; /* so that rows do not share a set of the cache */
	const int64_t max_rows = max_of(ROWS, min_of(CACHED_WORDS / plan.a_step, MAX_ROWS));
	struct tiling *t = &plan.tiling;
	*t = tile_product(engine, matrices, p->height, p->depth, job->epilogue.columns, max_rows);
	plan.rows_at = WIDENS * sizeof(struct lines[2]) / sizeof(word);
	plan.sums_at = round_up(plan.rows_at + (t->rows + 1) * plan.a_step, PANEL);
	plan.row_terms_at = plan.sums_at + (t->rows + 1) * STRIP;
	plan.panels_at = round_up(plan.row_terms_at + 2 * t->rows, PANEL);
	return run_tasks(engine, t->workers, integer_task, &plan, matrices * t->row_blocks * t->column_blocks,
			 plan.panels_at + (p->packed ? 0 : plan.words * SPAN));
}
