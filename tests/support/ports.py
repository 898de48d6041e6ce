"""Two simple ports, and a bench that runs C through the real compiler and kernel, rewritten or not."""

import itertools
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from drivershim.rewriter import rewrite
from drivershim.symbols.bridge import Bridge
from gpustack.kernel.local import LocalMemory
from gpustack.kernel.machine import MiniKernel
from gpustack.kernel.sources import kernel_sources
from gpustack.toolchain import build_library, preprocess
from replayer.actions import Delay, Read, Write
from replayer.expressions import Slot, evaluate, slots_in
from replayer.interpreter import Interpreter
from simgpu.memory import PhysicalMemory

PRELUDE = """
#include <linux/delay.h>
#include <linux/dma-mapping.h>
#include <linux/io.h>
#include <linux/iopoll.h>
#include <linux/kernel.h>
#include <linux/ktime.h>
#include <linux/mutex.h>
#include <linux/platform_device.h>
#include <linux/printk.h>
#include <linux/slab.h>
#include <linux/spinlock.h>
#include <linux/string.h>
#include <linux/workqueue.h>

static char __iomem *window;
static inline u32 rd(u32 offset) { return readl(window + offset); }
static inline void wr(u32 offset, u32 value) { writel(value, window + offset); }
__attribute__((constructor)) static void map(void) { window = devm_platform_ioremap_resource(NULL, 0); }
#line 1
"""


class ScriptedRegisters:
    """Each register answers from its list, whose last value repeats. Others answer with their offset."""

    def __init__(self, script=None):
        self.trace = []
        self._script = {register: list(values) for register, values in (script or {}).items()}

    def answer(self, register):
        values = self._script.get(register, [register])
        return values.pop(0) if len(values) > 1 else values[0]

    def read(self, register):
        value = self.answer(register)
        self.trace.append(("R", register, value))
        return value

    def write(self, register, value):
        self.trace.append(("W", register, value))

    def delay(self, microseconds):
        self.trace.append(("D", microseconds))

    def wait_for_interrupt(self, timeout_us):
        return 0


class DeferringPort:
    """Carries nothing out until a value is forced, or the kernel waits. `events` is all that it was told."""

    def __init__(self, registers):
        self.events = []
        self.commits = []
        self.forced = []
        self.registers = registers
        self._interpreter = Interpreter(registers)
        self._queue = []
        self._numbers = itertools.count()
        self._registers_read = {}

    def read(self, site, register):
        slot = Slot(next(self._numbers))
        self._registers_read[slot.number] = register
        self.add(Read(register, slot.number))
        return slot

    def write(self, site, register, value):
        self.add(Write(register, value))

    def new_loop_slot(self):
        return Slot(next(self._numbers))

    def poll(self, site, loop):
        self.add(loop)

    def force(self, site, value):
        self.events.append(("force", site, value))
        self.forced.append(value)
        self.commit()
        return evaluate(value, self._interpreter.slots)

    def barrier(self, site):
        self.events.append(("barrier", site))

    def add(self, action):
        self.events.append(action)
        self._queue.append(action)

    def commit(self):
        if self._queue:
            self.commits.append(self._queue)
            self._queue = []
            for action in self.commits[-1]:
                self._interpreter.run(action)

    def pinned(self):
        """The registers whose raw reads lie beneath a forced value."""
        slots = {slot for value in self.forced for slot in slots_in(value)}
        return {self._registers_read[slot] for slot in slots & self._registers_read.keys()}


class ImmediatePort(DeferringPort):
    def add(self, action):
        super().add(action)
        self.commit()


class BehindPort:
    """The kernel's own way to the GPU. It has no `read` or `write`: a rewritten driver must not get here."""

    def __init__(self, port):
        self._port = port

    def delay(self, microseconds):
        self._port.add(Delay(microseconds))

    def wait_for_interrupt(self, timeout_us):
        self._port.commit()
        return self._port.registers.wait_for_interrupt(timeout_us)


def preprocessed(**units):
    with tempfile.TemporaryDirectory() as folder:
        paths = {Path(folder, f"{name}.c"): text for name, text in units.items()}
        for path, text in paths.items():
            path.write_text(PRELUDE + text)
        return {str(path): preprocess(path) for path in paths}


@dataclass
class Outcome:
    result: int
    trace: list
    log: list
    port: DeferringPort | None

    @property
    def observed(self):
        return self.result, self.trace, self.log


class Bench:
    """C units, built as they are and rewritten. Test functions return `u64`."""

    def __init__(self, **units):
        self.rewritten = rewrite(preprocessed(**units))
        originals = {f"{name}.c": PRELUDE + text for name, text in units.items()}
        self._native = build_library(kernel_sources() | originals)
        self._library = build_library(kernel_sources() | self.rewritten.sources)

    @contextmanager
    def boot(self, registers, port, log):
        memory = LocalMemory(PhysicalMemory(1 << 20, lambda *_: None))
        if port is None:
            kernel = MiniKernel(self._native, {}, registers, memory, log.append)
        else:
            bridge = Bridge(self.rewritten.sites, port)
            kernel = MiniKernel(self._library, {}, BehindPort(port), memory, log.append, bridge.extensions)
        with kernel:
            yield kernel

    def run(self, function, registers, port_type=None, *arguments):
        """Without a port, the C runs as it was written."""
        port, log = port_type and port_type(registers), []
        with self.boot(registers, port, log) as kernel:
            result = kernel.call(function, *arguments)
        if port:
            port.commit()
        return Outcome(result, registers.trace, log, port)

    def check(self, function, script=None, *arguments, registers=ScriptedRegisters):
        """Shows that neither rewriting nor deferral can be observed, and gives the deferred run."""
        native, immediate, deferred = (
            self.run(function, registers(script), port_type, *arguments)
            for port_type in (None, ImmediatePort, DeferringPort)
        )
        assert immediate.observed == native.observed, function
        assert deferred.observed == native.observed, function
        assert deferred.port.events == immediate.port.events, function
        return deferred
