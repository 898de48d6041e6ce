/*
 * Declares the run time that a rewritten driver calls to compute with register values that are not known
 * yet. A tag names the expression that such a value stands for, and to force a value is to obtain its number.
 * A site numbers a place in the driver's source.
 *
 * This text is pasted at the top of every rewritten file, so it includes nothing and keeps to one prefix.
 */

/* The driver's build may make errors of these warnings, which rewriting causes. */
#pragma GCC diagnostic ignored "-Wpragmas"
#pragma GCC diagnostic ignored "-Wunknown-warning-option"
#pragma GCC diagnostic ignored "-Wclobbered"
#pragma GCC diagnostic ignored "-Wdeclaration-after-statement"
#pragma GCC diagnostic ignored "-Wformat-security"
#pragma GCC diagnostic ignored "-Wframe-larger-than="
#pragma GCC diagnostic ignored "-Wimplicit-fallthrough"
#pragma GCC diagnostic ignored "-Wmisleading-indentation"
#pragma GCC diagnostic ignored "-Wpointer-to-int-cast"
#pragma GCC diagnostic ignored "-Wunused-but-set-variable"
#pragma GCC diagnostic ignored "-Wunused-label"
#pragma GCC diagnostic ignored "-Wunused-value"
#pragma GCC diagnostic ignored "-Wunused-variable"

typedef unsigned long long grt_word;
typedef unsigned int grt_site;
typedef unsigned int grt_tag;

/* An integer, zero- or sign-extended. It is `word` if the tag is 0, and otherwise the tag's expression. */
typedef struct {
	grt_word word;
	grt_tag tag;
} grt_value;

/* An integer type is its width in bits, negated if it is signed. The width of _Bool is 1. */
typedef int grt_type;

/*
 * Gives the grt_type of an integer after promotion; gcc has a type for each width of bit-field. A signed
 * type's width shows in how often the sign bit repeats when alternating bits are converted to it.
 */
#define grt_type_of(sample) \
	((__typeof__(+sample))-1 < 0 ? __builtin_clrsbll((__typeof__(+sample))0x5555555555555555) - 64 : \
				       __builtin_popcountll((__typeof__(+sample))-1))

/* These are in the order of the operators in replayer/expressions.py. */
enum grt_operator {
	GRT_ADD, GRT_SUB, GRT_MUL, GRT_AND, GRT_OR, GRT_XOR, GRT_SHL, GRT_SHR, GRT_SAR,
	GRT_EQ, GRT_NE, GRT_LTU, GRT_LTS, GRT_SEXT,
};

struct grt_function {
	const void *address;
	unsigned int number;
};

struct grt_variable {
	grt_value *value;
	grt_type type;
};

enum { GRT_REPEAT = -1, GRT_NO_BACK_OFF = -1 };

/* Keeps symbols out of memory until the block ends, since its code is not rewritten and cannot see tags. */
#define grt_as_written(site) \
	_Bool grt_guarded __attribute__((__cleanup__(grt_end_guard))) = grt_begin_guard(site)

#pragma GCC visibility push(hidden)

/* values.c: arithmetic on symbolic integers. */
grt_value grt_concrete(grt_word word);
grt_value grt_cast(grt_site site, grt_type type, grt_value value);
grt_value grt_apply(grt_site site, grt_type type, enum grt_operator op, grt_value left, grt_value right);
grt_value grt_divide(grt_site site, grt_type type, _Bool remainder, grt_value left, grt_value right);
grt_word grt_force(grt_site site, grt_value value);
_Bool grt_truth(grt_site site, grt_value value);

/* memory.c: symbolic integers in memory. */
grt_value grt_load(grt_site site, grt_type type, const volatile void *address);
grt_value grt_store(grt_site site, grt_type type, const volatile void *address, grt_value value);
void *grt_settle(grt_site site, const volatile void *address, grt_word size);
void *grt_forget(grt_site site, const volatile void *address, grt_word size);
void grt_settle_all(grt_site site);
_Bool grt_begin_guard(grt_site site);
void grt_end_guard(const _Bool *guarded);
void *grt_allocated(void *address, grt_word size);
void grt_freeing(grt_site site, const volatile void *address);

/* calls.c: tags of arguments and results. */
unsigned int grt_function_at(const void *address);
grt_value grt_pass(grt_site site, unsigned int callee, unsigned int position, grt_value value);
void grt_call(grt_site site, unsigned int callee);
_Bool grt_enter(unsigned int function);
grt_value grt_parameter(_Bool tagged, unsigned int position, grt_word word);
grt_word grt_return(grt_site site, _Bool tagged, grt_value value);
grt_value grt_result(grt_word word);

/* requests.c: register accesses. */
const void *grt_register_at(grt_word offset);
grt_value grt_read(grt_site site, const volatile void *address);
void grt_write(grt_site site, const volatile void *address, grt_value value);
void grt_read_block(grt_site site, const volatile void *address, unsigned int stride, void *to, grt_word size);
void grt_write_block(grt_site site, const volatile void *address, unsigned int stride, void *from, grt_word size);
void grt_require_width(const char *place, unsigned int bits);
void grt_unreachable(const char *place) __attribute__((__noreturn__));
void grt_barrier(grt_site site);

/* polls.c: polling loops. `grt_exploring` is set while a loop is being described, and not run. */
extern _Bool grt_exploring;
extern grt_word grt_iteration_start[];
void grt_begin_poll(grt_site site, const struct grt_variable *variables, unsigned int count, int back_off);
int grt_end_path(int exit);
void grt_poll_delay(grt_word nanoseconds);
grt_value grt_poll_clock(grt_word nanoseconds_per_call);
grt_value grt_ticks(grt_value counter, grt_type type, grt_word per_second);

#pragma GCC visibility pop

int grt_setjmp(void *buffer) __asm__("_setjmp") __attribute__((returns_twice));
