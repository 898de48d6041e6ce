/* Declares what the run time's own files share, and what they need from the kernel and the C library. */

typedef __SIZE_TYPE__ grt_size;
typedef __UINTPTR_TYPE__ grt_address;

/* These three groups of numbers are shared with bridge.py. */
enum request { ASK_READ = 32, ASK_WRITE_WORD, ASK_WRITE, ASK_FORCE, ASK_BARRIER, ASK_POLL };
enum leaf { LEAF_CONSTANT = GRT_SEXT + 1, LEAF_SLOT, LEAF_LOOP_SLOT };
enum step { STEP_READ, STEP_DELAY, STEP_BRANCH, STEP_REPEAT, STEP_LEAVE };

/* An expression is sent as its length, then its nodes in postfix order. A leaf takes two words. */
enum { MAX_ENCODED_WORDS = 1 + 2 * GRT_MAX_NODES };

grt_word host_call(unsigned int op, grt_word a, grt_word b, grt_word c, grt_word d, grt_word e, grt_word f);
_Bool object_is_on_stack(const void *address);
_Bool host_is_dma(const void *address);
const void *host_register_address(grt_word offset);
unsigned int host_register_offset(const volatile void *address);
grt_word host_clock_ns(void);
void host_clock_skip(grt_word nanoseconds);
void panic(const char *format, ...) __attribute__((noreturn));

void *realloc(void *block, grt_size size);
void free(void *block);
void abort(void) __attribute__((noreturn));
void qsort(void *items, grt_size count, grt_size size, int (*compare)(const void *, const void *));
void grt_longjmp(void *buffer, int value) __asm__("_longjmp") __attribute__((noreturn));

#pragma GCC visibility push(hidden)

void *grt_resize(void *block, grt_size size);
grt_value grt_current(grt_value value);
grt_value grt_slot(grt_word number, grt_type type);
grt_value grt_loop_slot(unsigned int index, grt_type type);
_Bool grt_varies(grt_tag tag);
grt_word *grt_encode(grt_word *out, grt_value value);

grt_word grt_ask_value(grt_site site, grt_value value);
void grt_ask_poll(grt_site site, const grt_word *begin, const grt_word *end, grt_word *slots);

grt_value grt_poll_read(unsigned int offset);
_Bool grt_poll_branch(grt_value condition);
void grt_restart_poll(void) __attribute__((noreturn));
void grt_abandon_poll(void) __attribute__((noreturn));

#pragma GCC visibility pop
