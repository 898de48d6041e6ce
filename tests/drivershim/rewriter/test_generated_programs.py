"""Random C programs do the same as written, rewritten with each access made at once, and fully deferred.

C leaves the order of operands open, so an expression has effects in at most one unsequenced part.
"""

import itertools
import random

from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from replayer.actions import Poll, Write
from support.ports import Bench, ScriptedRegisters

FUNCTIONS_PER_BUILD = 8
TYPES = ("u8", "s8", "u16", "s16", "u32", "s32", "u64", "s64", "bool", "u32", "s32", "enum level")
CONSTANTS = ("0", "1", "2", "7", "-1", "-128", "0xff", "0x8000", "0x80000000", "0xffffffffu", "-3L", "~0UL")
ARITHMETIC = ("+", "-", "*", "&", "|", "^")
COMPARISONS = ("==", "!=", "<", "<=", ">", ">=")
FIELDS = (
    *("b", "h", "sh", "w", "sw", "q", "sq", "flag", "bits", "signed_bits"),
    *("u.q", "u.w[0]", "u.w[1]", "u.h[1]", "u.b[5]"),
)

SHARED = """
enum level { LOW, HIGH = 5 };
struct state {
	u8 b; u16 h; s16 sh; u32 w; s32 sw; u64 q; s64 sq; bool flag;
	u32 bits : 7; s32 signed_bits : 11;
	union { u64 q; u32 w[2]; s16 h[4]; u8 b[8]; } u;
	u32 table[4];
};
static struct state global;
static DEFINE_SPINLOCK(lock);
int rand(void);

static u64 digest(const struct state *s)
{
	u64 sum = 0;
	for (int i = 0; i < 4; i++)
		sum = sum * 31 + s->table[i];
	DIGEST_FIELDS
	return sum;
}
static void put(u32 *out, u32 value) { *out = value; }
""".replace("DIGEST_FIELDS", " ".join(f"sum = sum * 31 + s->{field};" for field in FIELDS))


class Registers(ScriptedRegisters):
    """Answers depend on all that came before, so one access out of order changes the rest."""

    def __init__(self, seed):
        super().__init__()
        self._seed = seed

    def answer(self, register):
        chance = random.Random(f"{self._seed} {register} {len(self.trace)} {self.trace[-1:]}")
        return chance.choice((0, 1, 3, 0x80000000, 0xFFFFFFFF, *(chance.getrandbits(32) for _ in range(4))))


class Generator:
    def __init__(self, chance):
        self._chance = chance
        self._pick = chance.choice
        self._helpers = []
        self._locals = []
        self._names = 0

    def name(self, stem):
        self._names += 1
        return f"{stem}{self._names}"

    def register(self):
        return 4 * self._chance.randrange(1, 6)

    def memory(self):
        owner = self._pick(("global.", "heap->", "heap->", "either->", "stack."))
        if self._chance.random() < 0.2:
            return self._pick((f"{owner}table[{self._pick(self._locals)} & 3]", "(*word)"))
        return owner + self._pick(FIELDS)

    def place(self):
        return self._pick(self._locals) if self._chance.random() < 0.55 else self.memory()

    def value(self, depth, reads=False):
        """With `reads`, it may access registers. It changes nothing else."""
        if depth == 0:
            if reads and self._chance.random() < 0.8:
                return f"rd({self.register()})"
            return self._pick(CONSTANTS) if self._chance.random() < 0.2 else self.place()
        side = self._chance.random() < 0.5
        left, right = self.value(depth - 1, reads and side), self.value(depth - 1, reads and not side)

        def sequenced():
            return self.value(depth - 1, reads)

        return self._pick(
            (
                *[lambda: f"({left} {self._pick(ARITHMETIC)} {right})"] * 5,
                lambda: f"({left} {self._pick(COMPARISONS)} {right})",
                lambda: f"({left} {self._pick(('<<', '>>'))} ({right} & 31))",
                lambda: f"({left} {self._pick('/%')} (({right} & 15) + 1))",
                lambda: f"({self._pick('-~!+')} {sequenced()})",
                *[lambda: f"(({self._pick(TYPES)}){sequenced()})"] * 2,
                lambda: f"({sequenced()} {self._pick(('&&', '||', ',', '?:'))} {sequenced()})",
                lambda: f"({sequenced()} ? {sequenced()} : {sequenced()})",
                lambda: f"({self._pick(('', '*'))}{self.helper()})({left}, {right})",
                sequenced,
            )
        )()

    def expression(self):
        return self.value(self._chance.randrange(3), reads=self._chance.random() < 0.6)

    def helper(self):
        name = self.name("helper")
        result, first, second = (self._pick(TYPES) for _ in range(3))
        body = self._pick(
            (
                f"return a {self._pick(ARITHMETIC + COMPARISONS)} b;",
                f"a {self._pick(ARITHMETIC)}= b; return a;",
                "if (a < b) return b; return a;",
            )
        )
        self._helpers.append(f"static {result} {name}({first} a, {second} b) {{ {body} }}")
        return name

    def block(self, depth):
        return "{ " + " ".join(self.statement(depth - 1) for _ in range(self._chance.randint(1, 3))) + " }"

    def statement(self, depth):
        simple = (
            *[lambda: f"{self.place()} = {self.expression()};"] * 5,
            *[lambda: f"{self.place()} {self._pick(ARITHMETIC)}= {self.expression()};"] * 2,
            lambda: f"{self.place()} {self._pick(('<<', '>>'))}= {self.expression()} & 15;",
            lambda: f"{self.place()} {self._pick('/%')}= ({self.expression()} & 7) + 2;",
            *[lambda: f"wr({self.register()}, {self.expression()});"] * 3,
            lambda: f"wr(4, (u64){self.expression()} >> 32);",
            lambda: f"wr(8, {self._pick(('{}++', '{}--', '++{}', '--{}')).format(self.place())});",
            lambda: f"wr(8, {self.place()} = {self.expression()});",
            lambda: f"put({self._pick(('word', '&heap->w', '&stack.w'))}, {self.expression()});",
            lambda: f'printk("%llx", (u64){self.expression()});',
            self.housekeeping,
            self.poll,
            self.poll,
        )
        if depth == 0 or self._chance.random() < 0.7:
            return self._pick(simple)()
        test, counter = self.expression(), self.name("i")
        return self._pick(
            (
                lambda: f"if ({test}) {self.block(depth)}",
                lambda: f"if ({test}) {self.block(depth)} else {self.block(depth)}",
                lambda: (
                    f"switch ({test} & 3) {{ case 0: {self.block(depth)} "
                    f"case 1: {self.block(depth)} break; default: {self.block(depth)} }}"
                ),
                lambda: (
                    f"for (int {counter} = 0; {counter} < 3; {counter}++) "
                    f"{{ if ({test}) {self._pick(('break', 'continue'))}; {self.block(depth)} }}"
                ),
            )
        )()

    def housekeeping(self):
        return self._pick(
            (
                "spin_lock(&lock); spin_unlock(&lock);",
                "udelay(2);",
                "rand();",
                "global = *heap;",
                "stack = *either; *heap = stack;",
                "memcpy(heap->table, &global.u, 8);",
                "memset(&either->u.b[2], 3, 5);",
                "either = either == heap ? &global : heap;",
                "word = &either->u.w[1];",
                "kfree(heap); either = heap = kzalloc(sizeof(*heap), 0); word = &heap->w;",
            )
        )

    def poll(self):
        count, label = self.name("n"), self.name("done")
        last, other = self._chance.sample(self._locals, 2)
        read = f"rd({self.register()})"
        test = f"({self._pick((f'{last} & 1', f'{last} > {self.value(0)}', f'({last} ^ {other}) & 6'))})"
        work = self._pick(("", "udelay(1);", f"{other} += {self.value(1, reads=True)};"))
        loop = self._pick(
            (
                f"{last} = {read}; while (--{count} && {test}) {{ {last} = {read}; {work} }}",
                f"do {{ {work} {last} = {read}; }} while ({test} && --{count});",
                f"for (; {count}; {count}--) {{ {last} = {read}; if ({test}) break; {work} }}",
                f"for (;;) {{ s16 seen = {read}; if (seen < 0) {{ wr(4, seen); goto {label}; }} {work} "
                f'if (!--{count}) {{ printk("late"); break; }} }} wr(8, 1); {label}:',
                f"{count} = readl_poll_timeout(window + 4, {last}, {test}, {self._pick('03')}, 5);",
            )
        )
        return f"{{ int {count} = 5; {loop} {self.place()} = {count}; }}"

    def function(self, name):
        self._locals = [f"v{index}" for index in range(5)]
        declarations = " ".join(
            f"{self._pick(TYPES)} {local} = {self._pick((f'rd({self.register()})', *CONSTANTS[:2]))};"
            for local in self._locals
        )
        statements = "\n".join(self.statement(2) for _ in range(9))
        results = " ".join(f"wr(4, {local}); wr(4, (u64){local} >> 32);" for local in self._locals)
        return f"""u64 {name}(void) {{
            struct state stack = {{ .w = 9 }}, *heap = kzalloc(sizeof(*heap), 0), *either = heap;
            u32 *word = &global.w; {declarations}
            {statements}
            {results}
            return digest(&global) ^ digest(heap) * 3 ^ digest(&stack) * 5;
        }}"""

    def unit(self, names):
        functions = [self.function(name) for name in names]
        return "\n".join([SHARED, *self._helpers, *functions])


@settings(derandomize=True, deadline=None, database=None, max_examples=3, phases=[Phase.generate])
@given(st.integers(0, 2**32))
def test_rewriting_and_deferral_cannot_be_observed(seed):
    names = [f"program{index}" for index in range(FUNCTIONS_PER_BUILD)]
    bench = Bench(generated=Generator(random.Random(seed)).unit(names))
    runs = [bench.check(name, gpu, registers=Registers) for name in names for gpu in range(4)]

    # All would also agree if every value were forced at once.
    events = [event for run in runs for event in run.port.events]
    assert any(isinstance(event, Poll) for event in events)
    assert any(isinstance(event, Write) and not isinstance(event.value, int) for event in events)
    assert sum(len(run.port.commits) for run in runs) < sum(len(run.trace) for run in runs) / 2


def test_every_pair_of_types_converts_as_in_c():
    """Random programs seldom show a conversion's upper bits, so here each one is written out."""
    types = ("bool", "s8", "u16", "s32", "u32", "s64", "u64")
    functions = [
        f"""static void {first}_with_{second}({first} a, {second} b) {{
            show(({second})a); show(~a + b); show(a < b); show(a >> (b & 7)); show(a *= b);
        }}"""
        for first, second in itertools.product(types, types)
    ]
    calls = " ".join(f"{first}_with_{second}(a, b);" for first, second in itertools.product(types, types))
    bench = Bench(
        pairs="static void show(u64 value) { wr(4, value); wr(4, value >> 32); }\n"
        "static u64 wide(void) { u64 low = rd(4); return low | (u64)rd(8) << 32; }\n"
        + "\n".join(functions)
        + f"u64 all_pairs(void) {{ u64 a = wide(), b = wide(); {calls} return 0; }}"
    )
    for gpu in range(20):
        assert not bench.check("all_pairs", gpu, registers=Registers).port.forced
