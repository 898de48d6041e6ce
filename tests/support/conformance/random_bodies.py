"""Makes up recordings for the toy GPU, as plain lists. Each choice is wrong with a given probability."""

import math
import struct

from gpuspec.shaders import ITEM_SIZES
from replayer.expressions import OPERATORS
from support.conformance.boards import ToyGpu
from support.conformance.signing import CODE, DEVICE
from support.hostile import INTERESTING

SKELETON_HASH = "5" * 64
SIZE_TABLE, STATUS, TENSORS = 0x2_0000, 0x3_1000, 0x4_0000  # offsets in memory; page tables come first
EDGES = (*INTERESTING, 4, 5, 8, 12, 13, 31, 32, 63, 64, 8192, 8193, 3600 * 10**6, 3600 * 10**6 + 1)
EDGES += (-5, -6, -7, 1 << 31, -(1 << 31), -(1 << 31) - 1, 1 << 56, 1 << 63)

_PLAIN = (
    0x24,
    0x28,
    0x1004,
    0x1008,
    0x2004,
    0x2008,
    0x304,
    ToyGpu.KEPT,
    ToyGpu.KEPT,
    0x180,
    0x184,
    0x1A0,
    0x1D0,
)
_PLAIN += (0x1820, 0x1860, 0x18A0, 0x1960, 0x1840, 0x1944, 0x18D0, 0x185C, 0x1870, 0x2408, 0x25D4)


def store(offset, value):
    """The actions by which the toy GPU writes a word of memory."""
    low, high = value & 0xFFFF_FFFF, value >> 32 & 0xFFFF_FFFF
    return [[3, ToyGpu.STORE_OFFSET, offset], [3, ToyGpu.STORE_LOW, low], [3, ToyGpu.STORE_HIGH, high]]


def body(**changes):
    """The least recording, with these keys changed."""
    names = {"device": DEVICE, "sku": "g71-mp8", "driver": "mali", "stack_measurement": CODE.measurement}
    tensors = {"weights": [], "inputs": [], "outputs": [], "status_address": None}
    segments = {"setup": ["set-up", 0, []], "layers": [], "teardown": ["teardown", 0, []]}
    rest = {"skeleton_hash": SKELETON_HASH, "memory_needed": 0, "signature": b""}
    return names | rest | tensors | segments | changes


class RandomBody:
    def __init__(self, rng, base, size, sku, error_rate):
        self._rng, self._base, self._size, self._sku, self._error_rate = rng, base, size, sku, error_rate
        self._filled = []
        self._next_tensor = TENSORS
        self._cells = 0
        self._has_aarch64 = sku != "t860-mp4" and rng.random() < 0.6

    def _errs(self):
        return self._rng.random() < self._error_rate

    def _or_edge(self, *good):
        return self._rng.choice(EDGES if self._errs() else good)

    def _some(self, make, most):
        return [make() for _ in range(self._rng.randint(0, most))]

    def _address(self, offset):
        if not self._errs():
            return self._base + offset
        near = self._rng.choice((0, self._size, TENSORS, SIZE_TABLE, STATUS, 0x1000, 0x1_0000, 2 << 20))
        return self._base + near + self._rng.choice((0, 0, -1, 1, -4, 4, -8, -0x1000, 0x1000))

    def make(self):
        rng = self._rng
        made = body(sku=self._sku, memory_needed=self._or_edge(0, self._size), settled=rng.random() < 0.5)
        kinds = [
            (rng.choice(list(ITEM_SIZES)), self._some(self._axis, rng.choice((2, 3, 3, 12)))) for _ in "ab"
        ]
        for part in ("weights", "inputs", "outputs"):
            made[part] = self._some(lambda: self._binding(*rng.choice(kinds)), rng.choice((3, 3, 20)))
        if made["inputs"] and rng.random() < 0.3:  # Some outputs update inputs in place, or nearly do.
            for address, dtype, shape in rng.choices(made["inputs"], k=2):
                made["outputs"].append([address, dtype, [*shape, 1] if self._errs() else shape])
        if rng.random() < 0.6:
            made["status_address"] = self._address(STATUS)
        if rng.random() < 0.6:
            made["size_table"] = self._size_table(made["inputs"], made["outputs"])
        elif rng.random() < 0.2:
            made["size_table"] = None
        made["setup"] = self._segment(once=True, first=self._page_tables() if rng.random() < 0.6 else [])
        made["layers"] = self._some(lambda: self._segment(once=False), 4)
        made["teardown"] = self._segment(once=True)
        if rng.random() < 0.4:
            made["entries"] = sorted(self._some(lambda: self._or_edge(*range(len(made["layers"]) + 1)), 3))
        return dict(rng.sample(list(made.items()), len(made)))

    def _axis(self):
        return self._or_edge(1, 1, 1, 1, 1, 1, 1, 2, 2, 3, 4, 0)

    def _binding(self, dtype, shape):
        size = min(abs(math.prod(shape)) * ITEM_SIZES[dtype], 0x8000)
        self._next_tensor += size + self._or_edge(0, 0, 1, 64) % 0x1000
        offset = self._next_tensor - size - self._errs()
        return [self._address(offset), dtype, [*shape, *[1] * 12 * self._errs()]]

    def _size_table(self, inputs, outputs):
        rng = self._rng
        ranges = self._some(lambda: [self._or_edge(0, 1), self._or_edge(1, 2, 4, (1 << 63) - 1)], 3)
        self._cells = self._or_edge(*range(6 + len(ranges), 12), 8192)

        def shape(binding, cells):
            if cells <= 6 or rng.random() < 0.4:
                return binding[2]
            axes = [-rng.randrange(6, min(cells, 12)), *self._some(lambda: rng.choice((1, -6, 1, 2)), 2)]
            return [self._or_edge(axis) for axis in axes]

        shapes = (
            [shape(each, 6 + len(ranges)) for each in inputs],
            [shape(each, self._cells) for each in outputs],
        )
        return [self._address(SIZE_TABLE), [self._cells, ranges, *shapes]]

    def _entry(self, level):
        """Tables of level n are the pages 4n to 4n + 3."""
        rng = self._rng
        if level < 3 and rng.random() < 0.8:
            return (
                self._address(
                    (4 * (rng.randrange(4) if self._errs() else level + 1) + rng.randrange(4)) << 12
                )
                | 3
            )
        span = 1 << (39 - 9 * level)
        if self._base % span or 2 * span > self._size:
            return self._base | 1 if self._errs() else rng.choice((0, 2, 0xFFFF_FFFE))
        writable = rng.random() < 0.5
        offset = max(span, TENSORS) if writable and not self._errs() else rng.choice((0, 0x1000, span))
        bits = rng.choice((1, 3) if level == 3 else (1,)) | 0x80 * (writable != self._has_aarch64)
        return self._address(offset) | bits | rng.choice((0, 1 << 54, 0x440)) | self._errs() << 47

    def _table_write(self, level):
        entries = [self._entry(level) % (1 << 64) for _ in range(self._rng.randint(1, 4))]
        index = self._rng.choice((0, 1, 7, 508, 511 if self._errs() else 2))
        offset = ((4 * level + self._rng.randrange(4)) << 12) + 8 * index
        return [11, self._address(offset), struct.pack(f"<{len(entries)}Q", *entries)[self._errs() :]]

    def _page_tables(self):
        rng = self._rng
        actions = self._some(lambda: self._table_write(rng.randrange(4)), 20)
        for _ in range(rng.randint(1, 3)):
            space = 0x2400 + 0x40 * rng.randrange(8)
            root = self._address(rng.randrange(4) << 12) | self._or_edge(3, 7)
            mode = self._or_edge(6, 0x16) if self._has_aarch64 != self._errs() else None
            latch = [[3, space, root & 0xFFFF_FFFF], [3, space + 4, root >> 32], [3, space + 0x18, 1]]
            at = rng.randint(0, len(actions))
            actions[at:at] = ([[3, space + 0x30, mode], [3, space + 0x34, 0]] if mode else []) + latch
        return actions

    def _segment(self, once, first=()):
        rng = self._rng
        actions = [*first, *(each for group in self._some(lambda: self._actions(once), 12) for each in group)]
        debugging = [["a function"], [0] * len(actions)][: rng.randrange(3)]
        return [rng.choice(("Conv+Relu", "", "%s" * 100)), self._or_edge(0, 1), actions, *debugging]

    def _new_slot(self, filled):
        filled.append(self._or_edge(*range(-2, 12), self._rng.randrange(1 << 31), 1 << 30, 3 << 29))
        return filled[-1]

    def _expression(self, filled, operations=None):
        rng = self._rng
        if operations is None:
            operations = 64 if self._errs() else rng.choice((0, 0, 0, 1, 1, 2, 5) * 6 + (63,))
        if operations:
            left = rng.choice((0, operations - 1, rng.randrange(operations)))
            operands = self._expression(filled, left), self._expression(filled, operations - 1 - left)
            return [1, rng.choice(list(OPERATORS)), *operands]
        if filled and rng.random() < 0.5:
            return [0, rng.randrange(12) if self._errs() else rng.choice(filled)]
        return rng.choice((rng.choice(EDGES), rng.getrandbits(64), rng.randrange(70)))

    def _read_or_wait(self, filled, tags):
        rng, tag = self._rng, self._rng.choice(tags)
        operand = (
            self._or_edge(0, 0, ToyGpu.KEPT, 0x38, 0x3FFC) if tag == 2 else self._or_edge(0, 5, 3600 * 10**6)
        )
        if tag == 4 or rng.random() < 0.1:
            return [tag, operand]
        slot = self._new_slot(filled) if rng.random() < 0.6 else None
        expects = (tag, operand) == (2, 0) or rng.random() < 0.03
        return (
            [tag, operand, slot, self._or_edge(0)]
            if expects
            else [tag, operand, slot, None][: rng.randint(3, 4)]
        )

    def _assignment(self, filled):
        values = self._some(lambda: self._expression(filled), 3)
        return [7, [self._new_slot(filled) for _ in range(len(values) + self._errs())], values]

    def _steps(self, filled, depth):
        rng, steps = self._rng, []
        filled = filled if self._errs() else list(filled)
        for kind in rng.choices("rrabl" if depth else "rra", k=rng.randint(0, 3)):
            if kind == "b":
                steps.append([9, self._expression(filled), *(self._steps(filled, depth - 1) for _ in "ab")])
            elif kind == "r":
                steps.append(self._read_or_wait(filled, (2, 2, 5 if self._errs() else 4)))
            else:
                steps.append(self._assignment(filled) if kind == "a" else [8])
        return steps

    def _poll(self):
        rng, counter = self._rng, [0, 99]
        start = self._assignment(self._filled)
        start = [7, [*start[1], 99], [*start[2], rng.randrange(5)]]
        leave = [] if self._errs() else [[8]]
        if rng.random() < 0.03:
            for _ in range(31 + self._errs()):
                leave = [[9, 1, leave, []]]
        padding = [[7, [], []]] * rng.randint(4070, 4096) if rng.random() < 0.002 else []
        count_down = [9, counter, [[7, [99], [[1, "sub", counter, 1]]]], leave]
        return [10, start, [*self._steps(self._filled, 3), count_down, *padding]]

    def _actions(self, once):
        rng, filled = self._rng, self._filled
        kind = rng.choice("rrrwwwwcgpmtss")
        if kind == "r":
            return [self._read_or_wait(filled, (2, 2, 4, 5))]
        if kind == "w":
            register = rng.choice(_PLAIN)
            if self._errs():
                register = rng.choice(
                    (
                        rng.choice(EDGES),
                        register + rng.randrange(-32, 96, rng.choice((1, 4, 4))),
                        0x1980,
                        0x2608,
                    )
                )
            return [[3, register, self._expression(filled)]]
        if kind == "c":
            space = 0x2400 + 0x40 * rng.randrange(8 + self._errs())
            commands = [(0x30, 7), (0x30, 8), (space + 0x18, rng.randrange(6))]
            if once or self._errs():
                commands += [(0x30, 1), (0x30, 2), (space + 4, 0), (space, 0)]
            register, value = rng.choice(commands)
            return [[3, register, self._expression(filled) if self._errs() else self._or_edge(value)]]
        if kind == "g":
            value = self._expression(filled, rng.randrange(3))
            return [[6, [1, "sub", [1, "eq", value, value], 2], self._or_edge(-1, (1 << 64) - 1)]]
        if kind == "p":
            return [self._poll()]
        if kind == "m":
            data = rng.randbytes(rng.choice((0, 1, 8, 100, 5000)))
            return [[11, self._address(rng.choice((0x1_0FF0, TENSORS, self._size - len(data)))), data]]
        if kind == "t":
            return [self._table_write(rng.randrange(4) if once or self._errs() else 3)]
        if rng.random() < 0.1:
            return store(rng.choice((STATUS, STATUS - 7, SIZE_TABLE, SIZE_TABLE + 8)), rng.choice(EDGES))
        value = rng.choice(EDGES) if rng.random() < 0.1 else rng.randrange(3)
        return store(
            rng.choice((SIZE_TABLE + 8 * rng.randrange(6, 12), rng.randrange(TENSORS, TENSORS + 99))), value
        )
