"""The machine beneath a replayer under test, and two GPUs that are simpler than the simulator."""

import hashlib
import mmap
import random
import struct

from gpuspec.pagetables import PAGE_SIZE
from gpuspec.registers import Reg

BASE = 0x8000_0000
_ZEROS = bytes(PAGE_SIZE)


class Memory:
    """Secure memory that knows which of its pages have been touched, so that two are quick to compare."""

    def __init__(self, size, base=BASE, view=None):
        self.base, self.size = base, size
        self._view = view
        self._bytes = None
        self._touched = set()

    def view(self, address, size):
        start = address - self.base
        assert 0 <= start <= start + size <= self.size, f"{size} bytes at {address:#x} are not secure"
        self._touched.update(
            range(address // PAGE_SIZE, (address + size - 1) // PAGE_SIZE + 1) if size else ()
        )
        if self._view:
            return self._view(address, size)
        if self._bytes is None:
            self._bytes = memoryview(mmap.mmap(-1, self.size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS))
        return self._bytes[start : start + size]

    def scrub(self):
        self._bytes = None
        self._touched.clear()

    def digest(self):
        """The SHA-256 of each page that is not all zeros, after its address."""
        digest = hashlib.sha256()
        for address in sorted(page * PAGE_SIZE for page in self._touched):
            if (page := bytes(self.view(address, PAGE_SIZE))) != _ZEROS:
                digest.update(struct.pack("<Q", address) + page)
        return digest.hexdigest()


class Board:
    """Logs what is done to a GPU, and checks that nothing is while the normal world has it."""

    def __init__(self, gpu):
        self.gpu = gpu
        self.trace = []
        self.locked = False
        self._dirty = set()  # which of a reset and a scrub are still owed before unlocking
        self.base, self.size = gpu.memory.base, gpu.memory.size
        self.memory = self
        gpu.on_store = lambda address, data: self.trace.append(["store", address, data.hex()])

    def random(self, size):
        return bytes(range(size))

    def lock(self, locked):
        assert locked != self.locked
        assert locked or not self._dirty, f"the GPU was unlocked without a {self._dirty}"
        self.locked = locked

    def reset(self):
        assert self.locked
        self._dirty.discard("reset")
        self.gpu.reset()

    def scrub(self):
        assert self.locked
        self._dirty.discard("scrub")
        self.gpu.scrub()

    def _use(self):
        assert self.locked
        self._dirty = {"reset", "scrub"}

    def view(self, address, size):
        self._use()
        return self.gpu.memory.view(address, size)

    def read(self, register):
        self._use()
        self.trace.append(event := ["read", register])
        event.append(self.gpu.read(register))
        return event[-1]

    def write(self, register, value):
        self._use()
        self.trace.append(["write", register, value])
        self.gpu.write(register, value)

    def delay(self, microseconds):
        self._use()
        self.trace.append(["delay", microseconds])
        self.gpu.delay(microseconds)

    def wait_for_interrupt(self, timeout_us):
        self._use()
        self.trace.append(event := ["wait", timeout_us])
        event.append(self.gpu.wait_for_interrupt(timeout_us))
        return event[-1]


class ToyGpu:
    """A GPU on which made-up recordings can run.

    A few registers keep what is written, and most others answer at random from a seed. Its one kind of job
    stores a word: `STORE_HIGH` writes itself and `STORE_LOW` at `STORE_OFFSET` in memory.
    """

    STORE_OFFSET, STORE_LOW, STORE_HIGH, KEPT = map(
        int, (Reg.JM_CONFIG, Reg.SHADER_CONFIG, Reg.TILER_CONFIG, Reg.L2_MMU_CONFIG)
    )
    _ANSWERS = (0, 0, 0, 0, 0, 1, 1, 8, 0x100, 0x1_0000, 0x2_0500, 0x2_0500, 0x4_0000, 0xFFFF_FFFF)

    def __init__(self, seed, size, base=BASE):
        self.memory = Memory(size, base)
        self.scrub = self.memory.scrub
        self._random = random.Random(seed)
        self._is_stuck = seed % 16 == 15  # so that operations and jobs outlast their limits
        self.on_store = None
        self.reset()

    def reset(self):
        self._kept = dict.fromkeys((Reg.GPU_ID, self.STORE_OFFSET, self.STORE_LOW, self.KEPT), 0)

    def read(self, register):
        if register in self._kept:
            return self._kept[register]
        return 8 * (register != 0x2000) if self._is_stuck else self._random.choice(self._ANSWERS)

    def write(self, register, value):
        if register in self._kept:
            self._kept[register] = value
        elif register == self.STORE_HIGH and self._kept[self.STORE_OFFSET] <= self.memory.size - 8:
            address = self.memory.base + self._kept[self.STORE_OFFSET]
            self.memory.view(address, 8)[:] = data = struct.pack("<II", self._kept[self.STORE_LOW], value)
            self.on_store(address, data)

    def delay(self, microseconds):
        pass

    def wait_for_interrupt(self, timeout_us):
        return self._random.choice((0, 0, 1, 1, 4, 7))


class ScriptedGpu:
    """A GPU that answers from a vector's `accesses`, and fails at the first access that differs."""

    def __init__(self, size, base):
        self.memory = Memory(size, base)
        self.scrub = self.memory.scrub
        self.script = []  # the next event is the last

    def reset(self):
        pass

    def _answer(self, *access):
        assert self.script, f"{access} comes after the last access"
        event = self.script.pop()
        assert event[: len(access)] == list(access)
        while self.script and self.script[-1][0] == "store":
            _, address, data = self.script.pop()
            self.memory.view(address, len(data) // 2)[:] = bytes.fromhex(data)
        return event[-1]

    def read(self, register):
        return self._answer("read", register)

    def write(self, register, value):
        self._answer("write", register, value)

    def delay(self, microseconds):
        self._answer("delay", microseconds)

    def wait_for_interrupt(self, timeout_us):
        return self._answer("wait", timeout_us)


class Simulator:
    """The simulated GPU, with a `Memory` that also knows what its jobs have written."""

    def __init__(self, gpu):
        self._gpu = gpu
        self.on_store = None
        self.memory = Memory(gpu.memory.size, gpu.memory.base, gpu.memory.view)
        self.reset = gpu.reset

    def scrub(self):
        self._gpu.scrub()
        self.memory.scrub()

    def _note_stores(self, answer):
        for address, size in self._gpu.memory.take_written():
            self.on_store(address, bytes(self.memory.view(address, size)))
        return answer

    def read(self, register):
        return self._note_stores(self._gpu.read(register))

    def write(self, register, value):
        self._note_stores(self._gpu.write(register, value))

    def delay(self, microseconds):
        self._note_stores(self._gpu.delay(microseconds))

    def wait_for_interrupt(self, timeout_us):
        return self._note_stores(self._gpu.wait_for_interrupt(timeout_us))
