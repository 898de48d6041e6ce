"""C that cannot be rewritten is refused with its place, if it cannot be kept apart from a register access."""

import pytest

from drivershim.rewriter import KernelApi, RewriteError, rewrite
from support.ports import preprocessed

REFUSED = {
    'asm("nop" : : "r"(readl(0)));': "assembly with operands",
    'register int x asm("eax") = n; asm("nop" : : "r"(x));': "assembly with operands",
    'asm goto("nop" : : : : out); out:;': "assembly",
    "memset_io(0, 0, 4);": "not a plain access",
    "int a[n];": "variable length",
    "int (*p)[n];": "variable length",
    "n = sizeof(int[n]);": "variable length",
    "_Atomic int x = 0;": "atomic",
    "__atomic_fetch_add(&n, readl(0), 0);": "atomic",
    "__sync_fetch_and_add(&n, readl(0));": "atomic",
    "n = _Generic(n, int: readl(0), default: 2);": "_Generic",
    "here: goto *&&here;": "computed goto",
    "void done(int *); int x __attribute__((cleanup(done))) = 0;": "cleanup",
    "u32 (*read)(const volatile void *) = readl;": "accessor",
    "static const struct { void *read; } ops = { readl };": "accessor",
    "struct s { int a[4]; }; n = offsetof(struct s, a[n]);": "standard C",
    "const int i = 1; struct s { int a[4]; }; n = offsetof(struct s, a[i]);": "standard C",
    "__builtin_assume(readl(0));": "__builtin_assume cannot be rewritten",
    "char a[4]; n = __builtin_dynamic_object_size(&a[readl(0)], 0);": "use __builtin_object_size",
    "const int k = 1; n = __builtin_choose_expr(__builtin_constant_p(k), 1, 2);": "compilers differ",
    "n = sizeof(char[1 + !!__builtin_constant_p(n)]);": "this array's length",
    "char a[1 + __builtin_constant_p(n)]; n = sizeof(a);": "this array's length",
    "typedef char t[2][ (__builtin_constant_p(n)) + 1];": "this array's length",
    "struct s { char a[1 + __builtin_constant_p(n)]; };": "this array's length",
    "n = (long)((char (*)[1 + __builtin_constant_p(n)])0 + 1);": "this array's length",
    "__typeof__(char[1 + __builtin_constant_p(n)]) a;": "this array's length",
    "char a[4]; n = sizeof(char[__builtin_object_size(a, 0)]);": "this array's length",
    "struct { int b : 3; } s; n = __builtin_choose_expr(sizeof(s.b++) == 1, 1, 2);": "compilers differ",
    "struct { u64 w : 40; } s; __typeof__(s.w + 1) x = 0;": "compilers differ on the type",
    "struct { u64 w : 40; } s; n = (typeof (~s.w))n;": "compilers differ on the type",
    "struct { u32 b : 3; } s; __auto_type x = s.b++;": "compilers differ on the type",
    "n = undeclared_name;": "undeclared_name",
    "n = " + " + ".join(["n"] * 1500) + ";": "nested more than 400 deep",
}


@pytest.mark.parametrize("statement", REFUSED, ids=lambda statement: statement[:30])
def test_the_error_names_the_file_the_line_and_the_cause(statement):
    with pytest.raises(RewriteError, match=rf"^odd\.c:3: [^\n]*{REFUSED[statement]}[^\n]*$"):
        rewrite(
            preprocessed(
                odd=f"\nvoid memset_io(void *, int, int);\nvoid f(int n) {{ {statement} readl(0); }}"
            )
        )


def test_all_obstacles_are_reported_together():
    one = "void f(int n) {\nint a[n];\nwritel(1, 0);\nvoid *p = readl;\n}\nvoid *table[] = { writel };"
    with pytest.raises(RewriteError) as refusal:
        rewrite(preprocessed(one=one, two="int a = b;\nint c = d;", good="int e;"))
    places = sorted(obstacle.partition(": ")[0] for obstacle in refusal.value.obstacles)
    assert places == ["one.c:2", "one.c:4", "one.c:6", "two.c:1", "two.c:2"]


@pytest.mark.parametrize(
    "statement",
    [
        "n = sizeof(char[1 + __builtin_constant_p(7)]);",
        "char a[2] = {0}; n = a[__builtin_constant_p(n) + 0];",
        "__typeof__(__builtin_constant_p(n) ? 1 : n) x = sizeof(__builtin_constant_p(n));",
    ],
)
def test_a_question_to_the_optimiser_that_decides_no_type_is_accepted(statement):
    assert rewrite(preprocessed(odd=f"void f(int n) {{ {statement} readl(0); }}")).accesses


def test_a_disputed_type_is_refused_outside_functions_too():
    with pytest.raises(RewriteError, match=r"odd\.c:2: compilers differ on the type"):
        rewrite(preprocessed(odd="struct { u64 w : 40; } s;\ntypedef __typeof__(s.w + 1) wide;"))


def test_an_inline_function_that_nothing_uses_may_hold_anything():
    unused = "static inline int odd(void) { int x[readl(0)]; return x[0] + unheard_of; }\n"
    assert rewrite(preprocessed(odd=unused)).loops == ()
    with pytest.raises(RewriteError, match=r"odd\.c:1"):
        rewrite(preprocessed(odd=unused + "int (*used)(void) = odd;"))


def test_nesting_up_to_the_limit_is_accepted():
    calls, branches = "f(" * 200 + "n" + ")" * 200, "if (n) return 1; else " * 390
    assert not rewrite(
        {"deep.c": f"int f(int n) {{ n = {' + '.join(['n'] * 390)}; {branches} return n; }}"}
    ).passed_over
    assert not rewrite({"deep.c": f"int f(int n) {{ return {calls}; }}"}).passed_over


def test_units_need_distinct_names():
    with pytest.raises(RewriteError, match="another unit has this name"):
        rewrite({"one/gpu.c": "int a;", "two/gpu.c": "int b;"})


def test_another_kernel_is_described_by_data():
    unit = {"own.c": "unsigned peek(void *); void wait(void *p) { while (peek(p)); }"}
    assert rewrite(unit).loops == ()
    assert [loop.offloaded for loop in rewrite(unit, KernelApi(readers={"peek": 0})).loops] == [True]
    with pytest.raises(RewriteError, match="peek is not declared as the kernel API describes it"):
        rewrite(unit, KernelApi(readers={"peek": 1}))


def test_a_file_name_in_a_string_loses_its_folder():
    assert '= "named.c";' in rewrite(preprocessed(named="const char *name = __FILE__;")).sources["named.c"]
