"""`grt instrument`, on C that is not ours."""

import errno
import json

import pytest

from drivershim.rewriter import LINUX
from drivershim.rewriter.names_file import read_names
from drivershim.symbols.bridge import Bridge
from gpustack.kernel.local import LocalMemory
from gpustack.kernel.machine import MiniKernel
from gpustack.kernel.sources import kernel_sources
from gpustack.toolchain import build_library
from grt.debug.instrument import instrument, write_sources
from grt.errors import InputError
from grt_trust.errors import Malformed
from replayer.actions import Poll
from simgpu.memory import PhysicalMemory
from support.paths import ROOT
from support.ports import BehindPort, DeferringPort, ScriptedRegisters

GUIDE = (ROOT / "docs/drivers.md").read_text()

HOSTED = """#define _GNU_SOURCE
#include <assert.h>
#include <errno.h>
#include <math.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
uint32_t readl(const volatile void *address);
void cpu_relax(void);
static inline uint32_t status(char *base) { return readl(base + OFFSET); }
int wait(char *base) { assert(base); while (status(base) & 1) cpu_relax(); return -EMSGSIZE; }
int chatter(char *base) { do puts("busy"); while (status(base) > sqrt(2)); return 0; }
"""

IN_KERNEL = """#include <linux/io-64-nonatomic-lo-hi.h>
#include <linux/iopoll.h>
#include <linux/module.h>
#include <linux/platform_device.h>
#include <linux/sched.h>
#define AT(offset) (devm_platform_ioremap_resource(NULL, 0) + (offset))
static u32 peek(void *base, u32 offset) { return ioread32(base + offset); }
long by_helper(void) { void *p = AT(0); u32 v; return read_poll_timeout(peek, v, !v, 40, 900, true, p, 4); }
long by_jiffies(void) {
    void *p = AT(4);
    unsigned long end = jiffies + msecs_to_jiffies(3);
    while (readl(p)) { if (time_after(jiffies, end)) return -ETIMEDOUT; udelay(500); }
    return 0;
}
long by_halves(void) { void *p = AT(4); u64 v; return readx_poll_timeout(readq, p, v, v >> 32 == 9, 4, 9); }
long yielding(void) { void *p = AT(4); while (readl(p)) cond_resched(); return 0; }
MODULE_LICENSE("none");
"""

PLATFORM_HEADERS = "bitfield clk interrupt iopoll mod_devicetable module of_device pm_runtime reset"
PLATFORM_DRIVER = """
static int probe(struct platform_device *pdev) {
    struct device *dev = &pdev->dev;
    void __iomem *base = devm_ioremap_resource(dev, platform_get_resource(pdev, IORESOURCE_MEM, 0));
    struct clk *clock = devm_clk_get(dev, NULL);
    unsigned long cores = 0x12, core;
    if (IS_ERR_OR_NULL(base) || PTR_ERR_OR_ZERO(clock) || clk_prepare_enable(clock))
        return dev_err_probe(dev, -EPROBE_DEFER, "%s has no clock", dev_name(dev));
    reset_control_deassert(devm_reset_control_get_optional_exclusive(dev, NULL));
    pm_runtime_enable(dev);
    while (FIELD_GET(GENMASK(7, 4), readl(base + 4))) mdelay(2);
    writel((long)of_device_get_match_data(dev), base + 8);
    writel(platform_get_irq(pdev, 1), base + 8);
    writel(IS_ENABLED(CONFIG_ON) * 4 + IS_ENABLED(CONFIG_OFF) + strlen(pdev->name), base + 8);
    for_each_set_bit(core, &cores, 8) writel(core, base + 12);
    return pm_runtime_resume_and_get(dev) ?: platform_get_irq(pdev, 2);
}
static const struct of_device_id ids[] = { { "any", (void *)6 }, { "mine", (void *)7 }, {} };
static const struct dev_pm_ops pm = { SET_RUNTIME_PM_OPS(pm_runtime_force_suspend, NULL, NULL) };
static struct platform_driver driver = {
    .probe = probe, .driver = { .of_match_table = of_match_ptr(ids), .pm = pm_ptr(&pm) }
};
long load(void) { return -platform_driver_register(&driver); }
MODULE_ALIAS("platform:mine");
"""

OWN_NAMES = b"""format = 1
[readers]
peek = { offset = 1 }
peek_at = { address = 0 }
[writers]
poke = { value = 2, offset = 1 }
"""
OWN_ACCESSORS = """#include <linux/platform_device.h>
unsigned peek(void *device, int offset), peek_at(unsigned long address);
void poke(void *device, int offset, unsigned value);
long copy(void) {
    while (peek(0, 4));
    poke(0, peek(0, 12), peek_at((unsigned long)devm_platform_ioremap_resource(0, 0) + 16) + 1);
    return 0;
}
"""


def instrumented(folder, text, *flags, api=LINUX):
    (folder / "x.c").write_bytes(text.encode("latin-1"))
    return instrument([folder / "x.c"], flags, api)


def run(rewritten, function, script, properties=None):
    """Its result, what the GPU saw, and the number of loops that were offloaded."""
    registers = ScriptedRegisters(script)
    port, memory = DeferringPort(registers), LocalMemory(PhysicalMemory(1 << 20, lambda *_: None))
    library = build_library(kernel_sources() | rewritten.sources)
    with MiniKernel(
        library, properties or {}, BehindPort(port), memory, print, Bridge(rewritten.sites, port).extensions
    ) as kernel:
        result = kernel.call(function)
    port.commit()
    return result, registers.trace, sum(isinstance(event, Poll) for event in port.events)


def in_guide(language):
    return GUIDE.split(f"```{language}\n")[1].split("```")[0]


def test_the_guide_s_example_prints_what_the_guide_says(device):
    (device.folder / "widget.c").write_text(in_guide("c"))
    (device.folder / "names.toml").write_text(in_guide("toml"))
    command, *printed = in_guide("console").splitlines()
    words = command.split()[2:]
    assert device.run(*words).splitlines() == printed
    assert "grt_read(" in (device.folder / "instrumented/widget.c").read_text()

    facts = json.loads(device.run(*words, "--json", "--dry-run", "-o", "elsewhere", "--", "-DUNUSED", "-O2"))
    assert facts["polling_loops"][0] == {
        "file": "widget.c", "function": "widget_reset", "line": 15, "offloaded": True, "reason": ""
    }  # fmt: skip
    assert (facts["files"], (device.folder / "elsewhere").exists()) == ([], False)


def test_a_refusal_writes_nothing_and_no_source_is_replaced(device):
    (device.folder / "good.c").write_text("int good;")
    (device.folder / "bad.c").write_text("int bad;\nint f( {")
    assert device.refusal(2, "instrument", "good.c", "bad.c").startswith("grt: bad.c:2: ")
    assert "would replace good.c" in device.refusal(2, "instrument", "good.c", "-o", ".")
    assert "no C file" in device.refusal(2, "instrument", "--", "-I.")


def test_no_file_appears_unless_all_can(tmp_path):
    (tmp_path / "b.c").mkdir()
    with pytest.raises(InputError, match=r"b\.c: it is a folder"):
        write_sources(tmp_path, {"a.c": "", "b.c": "", "c.c": ""})
    assert [path.name for path in tmp_path.iterdir()] == ["b.c"]


def test_the_system_s_headers_and_the_user_s_flags_are_used(tmp_path):
    result = instrumented(tmp_path, HOSTED, "-DOFFSET=4")
    assert [(access.function, access.line, access.kind) for access in result.accesses] == [
        ("status", 11, "read")
    ]
    assert [(loop.line, loop.reason[:11]) for loop in result.loops] == [(12, ""), (13, "condition 4")]


def test_the_user_s_headers_come_before_ours_and_their_locks_are_still_locks(tmp_path):
    (tmp_path / "linux").mkdir()
    (tmp_path / "linux/io.h").write_text("unsigned readl(void *);\nstatic inline void spin_lock(void) {}")
    text = "#include <linux/io.h>\nvoid f(void *p) { while (readl(p)) spin_lock(); }"
    for flag in ("-I", "-isystem"):
        (loop,) = instrumented(tmp_path, text, flag, str(tmp_path)).loops
        assert loop.reason == "condition 4, no kernel calls: it calls spin_lock at x.c:2"


def test_linux_s_ways_to_poll_become_one_action_each(tmp_path):
    result = instrumented(tmp_path, IN_KERNEL)
    assert [loop.function for loop in result.loops if not loop.offloaded] == ["yielding"]
    pause, stuck, timed_out = ("D", 11), ("R", 4, 1), 2**64 - 110
    assert run(result, "by_helper", {4: [1, 0]}) == (0, [pause, stuck, pause, ("R", 4, 0)], 1)
    assert run(result, "by_jiffies", {4: [1]}) == (timed_out, [stuck, ("D", 500)] * 8 + [stuck], 1)
    assert run(result, "by_halves", {4: [1], 8: [9]}) == (0, [stuck, ("R", 8, 9)], 1)


def test_an_ordinary_platform_driver_finds_its_headers_and_probes(tmp_path):
    includes = "".join(f"#include <linux/{name}.h>\n" for name in PLATFORM_HEADERS.split())
    result = instrumented(tmp_path, includes + PLATFORM_DRIVER, "-DCONFIG_ON")
    node = {"compatible": ["mine", "any"], "interrupt-names": ["job", "mmu"]}
    poll = [("R", 4, 0x10), ("D", 2000), ("R", 4, 1)]
    writes = [("W", 8, 7), ("W", 8, 2), ("W", 8, 7), ("W", 12, 1), ("W", 12, 4)]
    assert run(result, "load", {4: [0x10, 1]}, node) == (errno.ENXIO, poll + writes, 1)


def test_named_accessors_take_an_offset_or_an_address(tmp_path):
    result = instrumented(tmp_path, OWN_ACCESSORS, api=read_names("names", OWN_NAMES))
    trace = [("R", 4, 1), ("R", 4, 0), ("R", 12, 40), ("R", 16, 16), ("W", 40, 17)]
    assert run(result, "copy", {4: [1, 0], 12: [40]}) == (0, trace, 1)


def test_a_loop_that_reads_through_a_pointer_to_a_helper_is_listed(tmp_path):
    text = """#include <linux/io.h>
static u32 peek(void *p, int offset) { return readl(p + offset); }
static u32 only_called(void *p) { return readl(p); }
struct { u32 (*read)(void *, int), (*other)(void *); } ops = { peek };
static u32 status(void *p) { return ops.read(p, 4) + only_called(p); }
static u32 flags(void *p) { return ops.read(p, 8); }
void direct(void *p) { while (ops.read(p, 4)); }
void wrapped(void *p) { while (flags(p)); }
void unrelated(void *p) { while (ops.other(p)); }
"""
    assert [(loop.function, loop.reason) for loop in instrumented(tmp_path, text).loops] == [
        ("direct", "condition 4, no kernel calls: it calls through a pointer at x.c:7"),
        ("wrapped", "condition 4, no kernel calls: it calls through a pointer at x.c:6"),
    ]


def test_a_failed_condition_is_reported_before_an_inner_loop(tmp_path):
    text = (
        "#include <linux/io.h>\nvoid f(void *p) { while (readl(p)) { for (int i = 3; i--;); writel(1, p); } }"
    )
    assert instrumented(tmp_path, text).loops[0].reason.startswith("condition 1")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("#include <linux/unheard-of.h>", "unheard-of.h.*-IDIR"),
        ("#error stop", "stop"),
        ("int f(void *p) { return unknown(p); }", "undeclared function.*-include FILE"),
        ("int ioread32be(void *), f(void *); int f(void *p) { return ioread32be(p); }", "not a plain access"),
        ("void *ops[] = { writeb };", "pointer to a register accessor"),
        ("#define readl_relaxed my_load", "readl_relaxed is a macro"),
        ("void udelay(unsigned long n) { while (n--) readl(0); }", "name of a kernel call"),
        ("int f(int grt_value1) { return grt_value1; }", "needs the name grt_value1"),
        ('char *name = "caf\xe9";', "UTF-8"),
        ("int a;\0", "UTF-8"),
    ],
)
def test_what_would_be_rewritten_wrongly_is_refused_with_its_place(tmp_path, text, cause):
    with pytest.raises(InputError, match=rf"x\.c:2:.*{cause}"):
        instrumented(tmp_path, f"#include <linux/io.h>\n{text}\n")


def test_an_accessor_may_be_a_macro_for_another_and_comments_may_be_anything(tmp_path):
    text = (
        "\xef\xbb\xbf/* caf\xe9 */ unsigned __raw_readl(void *);\r\n#define __raw_readl __raw_readl\r\n"
        "#define raw __raw_readl\r\n#define readl(p) raw(p)\r\nint f(void *p) { return readl(p); }\r\n"
    )
    assert [(access.line, access.accessor) for access in instrumented(tmp_path, text).accesses] == [
        (5, "__raw_readl")
    ]


@pytest.mark.parametrize(
    "flag", ["-m32", "-funsigned-char", "-fshort-enums", "-P", "-MD", "-ofile", "@flags"]
)
def test_flags_that_would_change_the_meaning_are_refused(tmp_path, flag):
    with pytest.raises(InputError, match=f"^{flag} changes"):
        instrumented(tmp_path, "int x;", flag)


def test_names_add_to_linux_s_or_replace_them():
    assert read_names("names", b"format = 1") == LINUX
    api = read_names(
        "names", "format = 1\r\nlocks = ['readl']\r\n[readers]\r\nreadw.address = 0".encode("utf-16")
    )
    assert ("readl" in api.readers, "ioread32" in api.readers) == (False, True)
    assert "readl" in api.touches_no_integers
    assert (api.readers["readw"], api.width("readw"), api.width("readb")) == (0, 32, 8)
    assert read_names("names", b"format = 1\n[readers]\npeek = { offset = 0, bits = 64 }").width("peek") == 64
    assert read_names("names", b"format = 1\nlinux = false\npure = ['f']").readers == {}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("locks = [", "not TOML"),
        ("lock = []", "unknown field `lock`"),
        ("locks = 'one'", "locks"),
        ("locks = ['f()']", "not a valid function name"),
        ("locks = ['f']\npure = ['f']", "`f` has two roles"),
        ("[readers]\nf = {}", "f: .*either `address` or `offset`"),
        ("[readers]\nf = { address = -1 }", "f: .*>= 0"),
        ("[readers]\nf = { address = 0 }\nlocks = []", "locks: "),
        ("[writers]\nf = { address = 0, value = 0 }", "f: .*different arguments"),
        ("[readers]\nf = { address = 0, bits = 24 }", "f: .*24"),
        ("[delays]\nf = { unit = 'days' }", "f: .*days"),
    ],
)
def test_a_bad_names_file_is_refused_with_the_cause(text, cause):
    with pytest.raises(Malformed, match=f"^names .*{cause}"):
        read_names("names", f"format = 1\n{text}".encode())


@pytest.mark.parametrize(
    ("text", "cause"), [(b"format = 2", "upgrade grt"), (b"", "format = 1"), (b"format = '1'", "format = 1")]
)
def test_a_names_file_states_its_format(text, cause):
    with pytest.raises(Malformed, match=cause):
        read_names("names", text)
