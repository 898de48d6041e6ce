"""`grt instrument --compile-commands`, on a small tree whose headers are written like Linux's."""

import json
import shlex
import shutil
import subprocess

import pytest

from drivershim.rewriter import LINUX
from drivershim.symbols.bridge import Bridge
from gpustack.kernel.local import LocalMemory
from gpustack.kernel.machine import MiniKernel
from gpustack.kernel.sources import kernel_sources
from gpustack.toolchain import build_library
from grt.debug.instrument import instrument
from grt.errors import InputError
from replayer.actions import Poll
from simgpu.memory import PhysicalMemory
from support.ports import BehindPort, DeferringPort, ScriptedRegisters

CROSS_COMPILER = "aarch64-linux-gnu-gcc"
FLAGS = "-Wp,-MMD,gpu/.gpu.o.d -nostdinc -I./include -include ./include/types.h -DNAME='\"g p u\"' -O2"
FLAGS += " -Wall -Werror -Wstrict-prototypes -Wdeclaration-after-statement -fshort-wchar -Wp,-DX -std=gnu11"

TYPES = """#pragma once
#define inline inline __attribute__((__unused__))
#define CONFIG_HZ 250
struct forced { int defined_once; };
"""
KERNEL = """#define HZ CONFIG_HZ
extern volatile unsigned long jiffies;
void *registers(void), spin(unsigned long microseconds), too_long(void);
unsigned load(const volatile void *address);
#define readl(address) ({ unsigned value = load(address); asm("" : : "r"(value)); value; })
#define udelay(n) ({ if (__builtin_constant_p(n) && (n) > 9000) too_long(); else spin(n); })
#define mdelay(n) ({ unsigned long left = (n); while (left--) udelay(1000); })
#define is_a(type, x) ({ type one; typeof(x) other; (void)(&one == &other); 1; })
#define time_after(a, b) (is_a(unsigned long, a) && is_a(unsigned long, b) && (long)((b) - (a)) < 0)
"""
DRIVER = """#include <kernel.h>
_Static_assert(sizeof(L'x') == 2 && sizeof(NAME) == 6, "the build's flags apply");
long wait_idle(void)
{
    char *base = registers();
    unsigned long end = jiffies + 2;
    do {
        if (!readl(base + 4))
            return 0;
        if (time_after(jiffies, end))
            return 1;
        udelay(2500);
    } while (1);
}
long settle(void) { mdelay(2); return readl((char *)registers() + 8); }
"""
# What the tree's own kernel would supply, on top of grt's.
GLUE = """#include <linux/delay.h>
#include <linux/io.h>
#include <linux/platform_device.h>
#undef jiffies
volatile unsigned long jiffies = -2;
void *registers(void) { return devm_platform_ioremap_resource(NULL, 0); }
unsigned load(const volatile void *address) { return readl(address); }
void spin(unsigned long us) { static long total; udelay(us); total += us; jiffies = total / 4000 - 2; }
void too_long(void) { }
"""
ARM64 = """register unsigned long stack_pointer asm("sp");
static inline unsigned readl(const volatile void *address)
{ unsigned value; asm volatile("ldr %w0, [%1]" : "=r"(value) : "r"(address)); return value; }
static inline void cpu_relax(void) { asm volatile("yield" : : : "memory"); }
static inline unsigned long thread(void) { unsigned long id; asm("mrs %0, sp_el0" : "=r"(id)); return id; }
_Static_assert((char)-1 > 0, "char is unsigned on arm64");
unsigned long wait(void *base)
{
    while (readl(base)) { asm volatile("dmb oshld" : : : "memory"); cpu_relax(); }
    while (readl(base)) asm volatile("brk 0x800");
    return stack_pointer + thread();
}
"""


def write_tree(folder, driver=DRIVER, compiler="cc", flags=FLAGS, **changes):
    """Returns the driver's file and the compilation database. A change to None removes a key."""
    for name, text in {"include/types.h": TYPES, "include/kernel.h": KERNEL, "gpu/gpu.c": driver}.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    command = f"{compiler} {flags} -c -o gpu/gpu.o gpu/gpu.c"
    entry = {"directory": str(folder), "file": "gpu/gpu.c", "command": command} | changes
    database = folder / "compile_commands.json"
    database.write_text(json.dumps([{key: value for key, value in entry.items() if value is not None}]))
    return folder / "gpu/gpu.c", database


def run(sources, function, script, sites=None):
    """Returns the result, what the GPU saw, and the number of polls. The original C has no `sites`."""
    registers = ScriptedRegisters(script)
    port, memory = DeferringPort(registers), LocalMemory(PhysicalMemory(1 << 20, lambda *_: None))
    library = build_library(kernel_sources() | {"glue.c": GLUE} | sources)
    bus, extensions = (BehindPort(port), Bridge(sites, port).extensions) if sites else (registers, {})
    with MiniKernel(library, {}, bus, memory, print, extensions) as kernel:
        result = kernel.call(function)
    port.commit()
    return result, registers.trace, sum(isinstance(event, Poll) for event in port.events)


def test_macros_and_jiffies_behave_as_in_the_original(tmp_path):
    file, database = write_tree(tmp_path)
    rewritten = instrument([file], [], LINUX, database)
    assert [(site.line, site.accessor) for site in rewritten.accesses] == [(8, "readl"), (15, "readl")]
    assert [(loop.line, loop.reason) for loop in rewritten.loops] == [(7, "")]
    original = {"gpu.c": TYPES + KERNEL + DRIVER.split("\n", 2)[2]}
    sources = rewritten.sources | {"gpu.c": rewritten.sources["gpu.c"].replace("sizeof(L'x') == 2", "1")}
    for function, script, polls in (("wait_idle", [1, 1, 0], 1), ("wait_idle", [1], 1), ("settle", [], 0)):
        result, trace, _ = run(original, function, {4: script})
        assert run(sources, function, {4: script}, rewritten.sites) == (result, trace, polls)


def test_every_written_file_compiles_with_the_build_s_command_and_the_tree_is_untouched(device):
    tree = device.folder / "tree"
    arguments = ["ccache", "cc", *shlex.split(FLAGS), "-MF", "gpu/gpu.d", "-c", "gpu/gpu.c", "-ogpu/gpu.o"]
    write_tree(tree, "#include <mine.h>\n" + DRIVER, directory=".", command=None, arguments=arguments)
    (device.folder / "extra").mkdir()
    (device.folder / "extra/mine.h").touch()
    before = set(tree.rglob("*"))
    words = (
        "instrument",
        "--compile-commands",
        "tree/compile_commands.json",
        "tree/gpu/../gpu/gpu.c",
        "-Iextra",
    )
    facts = json.loads(device.run(*words, "--json"))
    assert set(tree.rglob("*")) == before
    assert len(facts["files"]) == 6
    paths = [str(device.folder / name) for name in facts["files"]]
    subprocess.run(["cc", *shlex.split(FLAGS), "-fsyntax-only", *paths], cwd=tree, check=True)


@pytest.mark.skipif(not shutil.which(CROSS_COMPILER), reason=f"{CROSS_COMPILER} is not installed")
def test_the_target_is_the_build_s(tmp_path):
    file, database = write_tree(tmp_path, ARM64, CROSS_COMPILER)
    rewritten = instrument([file], [], LINUX, database)
    assert [loop.reason[:11] for loop in rewritten.loops] == ["", "condition 2"]
    assert [function.function for function in rewritten.passed_over] == ["thread"]
    write_tree(tmp_path, "int x;", CROSS_COMPILER, "-mabi=ilp32")
    with pytest.raises(InputError, match="64-bit pointers"):
        instrument([file], [], LINUX, database)


def test_each_obstacle_gets_a_line(device):
    driver = "#include <kernel.h>\nint f(int n) {\nint a[n];\nint b[n];\nreturn readl(a) + readl(b); }"
    file, database = write_tree(device.folder, driver)
    done = device.attempt("instrument", "--compile-commands", database, file)
    assert (done.returncode, done.stdout) == (2, "")
    assert [line[:13] for line in done.stderr.splitlines() if "grt:" in line] == [
        "grt: gpu.c:3:",
        "grt: gpu.c:4:",
    ]


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"file": "gpu/other.c"}, "no entry for .*gpu.c"),
        ({"file": None}, "not a compilation database.*`file`"),
        ({"arguments": "cc -c"}, "not a compilation database.*arguments"),
        ({"command": None}, "neither `arguments` nor a `command`"),
        ({"command": "cc 'gpu.c"}, "broken command"),
        ({"command": "cc \0"}, "null character"),
        ({"compiler": "no-such-gcc"}, "no-such-gcc, which is not installed"),
        ({"compiler": "./tools/gcc"}, "tools/gcc, which is not installed"),
        ({"flags": "@flags"}, "@flags changes .* of the command"),
        ({"flags": "-funsigned-bitfields"}, "changes C's types"),
        ({"flags": "-fno-such-flag"}, "no-such-flag"),
        ({"flags": ""}, "kernel.h.*run the build first"),
        ({"driver": "int f(void) { }"}, "^the C compiler failed.*return"),
    ],
)
def test_a_bad_entry_is_refused_with_the_cause(tmp_path, changes, cause):
    file, database = write_tree(tmp_path, **changes)
    with pytest.raises(InputError, match=cause):
        instrument([file], [], LINUX, database)


def test_bad_paths_and_databases_are_refused(tmp_path):
    file, database = write_tree(tmp_path, directory="gone", file=str(tmp_path / "gpu/gpu.c"))
    for files, path, cause in (
        ([file], database, "gone, which cannot be entered"),
        ([file], tmp_path / "missing.json", "cannot read the compilation database"),
        ([file], tmp_path, "cannot read the compilation database"),
        ([file], file, "not a compilation database"),
        ([file.parent], database, "not a regular file"),
        ([tmp_path / "missing.c"], database, "cannot read the C file"),
    ):
        with pytest.raises(InputError, match=cause):
            instrument(files, [], LINUX, path)
