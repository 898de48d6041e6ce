"""Where gcc and clang differ, rewritten C does what the compiler that builds it would.

The tests use the compiler that `CC` names. Run them with both.
"""

import itertools
import random

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from replayer.actions import Poll
from support.ports import Bench

FIELDS = {
    "flag": ("bool", 1),
    "byte": ("u8", 3),
    "b": ("unsigned", 3),
    "sb": ("int", 5),
    "level": ("enum level", 3),
    "most": ("u32", 31),
    "full": ("u32", 32),
    "narrow": ("u64", 5),
    "signed_narrow": ("s64", 20),
    "word": ("u64", 32),
    "signed_word": ("s64", 32),
    "w33": ("u64", 33),
    "w": ("u64", 40),
    "sw": ("s64", 40),
    "w63": ("u64", 63),
    "whole": ("u64", 64),
}
SHARED = f"""
enum level {{ LOW, HIGH = 5 }};
struct fields {{ {" ".join(f"{kind} {name} : {width};" for name, (kind, width) in FIELDS.items())} }};
static struct fields s, t, *p = &s;
static __attribute__((noinline)) void show(u64 value) {{ wr(4, value); wr(4, value >> 32); }}
static void show32(u32 value) {{ show(value); }}
static __attribute__((noinline))
void fill(struct fields *to, u64 value) {{ {" ".join(f"to->{name} = value;" for name in FIELDS)} }}
static struct fields copy(void) {{ return s; }}
"""
READINGS = ("s.@", "p->@", "copy().@", "(0, s.@)", "({ s.@; })", "({ t.b; s.@; })", "(s.@ ?: s.@)")
READINGS += ("(n ? s.@ : s.@)", "__builtin_choose_expr(1, s.@, 0)", "(__extension__ s.@)")
UPDATES = ("s.@++", "p->@--", "++s.@", "--s.@", "(s.@ = n)", "(s.@ += n)", "(s.@ >>= 1)", "(s.@ /= -3)")
UPDATES += ("(0, s.@++)", "({ s.@ = n; })")
VALUES = (0, 1, 2**64 - 1, 2**39, 0x8765_4321_FEDC_BA98)


def test_every_form_of_every_bit_field_has_the_compilers_type():
    """The complement shows a type's width and sign at once."""
    statements = [
        f"s = t; show(~{form.replace('@', name)});"
        for form, name in itertools.product(READINGS + UPDATES, ("byte", "b", "narrow", "word", "w", "sw"))
    ]
    body = f"u32 n = value; fill(&t, value); {' '.join(statements)} return 0;"
    bench = Bench(forms=f"{SHARED} u64 forms(u64 value) {{ {body} }}")
    for value in (0, 2**64 - 1):
        bench.check("forms", None, value)


class Generator:
    """At most one part of an expression changes `s`, and then the others read only `t`."""

    def __init__(self, chance):
        self._pick = chance.choice

    def field(self, forms):
        return self._pick(forms).replace("@", self._pick(list(FIELDS)))

    def other(self):
        return self._pick(
            ("1", "-1", "3u", "-7L", "~0UL", "n", "(s16)n", "(int)n", *[self.field(["t.@"])] * 4)
        )

    def value(self, depth):
        if depth == 0:
            return self.field(READINGS + UPDATES)
        pick, inner, other = self._pick, self.value(depth - 1), self.other()
        left, right = pick(((inner, other), (other, inner)))
        return pick(
            (
                *[f"({left} {pick('+-*&|^')} {right})"] * 4,
                f"({left} {pick(('<', '>=', '=='))} {right})",
                f"({left} {pick(('<<', '>>'))} ({right} & 31))",
                f"({inner} {pick('/%')} (({other} & 15) + 2))",
                f"({pick('-~+!')} {inner})",
                f"(n & 1 ? {left} : {right})",
                f"({left} ?: {right})",
                f"(n, {inner})",
                f"({{ {inner}; }})",
                f"(({pick(('u32', 's32', 's64', 'u8'))}){inner})",
            )
        )

    def function(self, name):
        pick = self._pick
        value = self.value(pick((1, 2, 3)))
        use = pick(
            (
                f"show({value});",
                f"show32({value});",
                f'printk("%d", {value} < 0);',
                f"show(({value}) / 2.0 < 0);",
                f"{pick(('u32', 's32', 's64'))} x = n; x {pick(('', *'+*^'))}= {value}; show(x);",
                f"u32 x = n; x /= {value} | 2; show(x);",
                f"return {value};",
            )
        )
        return f"static {pick(('u32', 's32', 'u64'))} {name}(u32 n) {{ {use} return 0; }}"


@settings(derandomize=True, deadline=None, database=None, max_examples=1, phases=[Phase.generate])
@given(st.integers(0, 2**32))
def test_random_expressions_of_bit_fields_have_the_compilers_value(seed):
    generator, names = Generator(random.Random(seed)), [f"case{index}" for index in range(60)]
    calls = " ".join(f"begin(value); show({name}(rd(8)));" for name in names)
    functions = "\n".join(map(generator.function, names))
    bench = Bench(
        generated=f"""{SHARED} {functions}
        static __attribute__((noinline)) void begin(u64 value) {{
            show(s.w ^ s.sb); fill(&s, value); fill(&t, ~value * 3);
        }}
        u64 all(u64 value) {{ {calls} return 0; }}"""
    )
    for value in VALUES:
        bench.check("all", {8: [value & 0xFFFF_FFFF]}, value)


@pytest.fixture(scope="module")
def bench():
    return Bench(
        dialects=SHARED
        + """
        u64 narrow(void) { show(s.b++ - 1 < 0); s.b = 0; show(({ s.b; }) - 1 < 0); return 0; }
        u64 wide(void) { s.w = 1ull << 39; show(s.w << 12); s.w = 0; show(s.w - 1); return ~s.w; }
        u64 indexed(void) { static int a[3] = { 7, 8, 9 }; return (a + 2)[(s.b++ - 1 < 0) - 2]; }
        u64 deferred(void) { s.w = 5; show(rd(8) - s.w); while ((rd(12) + s.w) >> 8); return 0; }
        u64 borrowed(void) { __typeof__(s.b - 1) x = -1; __auto_type y = (u64)s.w - 1; return x < 0 ? y : 0; }

        static inline __attribute__((always_inline)) int changed(u32 n) {
            n = rd(8);
            return __builtin_constant_p(n);
        }
        u64 constants(u64 argument) {
            u32 read = rd(8), five = 5, later = 0, unset, count = 0;
            const u32 six = 6;
            later = rd(8);
            unset = rd(8);
            show(__builtin_constant_p(read));
            show((__builtin_constant_p)(read + 1));
            show(__builtin_constant_p(read) ? 10 : 20);
            show(__builtin_constant_p(later) | __builtin_constant_p(unset) | __builtin_constant_p(argument));
            show(changed(3));
            show(__builtin_constant_p(five) + __builtin_constant_p(six * 2) + __builtin_constant_p(7));
            show(__builtin_constant_p(sizeof(read)));
            show(__builtin_constant_p(rd(12)) + (__builtin_constant_p)(rd(12) + count++));
            show(__builtin_classify_type(count++));
            return count;
        }
        u64 sizes(void) {
            char buffer[16];
            u32 at = rd(8) & 7, four = 4;
            show(__builtin_object_size(&buffer[four], 0));
            show(__builtin_object_size(&buffer[at], 2) < sizeof(buffer));
            show(__builtin_object_size(&buffer[at++], 0));
            return at;
        }
        """
    )


@pytest.mark.parametrize("function", ["narrow", "wide", "indexed", "borrowed", "constants", "sizes"])
def test_known_differences_follow_the_compiler(bench, function):
    bench.check(function, {8: [3]}, 1)


def test_a_wide_bit_field_forces_no_read_and_keeps_a_loop_offloaded(bench):
    port = bench.check("deferred", {8: [3], 12: [0x100, 0x200, 0]}).port
    assert not port.pinned()
    assert any(isinstance(event, Poll) for event in port.events)
