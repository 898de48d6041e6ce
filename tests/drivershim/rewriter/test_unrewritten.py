"""C that the rewriter has no rule for is kept as written, and never sees a symbol."""

import pytest

from gpustack.kernel.machine import KernelPanic
from support.ports import Bench, DeferringPort, ScriptedRegisters

SHARED = """
static struct { u32 word; union { struct { u32 low, high : 4; }; u64 both; }; char name[8]; } g;
static void sample(void) { g.word = rd(8); }
static inline u32 hidden(u32 x) { asm("" : "+r"(x)); return x + g.word; }
static inline __attribute__((always_inline)) int fixed(int n) { asm("" : : "i"(n)); return n; }
static inline __attribute__((always_inline)) int also_fixed(int n) { return fixed(n + 1); }
static __attribute__((const, noinline)) u32 twice(u32 x) { return 2 * x; }
static u32 calls_back(int n, void (*refresh)(void)) { u32 a[n]; refresh(); a[0] = g.word; return a[0]; }
static void later(struct work_struct *work) { sample(); }
static struct work_struct work;
static u32 sleeps(int n) { u32 a[n]; schedule_work(&work); flush_work(&work); a[0] = g.word; return a[0]; }
#define ASSERT(test) do { void fail(void) __attribute__((error("no"))); if (!(test)) fail(); } while (0)
void memcpy_fromio(void *to, const volatile void *from, size_t size) {
    for (size_t i = 0; i < size; i += 4) *(u32 *)(to + i) = readl(from + i);
}
void iowrite32_rep(void *to, const void *from, unsigned long count) {
    for (size_t i = 0; i < count; i++) writel(((u32 *)from)[i], to);
}
"""
CASES = {
    "assembly": 'u32 x = rd(8) + 1, y; asm("" : "=r"(y) : "0"(x)); wr(4, y); return x;',
    "assembly_on_memory": 'u32 y; sample(); asm("" : "=r"(y) : "0"(g.word)); return y;',
    "atomic": "u32 n = rd(8); sample(); return __atomic_add_fetch(&g.word, n, 0);",
    "generic": "u32 n = rd(8); return _Generic(n, u32: n + 1, default: 0) + rd(12);",
    "stores_inside": "return _Generic(0, int: (sample(), g.word)) + rd(12);",
    "inline_function": "sample(); return hidden(rd(12));",
    "constant_operand": "return also_fixed(3) + rd(8);",
    "const_function": "return twice(rd(8)) * 100 + twice(rd(12));",
    "callback": "return calls_back(2, sample);",
    "other_thread": "INIT_WORK(&work, later); return sleeps(2);",
    "assertion": "u32 mask = 0xf0; ASSERT(mask != 0); ASSERT(sizeof(mask) == 4); return rd(8) & mask;",
    "label": "return ({ __label__ out; u32 v = rd(8); if (v > 9) goto out; v += rd(12); out: v; });",
    "anonymous_members": "g.low = rd(8); g.high = rd(12); return g.low + (&g)->high;",
    "blocks": "memcpy_fromio(g.name, window + 8, 8); iowrite32_rep(window + 4, g.name, 2); return g.name[4];",
    "symbols_afterwards": "wr(4, hidden(1)); sample(); wr(4, g.word); return 0;",
}
OTHER_WIDTHS = {
    "byte": ("return readb(window + 8);", 8),
    "half": ("writew(rd(8), window + 4); return 0;", 16),
    "wide_poll": ("while (rd(8) & 1) if (readq(window + 16)) break; return 0;", 64),
    "ragged_block": ("memcpy_fromio(g.name, window + 8, 6); return 0;", 8),
}
NATIVE_ACCESSORS = """
u8 readb(const volatile void *p) { return readl(p); }
u64 readq(const volatile void *p) { return readl(p); }
void writew(u16 value, volatile void *p) { writel(value, p); }
"""


@pytest.fixture(scope="module")
def bench():
    def functions(bodies):
        return "".join(f"u64 run_{name}(void) {{ {body} }}\n" for name, body in bodies.items())

    widths = functions({name: case[0] for name, case in OTHER_WIDTHS.items()})
    return Bench(
        kept=SHARED + functions(CASES), widths=f"{widths} {NATIVE_ACCESSORS}".replace("g.name", "(u64[1]){}")
    )


@pytest.mark.parametrize("name", CASES)
def test_the_result_and_the_traffic_are_the_original_s(bench, name):
    for value in (7, 0x1234):
        bench.check(f"run_{name}", {8: [value]})


def test_only_functions_that_need_it_are_kept_whole(bench):
    kept = {function.function: function.reason for function in bench.rewritten.passed_over}
    assert kept.keys() == {"hidden", "fixed", "also_fixed", "twice", "calls_back", "sleeps"}
    assert kept["sleeps"] == "arrays of variable length cannot be rewritten"


def test_memory_holds_symbols_again_once_the_kept_code_has_ended(bench):
    assert not bench.check("run_symbols_afterwards").port.forced


@pytest.mark.parametrize("name", OTHER_WIDTHS)
def test_an_access_of_another_width_stops_the_driver_and_names_its_line(bench, name):
    line, bits = 1 + list(OTHER_WIDTHS).index(name), OTHER_WIDTHS[name][1]
    registers = ScriptedRegisters({8: [1]})
    with pytest.raises(KernelPanic, match=rf"^widths\.c:{line}: this access has {bits} bits"):
        bench.run(f"run_{name}", registers, DeferringPort)
    assert all(event[:2] == ("R", 8) for event in registers.trace)


def test_an_access_of_another_width_is_listed_and_harmless_until_it_is_made(bench):
    widths = {site.accessor: site.bits for site in bench.rewritten.accesses}
    assert (widths["readb"], widths["writew"], widths["readl"], widths["readq"]) == (8, 16, 32, 64)
    bench.check("run_wide_poll", {8: [0]})
