/*
 * Declares the run time that a rewritten driver calls to compute with register values that are not known
 * yet. A tag names the expression that such a value stands for, and to force a value is to obtain its number.
 * A site numbers a place in the driver's source.
 *
 * This text is pasted at the top of every rewritten file, so it includes nothing and keeps to one prefix.
 */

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

enum { GRT_REPEAT = -1 };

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
void grt_barrier(grt_site site);

/* polls.c: polling loops. `grt_exploring` is set while a loop is being described, and not run. */
extern _Bool grt_exploring;
extern grt_word grt_iteration_start[];
void grt_begin_poll(grt_site site, const struct grt_variable *variables, unsigned int count);
int grt_end_path(int exit);
void grt_poll_delay(grt_word nanoseconds);
grt_value grt_poll_clock(grt_word nanoseconds_per_call);

#pragma GCC visibility pop

int grt_setjmp(void *buffer) __asm__("_setjmp") __attribute__((returns_twice));
