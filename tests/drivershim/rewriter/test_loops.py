"""Which loops are simple, and what becomes of them at run time."""

import pytest

from replayer.actions import Poll
from support.ports import Bench, DeferringPort, ScriptedRegisters

A, B = 4, 8

HELPERS = """
enum { A = 4, B = 8, C = 12 };
static struct { u32 count, limit, table[4]; volatile int stop; } g = { .limit = 9 }, *nothing;
static DEFINE_SPINLOCK(lock);
static u32 status(int unit) { return rd(A + 4 * unit); }
static bool busy(void) { if (status(0) & 1) return true; return status(1) == 77; }
static void kick(void) { writel(1, window + B); }
static int descend(int depth) { return depth ? descend(depth - 1) : rd(A); }
static int spin(void) { int n = 0; while (rd(A) & 1) n++; return n; }
static bool is_idle(int unit) { return !(status(unit) & 1); }
static bool is_six(int unit) { return status(unit) == 6; }
static bool pokes(int unit) { kick(); return is_idle(unit); }
static bool ask(bool test(int)) { return (*test)(0); }
static inline __attribute__((always_inline)) int await(bool (*test)(int), int tries) {
    while (1) { if (test(0)) return 0; if (!--tries) return 1; udelay(3); }
}
static int await_briefly(bool (*test)(int)) { return await(test, 4); }
static int compare(ktime_t a, ktime_t b) { if (a < b) return -1; if (a > b) return 1; return 0; }
#define CHECKED(type, x) ({ type one; typeof(x) other; (void)(&one == &other); 1; })
#define WAIT_FOR(condition, limit_us, least, most) ({ \\
    const ktime_t end = ktime_add_ns(ktime_get_raw(), 1000ll * (limit_us)); \\
    long pause = (least); int result; \\
    for (;;) { \\
        const bool expired = compare(ktime_get_raw(), end) > 0; \\
        asm volatile("" : : : "memory"); \\
        if (condition) { result = 0; break; } \\
        if (expired) { result = 1; break; } \\
        usleep_range(pause, pause * 2); \\
        if (pause < (most)) pause <<= 1; \\
    } result; })
"""

# Each case: the body of a function, and how many values it forces. A deadline that passes adds the time.
OFFLOADED = {
    "while": ("while (rd(A) & 1) udelay(2);", 0),
    "do": ("u32 v; int n = 9; do v = rd(A); while ((v & 1) && --n); wr(B, v + n);", 0),
    "for": ("int i; for (i = 0; i < g.limit; i++) if (!(rd(A) & 1)) break; if (i == 9) return 1;", 1),
    "continue": ("for (u8 i = 250; i != 3; i++) { if (rd(A) & 1) continue; wr(B, i); break; }", 1),
    "helpers": ("int n = 9; while (busy() && n--) usleep_range(5, 10);", 0),
    "iopoll": ("u32 v; return readl_poll_timeout(window + A, v, !(v & 1), 10, 30);", 2, 3),
    "iopoll_atomic": (
        "u32 v; readl_relaxed_poll_timeout_atomic(window + A, v, !(v & 1), 0, 6); wr(B, v);",
        2,
        3,
    ),
    "deadline": (
        "udelay(40); ktime_t end = ktime_get() + 20000;"
        "while (rd(A) & 1) { if (ktime_get() > end) return 1; ndelay(2500); }",
        1,
        2,
    ),
    "complaint": (
        'int n = 9; while (rd(A) & 1) if (!--n) { printk("stuck"); wr(B, 1); return 1; }',
        1,
    ),
    "three_exits": (
        "for (int n = 0;; n++) { u32 v = rd(A); if (v == 6) { wr(B, v); goto out; } if (n > 9) return 2;"
        "if (!(v & 1)) break; } kick(); out:",
        1,
    ),
    "symbolic_goal": ("u32 goal = rd(B); int n = 9; while (rd(A) != goal - 2 && --n);", 0),
    "doubling_delay": ("return WAIT_FOR(!(rd(A) & 1), 5000, 10, 1000);", 1),
    "shrinking_delay": (
        "int n = 20, d = 40; while ((rd(A) & 1) && --n) { udelay(d + 1); d = max(d >> 1, 3); } wr(B, d);",
        0,
    ),
    "symbolic_back_off": ("for (u8 d = rd(B); (rd(A) & 1) && d < 100; d *= 3) ndelay(d * 500);", 1),
    "type_check": ("long n = 9; while (CHECKED(long, n) && (rd(A) & 1) && --n); wr(B, n);", 0),
    "constant_callback": ("int n = 9; while (!ask(&is_idle) && --n);", 0),
    "symbolic_address": ("int unit = rd(B) - 8, n = 0; while (++n < 20 && (status(unit) & 1));", 1),
}

# These pass the static test, and cannot be described when they run.
FALLING_BACK = {
    "too_many_paths": "int n = 0; u32 v; do { v = rd(A); "
    + "".join(f"if (v & {1 << bit}) n++; " for bit in range(8))
    + "} while ((v & 1) && n < 20); return n;",
    "null_on_an_untaken_path": "int n = 9; while (--n) if (rd(A) == 1234 && nothing->count) break;",
    "zero_on_an_untaken_path": "int n = 9; while (--n) if (rd(A) == 1234 && 8 / g.count) break;",
    "watches_dma": (
        "dma_addr_t handle; u32 *p = dma_alloc_attrs(NULL, 64, &handle, 0, 0); int n = 9;"
        "while ((rd(A) & 1) && !*p && --n);"
    ),
    "too_many_delays": "for (long d = 1; (rd(A) & 1) && d < 1 << 20; d *= 2) ndelay(d);",
    "floating_count": "int n = 0; while ((rd(A) & 1) && n++ < 4.5); return n;",
}

NOT_SIMPLE = {
    "drain": ("u32 v; while ((v = rd(A)) & 1) wr(B, v);", "condition 1", "writes a register"),
    "writing_helper": ("while (rd(A) & 1) kick();", "condition 1", "writes a register at loops.c:7"),
    "shared_count": ("while (rd(A) & 1) g.count++; return g.count;", "condition 2", "stores to memory"),
    "escaping_count": ("int n = 0, *p = &n; while (rd(A) & 1) n++; return *p;", "condition 2", "sets n"),
    "volatile": ("while ((rd(A) & 1) && !g.stop);", "condition 2", "volatile"),
    "remainder": ("for (int n = 0; rd(A) & 1; n++) if (n % 4 == 3) udelay(1);", "condition 2", "divides"),
    "back_off": ("for (int n = 1; rd(A) & 1; n *= 2) udelay(n);", "condition 2", "udelay"),
    "counted_delay": ("for (int n = 1; (rd(A) & 1) && n < 900; n++) udelay(n);", "condition 2", "udelay"),
    "read_delay": ("for (u32 v; (v = rd(A)) & 1 && v < 9;) udelay(v);", "condition 2", "udelay"),
    "assembly": ('while (rd(A) & 1) asm volatile("# not a hint");', "condition 2", "assembly"),
    "scan": ("for (int i = 0; i < 4; i++) if (status(i) == 12) return i;", "condition 3", "register"),
    "table": ("for (int i = 0; i < 4 && rd(A) != g.table[i]; i++);", "condition 3", "reads memory"),
    "walking": ("u32 *p = g.table; while (p < g.table + 4 && (rd(A) & 1)) p++;", "condition 3", "sets p"),
    "logging": ('while (rd(A) & 1) printk("busy");', "condition 4", "calls printk"),
    "locking": ("while (rd(A) & 1) { spin_lock(&lock); spin_unlock(&lock); }", "condition 4", "spin_lock"),
    "indirect": ("bool (*f)(void) = busy; while (rd(A) & 1) f();", "condition 4", "through a pointer"),
    "nested": ("while (rd(A) & 1) spin();", "not a simple poll", "another loop"),
    "recursive": ("while (descend(2) & 1);", "not a simple poll", "recurses"),
    "goto_in": ("goto in; while (rd(A) & 1) { in: udelay(1); }", "not a simple poll", "from outside"),
    "case_in": (
        "switch (g.count) do { case 0: udelay(1); } while (rd(A) & 1);",
        "not a simple",
        "from outside",
    ),
    "summing": ("u32 s = 0; for (int i = 0; i < 3; i++) s += rd(A); return s;", "not a simple", "no branch"),
}
SCRIPTS = [{A: [0]}, {A: [1, 3, 6]}, {A: [1] * 5 + [2]}, {A: [1] * 14 + [0]}]


@pytest.fixture(scope="module")
def bench():
    bodies = {name: case[0] for name, case in (OFFLOADED | NOT_SIMPLE).items()} | FALLING_BACK
    bodies["count_through_helper"] = "wr(B, spin() + 1);"
    bodies["passes_idle"] = "return await(is_idle, 9);"
    bodies["passes_six"] = "return await_briefly(is_six);"
    bodies["passes_writer"] = "return await(pokes, 9);"
    bodies["passes_variable"] = "bool (*tests[])(int) = { pokes, is_idle }; return await(tests[g.count], 9);"
    bodies["clock"] = "ktime_t t = ktime_get(); while (rd(A) & 1) udelay(7); return ktime_get() - t;"
    functions = (f"u64 loop_{name}(void) {{ {body} return 0; }}\n" for name, body in bodies.items())
    return Bench(loops=HELPERS + "".join(functions))


def verdict(bench, name):
    (loop,) = (loop for loop in bench.rewritten.loops if loop.function == f"loop_{name}")
    return loop


def polls(outcome):
    return [event for event in outcome.port.events if isinstance(event, Poll)]


@pytest.mark.parametrize("name", OFFLOADED)
def test_a_simple_loop_becomes_one_poll(bench, name):
    assert (verdict(bench, name).offloaded, verdict(bench, name).reason) == (True, "")
    outcomes = [bench.check(f"loop_{name}", script) for script in SCRIPTS]
    for outcome in outcomes:
        assert len(polls(outcome)) == 1
        assert polls(outcome) == polls(outcomes[0])
        assert A not in outcome.port.pinned()
    assert {len(outcome.port.forced) for outcome in outcomes} == set(OFFLOADED[name][1:])


@pytest.mark.parametrize("name", FALLING_BACK)
def test_a_loop_that_cannot_be_described_runs_as_written(bench, name):
    assert verdict(bench, name).offloaded
    for script in SCRIPTS:
        assert not polls(bench.check(f"loop_{name}", script))


@pytest.mark.parametrize("name", NOT_SIMPLE)
def test_other_loops_are_reported_with_the_reason(bench, name):
    _, condition, detail = NOT_SIMPLE[name]
    loop = verdict(bench, name)
    assert (loop.file, loop.offloaded) == ("loops.c", False)
    assert loop.reason.startswith(condition)
    assert detail in loop.reason
    bench.check(f"loop_{name}", SCRIPTS[2])


def test_a_loop_has_a_verdict_for_each_callback_and_runs_by_it(bench):
    verdicts = {loop.callback: loop.reason[:11] for loop in bench.rewritten.loops if loop.function == "await"}
    assert verdicts == {"is_idle": "", "is_six": "", "pokes": "condition 1", "": "condition 4"}
    for name, count in {"idle": 1, "six": 1, "writer": 0, "variable": 0}.items():
        for script in SCRIPTS:
            assert len(polls(bench.check(f"loop_passes_{name}", script))) == count


def test_a_doubling_delay_stops_at_its_limit_and_times_out(bench):
    outcome = bench.check("loop_doubling_delay", {A: [1]})
    delays = [event[1] for event in outcome.trace if event[0] == "D"]
    assert (outcome.result, delays) == (1, [10, 20, 40, 80, 160, 320, 640, 1280, 1280, 1280])


def test_a_count_stays_symbolic_through_a_helper(bench):
    outcome = bench.check("loop_count_through_helper", SCRIPTS[2])
    assert outcome.trace[-1] == ("W", B, 6)
    assert not outcome.port.forced


def test_the_clock_does_not_learn_how_long_a_poll_took(bench):
    runs = [bench.run("loop_clock", ScriptedRegisters(script), DeferringPort) for script in SCRIPTS]
    assert {run.result for run in runs} == {1000}
