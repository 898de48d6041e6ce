"""Where symbols may go without being forced, and the hazards of keeping them in memory."""

import ctypes

import pytest

from replayer.actions import Read, Write
from replayer.expressions import MAX_NODES, Op
from support.ports import Bench, DeferringPort, ScriptedRegisters

A, B, C = 4, 8, 12
SCRIPT = {A: [0x8192A3B4, 0x1111], B: [0x55667788], C: [3]}

# Each case: the body of a function, and the registers whose values it must force.
CASES = {
    "dead_frame": ("leave_symbol_on_stack(); return reuse_stack();", {A}),
    "memcpy": ("g.a = rd(A); h.a = rd(B); memcpy(&h, &g, sizeof(g)); wr(C, h.a);", {A}),
    "memmove_overlap": ("g.a = rd(A); g.b = rd(B); memmove(&g.b, &g.a, 4); wr(C, g.b);", {A}),
    "struct_copy": ("g.a = rd(A); h.b = rd(B); h = g; wr(C, h.a); wr(C, h.b);", {A}),
    "struct_by_value": ("g.a = rd(A); wr(C, by_value(rd(B), g).b);", {A, B}),
    "memset": ("g.a = rd(A); memset(&g, 1, sizeof(g)); undeclared(); return g.a;", set()),
    "memset_half": ("g.a = rd(A); memset(&g.a, 1, 2); return g.a;", {A}),
    "kfree": (
        "struct s *p = kzalloc(sizeof(*p), 0); p->b = rd(A); kfree(p); undeclared();"
        "p = kzalloc(sizeof(*p), 0); return p->b;",
        set(),
    ),
    "narrower_load": ("u.words[0] = rd(A); return u.halves[1];", {A}),
    "wider_load": ("u.words[0] = rd(A); u.words[1] = rd(B); return u.whole;", {A, B}),
    "narrower_store": ("u.words[0] = rd(A); u.halves[0] = 7; return u.words[0];", {A}),
    "wider_store": ("u.words[1] = rd(A); u.whole = 7; undeclared(); return u.whole;", set()),
    "other_signedness": ("u.words[0] = rd(A); wr(C, (s64)*(s32 *)u.words >> 32);", set()),
    "bit_field_load": ("u.words[0] = rd(A); u.words[1] = rd(B); return u.high;", {A}),
    "bit_field_store": ("u.words[0] = rd(A); u.low = rd(B); u.high += 3; return u.words[0];", {A, B}),
    "pointer_load": ("u.whole = rd(A); return (u64)u.pointer;", {A}),
    "pointer_store": ("u.whole = rd(A); u.pointer = (void *)5; undeclared(); return u.whole;", set()),
    "pointer_step": ("u.whole = rd(A); u.pointer++; return u.whole;", {A}),
    "float_load": ("u.words[0] = rd(A); return u.real < 0;", {A}),
    "float_store": ("u.whole = rd(A); u.real = 1.5f; return u.whole;", {A}),
    "bytes": ('static char text[2]; text[0] = rd(B) & 0x7f; printk("%s", text);', {B}),
    "dma_memory": (
        "dma_addr_t handle; u32 *p = dma_alloc_attrs(NULL, 64, &handle, 0, 0); *p = rd(A);",
        {A},
    ),
    "kernel_writes_memory": (
        "static dma_addr_t handle; handle = rd(A); g.a = rd(B); dma_alloc_attrs(NULL, 64, &handle, 0, 0);"
        "return handle;",
        {A},
    ),
    "undeclared_call": ("g.a = rd(A); u32 local = rd(B); undeclared(); wr(C, local);", {A}),
    "pointer_to_kernel": ("g.a = rd(A); void (*f)(unsigned long) = udelay; f(rd(C));", {A, C}),
    "pointer_to_driver": ("u32 (*f)(u32) = next; g.a = rd(B); wr(C, f(rd(A)));", set()),
    "other_unit": ("wr(C, elsewhere(rd(A)));", set()),
    "across_threads": (
        "static struct work_struct work; static DEFINE_MUTEX(lock); heap = kzalloc(sizeof(*heap), 0);"
        "mutex_lock(&lock); heap->b = next(rd(A)); mutex_unlock(&lock); udelay(3);"
        "INIT_WORK(&work, pass_on); schedule_work(&work); flush_work(&work); kfree(heap);",
        set(),
    ),
    "called_by_kernel": ("return rd(A) + 1;", {A}),
    "printk": ('g.a = rd(B); printk("%x", rd(A));', {A}),
    "division": ("wr(C, rd(A) / 3); wr(C, -7 % (int)rd(C));", {A, C}),
    "index": ("static u32 table[4] = { 5, 6, 7, 8 }; wr(A, table[rd(C)]);", {C}),
    "register_address": ("u32 a = rd(A); wr(4 * rd(C), a);", {C}),
    "last_of_short_circuit": ("wr(C, rd(A) && rd(B));", {A}),
    "gnu_conditional": ("wr(C, rd(A) ?: rd(B)); wr(C, (rd(C) - 3) ?: rd(B));", {A, C}),
    "variadic": ("u32 a = rd(A); wr(C, sum(a, 2, rd(B), 5));", {B}),
    "address_of_parameter": ("wr(C, through_pointer(rd(A)));", {A}),
    "array_parameter": ("u.words[1] = rd(A); wr(C, second(u.words));", set()),
    "initialisers": (
        "u32 a = { rd(A) }, b = a + 1; struct s s = { .b = rd(B) }; u32 *p = (u32[]){ 1, rd(C) };"
        "wr(C, b + s.b + s.a + p[1] + sizeof(a));",
        {B, C},
    ),
    "statement_expression": (
        "__auto_type x = ({ u32 t = rd(A); __typeof__(t) y = t >> 4; y; }); wr(C, __builtin_expect(x, 0));",
        set(),
    ),
    "builtins": (
        "u32 total; g.a = rd(B); wr(C, __builtin_popcount(rd(A)));"
        "wr(C, __builtin_choose_expr(sizeof(g) > 1, rd(C), 0));"
        "wr(C, __builtin_add_overflow(g.a, 0xf0000000u, &total)); return total;",
        {A, B},
    ),
    "mixed_with_floats": ("int x = rd(C); x *= 1.5; return x + (u64)(rd(B) / 2.0);", {B, C}),
    "wide_integers": ("return (unsigned __int128)rd(A) * 0xfedcba9876543210 >> 64;", {A}),
    "jump_past_declaration": (
        "switch (rd(C)) { u32 x; case 1 ... 3: x = rd(A); __attribute__((fallthrough)); default: wr(B, x); }",
        {C},
    ),
    "container_of": (
        "u32 *b = &g.b; g.a = rd(A); wr(C, container_of(b, __typeof__(g), b)->a);"
        "return offsetof(__typeof__(u), halves[2]);",
        set(),
    ),
    "accented_text": ('printk("été %u", rd(C)); asm volatile("" ::: "memory"); wr(B, rd(A));', {C}),
}

HELPERS = """
enum { A = 4, B = 8, C = 12 };
struct s { u32 a, b; };
static struct s g, h, *heap;
static union {
	u64 whole; u32 words[2]; u16 halves[4]; char *pointer; float real;
	struct { u32 low : 5; int high : 20; };
} u;
u32 elsewhere(u32 value);
int rand(void);
#define undeclared() rand()

static void fill(u32 *out) { *out = rd(A); }
static __attribute__((noinline)) void leave_symbol_on_stack(void) { u32 local; fill(&local); }
static __attribute__((noinline)) u64 reuse_stack(void)
{
	u32 words[64] = { 0 }, all = 0;
	undeclared();
	for (int i = 0; i < 64; i++)
		all |= words[i];
	return all;
}
static struct s by_value(u32 x, struct s s) { s.b = s.a + x; return s; }
static u32 next(u32 value) { return value + 1; }
static void pass_on(struct work_struct *work) { wr(C, heap->b); }
static u32 through_pointer(u32 value) { u32 *p = &value; return *p; }
static u32 second(u32 words[2]) { __typeof__(words) same = words; same++; return same[0]; }
static u32 sum(u32 total, int count, ...)
{
	__builtin_va_list list;
	__builtin_va_start(list, count);
	while (count--)
		total += __builtin_va_arg(list, u32);
	__builtin_va_end(list);
	return total;
}
u64 argument_order(void) { printk("%x %x", rd(A), rd(B)); return 0; }
u64 fill_in(u32 *out) { *out = rd(A); return 0; }
u64 long_sum(void)
{
	for (u32 i = 0, total = 0; i < 200; i++)
		wr(C, total = total * 3 + rd(A));
	return 0;
}
u64 same_test_twice(void) { u32 a = rd(A); if (a & 4) wr(B, 1); if (a & 4) wr(B, 2); return 0; }
u64 many_symbols(void)
{
	struct s *blocks[50];
	for (int i = 0; i < 50; i++)
		blocks[i] = kzalloc(sizeof(struct s) << (i * 7 % 5), 0);
	for (int i = 0; i < 50; i++)
		blocks[i * 13 % 50]->a = rd(A);
	return undeclared() * 0;
}
"""


@pytest.fixture(scope="module")
def bench():
    cases = "".join(f"u64 case_{name}(void) {{ {body} return 0; }}\n" for name, (body, _) in CASES.items())
    other = "static u32 next(u32 value) { return value * 2; }\nu32 elsewhere(u32 v) { return next(v); }"
    return Bench(main=HELPERS + cases, other=other)


@pytest.mark.parametrize("name", CASES)
def test_behaves_as_written_and_forces_no_more_than_it_must(bench, name):
    assert bench.check(f"case_{name}", SCRIPT).port.pinned() == CASES[name][1]


def test_arguments_are_read_from_left_to_right_in_one_commit(bench):
    outcome = bench.run("argument_order", ScriptedRegisters(), DeferringPort)
    assert outcome.port.commits == [[Read(A, 0), Read(B, 1)]]
    assert outcome.log == ["4 8"]


def test_the_host_never_finds_a_symbol_in_its_own_memory(bench):
    out = ctypes.c_uint32()
    bench.run("fill_in", ScriptedRegisters(SCRIPT), DeferringPort, ctypes.addressof(out))
    assert out.value == SCRIPT[A][0]


def size(expr):
    return 1 + size(expr.left) + size(expr.right) if isinstance(expr, Op) else 1


def test_an_expression_is_forced_before_it_grows_too_large(bench):
    port = bench.check("long_sum", SCRIPT).port
    sizes = [size(event.value) for event in port.events if isinstance(event, Write)]
    assert MAX_NODES - 10 < max(sizes + [size(value) for value in port.forced]) <= MAX_NODES
    assert len(port.forced) < 20


def test_nothing_is_forced_twice(bench):
    assert len(bench.check("same_test_twice", SCRIPT).port.forced) == 1


def test_memory_is_settled_in_the_order_of_reads_and_not_of_addresses(bench):
    forced = bench.check("many_symbols", SCRIPT).port.forced
    assert [slot.number for slot in forced] == list(range(50))
